"""A prepared model together with all that is needed to rebuild and feed it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import qatsync
from qatsync.train import weights, zoo
from qatsync.train.checkpoint import Description
from qatsync.train.data.preprocessing import Preprocessing, Size, height_and_width
from qatsync.train.settings import Settings, as_recipe


class Classifier:
    def __init__(self, model: nn.Module, description: Description, alone: bool = False) -> None:
        self.description = description
        self._float_keys = list(model.state_dict())
        self.model = model
        recipe, target = as_recipe(description.recipe), description.target
        qatsync.prepare(model, self.example(), recipe, target=target, alone=alone)

    def example(self) -> Tensor:
        return noise(self.model, self.description.preprocessing.val_crop_size)

    def float_state(self) -> dict[str, Tensor]:
        state = self.model.state_dict()
        return {key: state[key] for key in self._float_keys}

    def float_copy(self, state: dict[str, Tensor] | None = None) -> nn.Module:
        """A plain model on the CPU, with these weights or else the present ones."""
        model = _rebuild(self.description)
        _load(model, state or self.float_state(), self.description)
        return model.eval()


Place = Callable[[nn.Module], nn.Module]


def start(
    settings: Settings, classes: list[str], place: Place, say: Callable[[str], None]
) -> Classifier:
    """The classifier of a new run. ``place`` moves a model to its device."""
    torch.manual_seed(settings.seed)
    found, own, options = _find_weights(settings)
    model = zoo.create(settings.model, len(classes), options)
    preprocessing = Preprocessing.choose(settings, zoo.own_preprocessing(model) | own)
    head, replaced = _fit_head(model, len(classes), preprocessing.val_crop_size)
    _logits_at(model, preprocessing.train_crop_size)
    if found:
        replaced = not weights.load_into(model, found, head, zoo.SIDE_HEADS)
        say(f"Loaded the float weights of {found.source}")
        if "qatsync_scales" in found.state:
            say("Warning: tuning has rounded them, so they are not the original float model's")
        if found.augmentation:
            say(
                f"Training with --augment {settings.augment} --random-erase {settings.random_erase}"
            )
        if not replaced and found.description and found.description["classes"] != classes:
            say("Warning: those weights were trained on other class names")
    if replaced:
        say(f"{head} is a new head, for {len(classes)} classes")
    if (replaced or is_untrained(settings)) and not settings.runs_float:
        what = "head" if replaced else "model"
        say(f"Warning: quantizing an untrained {what}; see --weights and --float-epochs")
    description = Description(
        settings.model, options, classes, preprocessing, settings.recipe, settings.target
    )
    return Classifier(place(model), description)


def restore(
    saved: dict[str, Any], place: Place = lambda model: model, settings: Settings | None = None
) -> Classifier:
    """The classifier in a checkpoint, fed as ``settings`` say if they are given."""
    description = Description.from_dict(saved["description"])
    if settings is not None:
        own = dataclasses.asdict(description.preprocessing)
        preprocessing = Preprocessing.choose(settings, own)
        description = dataclasses.replace(description, preprocessing=preprocessing)
    classifier = Classifier(place(_rebuild(description)), description)
    _load(classifier.model, saved["model"], description)
    parameters = dict(classifier.model.named_parameters())
    weights.require_numbers(classifier.model.state_dict(), parameters, "the checkpoint")
    return classifier


def _load(model: nn.Module, state: dict[str, Any], description: Description) -> None:
    try:
        model.load_state_dict(state)
    except (RuntimeError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{description.model} has changed since the checkpoint was saved, or that is damaged: "
            f"{str(error)[:300]}"
        ) from error


def is_untrained(settings: Settings) -> bool:
    named = settings.weights or zoo.implied_weights(settings.model)
    return not named and zoo.source(settings.model) != "factory"


def logits(output: Any) -> Tensor:
    output = getattr(output, "logits", output)
    return output[0] if isinstance(output, tuple | list) else output


def _find_weights(
    settings: Settings,
) -> tuple[weights.Weights | None, dict[str, Any], dict[str, Any]]:
    """The weights to start from, the preprocessing they expect, and options for their model."""
    name = settings.weights or zoo.implied_weights(settings.model)
    if not name:
        return None, {}, {}
    if not weights.is_file(name):
        return zoo.pretrained(settings.model, name)
    found = weights.read(name)
    if found.description is None:
        return found, {}, {}
    description = Description.from_dict(found.description)
    return found, dataclasses.asdict(description.preprocessing), description.options


def _rebuild(description: Description) -> nn.Module:
    model = zoo.create(description.model, len(description.classes), description.options)
    _fit_head(model, len(description.classes), description.preprocessing.val_crop_size)
    return model


def _fit_head(model: nn.Module, classes: int, size: Size) -> tuple[str | None, bool]:
    """Find the last layer to run, and replace it if it has the wrong number of outputs."""
    ran: list[str] = []
    hooks = [
        layer.register_forward_hook(lambda *_, name=name: ran.append(name))
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
    ]
    width = _logits_at(model, size).shape[1]
    for hook in hooks:
        hook.remove()
    head = ran[-1] if ran else None
    if width == classes:
        return head, False
    old = model.get_submodule(head) if head else None
    if head and isinstance(old, nn.Linear):
        new = nn.Linear(old.in_features, classes, old.bias is not None)
        model.set_submodule(head, new.to(old.weight))
    elif head and isinstance(old, nn.Conv2d) and old.kernel_size == (1, 1):
        conv = nn.Conv2d(old.in_channels, classes, 1, bias=old.bias is not None)
        model.set_submodule(head, conv.to(old.weight))
    if _logits_at(model, size).shape[1] != classes:
        raise ValueError(
            f"the model has {width} outputs and the data {classes} classes; "
            "give its factory a num_classes argument"
        )
    return head, True


def _logits_at(model: nn.Module, size: Size) -> Tensor:
    try:
        with torch.no_grad():
            output = logits(model.eval()(noise(model, size)))
    except Exception as error:  # It is the user's forward, which may raise anything.
        height, width = height_and_width(size)
        raise ValueError(
            f"the model cannot take RGB images of {height} x {width} pixels: {error}"
        ) from error
    if not isinstance(output, Tensor) or output.dim() != 2:
        raise ValueError("the model must return logits of shape (images, classes)")
    return output


def noise(model: nn.Module, size: Size, count: int = 2) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(count, 3, *height_and_width(size), generator=generator)
    return images.to(next(model.parameters(), images))
