"""Models and pretrained weights by name: torchvision, timm, or the user's own factory."""

import difflib
import math
from typing import Any

import torch
import torchvision
from torch import nn

from qatsync._imports import call_factory, require
from qatsync.train import flags
from qatsync.train.data.preprocessing import shortened
from qatsync.train.weights import Weights

# GoogLeNet's and Inception's side classifiers, which only their original training used.
SIDE_HEADS = ("aux1", "aux2", "AuxLogits")
_WITH_SIDE_HEADS = ("googlenet", "inception_v3")


def source(name: str) -> str:
    if ":" in name:
        return "factory"
    ours = torchvision.models.list_models(torchvision.models)
    if name in ours:
        return "torchvision"
    timm = require("timm", "train")
    bare = name.removeprefix("timm/")
    if timm.is_model(bare):
        return "timm"
    close = difflib.get_close_matches(bare, ours + timm.list_models(), n=1)
    hint = f"did you mean {close[0]}?" if close else "your own is given as package.module:factory"
    raise ValueError(f"neither torchvision nor timm has a model {name!r}; {hint}")


def create(name: str, classes: int, options: dict[str, Any]) -> nn.Module:
    """An untrained model. A factory may ignore ``classes`` and may bring its own weights."""
    kind = source(name)
    if kind == "torchvision":
        if options.keys() - _option_names(name):
            raise ValueError(f"{name} cannot take the options {options} that came with its weights")
        if name in _WITH_SIDE_HEADS:
            options = {"aux_logits": False, "init_weights": True, **options}
        return torchvision.models.get_model(name, num_classes=classes, **options)
    if kind == "timm":
        return _timm_model(name, num_classes=classes)
    model = call_factory(name, num_classes=classes)
    if not isinstance(model, nn.Module):
        raise ValueError(f"{name} returned a {type(model).__name__}, not a torch.nn.Module")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ValueError(f"{name} returned TorchScript; return the model that it was made from")
    return model


def implied_weights(name: str) -> str | None:
    """A timm name with a tag, such as resnet18.a1_in1k, names its weights too."""
    return name.partition(".")[2] or None if source(name) == "timm" else None


def pretrained(name: str, weights: str) -> tuple[Weights, dict[str, Any], dict[str, Any]]:
    """Download weights. Also returns their preprocessing and the options their model needs."""
    kind = source(name)
    if kind == "factory":
        raise ValueError(f"--weights {weights} is not a file, and {name} has no named weights")
    if kind == "timm":
        return _timm_weights(name, weights)
    entry = _torchvision_entry(name, weights)
    try:
        state = entry.get_state_dict(progress=False, check_hash=True)
    except (OSError, RuntimeError) as error:
        raise ValueError(f"cannot fetch {entry.url} ({error}); pass a file as --weights") from error
    preset = entry.transforms()
    preprocessing = {
        "train_crop_size": preset.crop_size[0],
        "val_crop_size": preset.crop_size[0],
        "val_resize_size": preset.resize_size[0],
        "interpolation": preset.interpolation.value,
        "mean": list(preset.mean),
        "std": list(preset.std),
    }
    options = _torchvision_options(name, entry)
    if name.startswith("densenet"):
        # These files have layer names from before dots were banned in them.
        state = torchvision.models.get_model(name, weights=entry).state_dict()
    return Weights(dict(state), str(entry)), preprocessing, options


def _option_names(name: str) -> set[str]:
    if name in _WITH_SIDE_HEADS:
        return {"transform_input"}
    return {"image_size"} if name.startswith("vit_") else set()


def _torchvision_options(name: str, entry: Any) -> dict[str, Any]:
    if name in _WITH_SIDE_HEADS:
        return {"transform_input": True}
    return {"image_size": entry.meta["min_size"][0]} if name.startswith("vit_") else {}


def _torchvision_entry(name: str, weights: str) -> Any:
    family, _, member = weights.rpartition(".")
    enums = [torchvision.models.get_model_weights(name)]
    if f"quantized_{name}" in torchvision.models.list_models():
        enums.append(torchvision.models.get_model_weights(f"quantized_{name}"))
    for enum in enums:
        if family in ("", enum.__name__) and member.upper() in enum.__members__:
            entry = enum[member.upper()]
            # torchvision's int8 weights name the float ones they were made from.
            return entry.meta.get("unquantized", entry)
    known = ", ".join(enums[0].__members__)
    raise ValueError(f"--weights {weights} is neither a file nor one of {name}'s: {known}")


def _timm_weights(name: str, tag: str) -> tuple[Weights, dict[str, Any], dict[str, Any]]:
    if tag.upper() != "DEFAULT":
        name = f"{name.partition('.')[0]}.{tag}"
    try:
        model = _timm_model(name, pretrained=True)
    except Exception as error:  # The hub's client has error classes of its own.
        raise ValueError(f"cannot fetch {name} ({error}); pass a file as --weights") from error
    return Weights(model.state_dict(), name), own_preprocessing(model), {}


def _timm_model(name: str, **options: Any) -> nn.Module:
    timm = require("timm", "train")
    bare = name.removeprefix("timm/")
    known = timm.list_pretrained(f"{bare.partition('.')[0]}.*")
    if "." in bare and bare not in known:
        tags = ", ".join(entry.partition(".")[2] for entry in known) or "none"
        raise ValueError(f"timm has no weights {bare}; its tags for this model are: {tags}")
    return timm.create_model(bare, **options)


def own_preprocessing(model: nn.Module) -> dict[str, Any]:
    """What a model's ``pretrained_cfg``, in timm's form, says about its input."""
    config = getattr(model, "pretrained_cfg", None) or {}
    found: dict[str, Any] = {key: list(config[key]) for key in ("mean", "std") if key in config}
    found |= {key: config[key] for key in ("interpolation", "crop_mode") if config.get(key)}
    if "input_size" in config:
        size = list(config["input_size"][-2:])
        resized = [math.floor(side / (config.get("crop_pct") or 0.875)) for side in size]
        crop = shortened(size)
        found.update(train_crop_size=crop, val_crop_size=crop, val_resize_size=shortened(resized))
    flags.check_stored(found, "the model's pretrained_cfg")
    return found
