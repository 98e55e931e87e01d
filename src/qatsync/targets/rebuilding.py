"""What ``from_pretrained`` will do with a folder, tried beforehand on the meta device."""

import copy
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn


def loaded_class(model: nn.Module) -> type[Any]:
    """Without subclasses that keep their base's forward, as FSDP's does: no loader knows them."""
    for cls in type(model).__mro__:
        if "forward" in vars(cls) or cls.__module__.startswith("transformers"):
            return cls
    return type(model)


def rebuilt(model: Any) -> Any:
    """The model that its config describes, without values."""
    from transformers import initialization

    cls = loaded_class(model)
    lenient = getattr(initialization, "meta_device_safe_creation_ops", nullcontext)
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"), lenient():
            return cls(copy.deepcopy(model.config))
    except Exception as error:
        raise ValueError(
            f"a folder holds no code, and {cls.__name__} cannot be built from its config alone: "
            f"{type(error).__name__}: {error}"
        ) from error


def has_auto_class(skeleton: Any) -> bool:
    """Whether one of transformers' auto classes would build this class from its folder."""
    from transformers import AutoConfig

    if getattr(skeleton, "_auto_class", None):  # the folder gets its code
        return True
    with tempfile.TemporaryDirectory() as folder:
        try:
            skeleton.config.to_json_file(Path(folder, "config.json"))
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception:  # an unknown model_type, or settings that the known one refuses
            return False
    return type(skeleton) in _auto_built(type(config))


def _auto_built(config_class: type) -> Iterator[type]:
    """Auto classes go by the config's class alone, whatever its ``architectures`` says."""
    from transformers.models.auto import modeling_auto

    for name, mapping in vars(modeling_auto).items():
        if re.fullmatch(r"MODEL_\w*MAPPING", name) and config_class in mapping:
            with suppress(ImportError, ValueError):  # another task's class may not be installed
                found = mapping[config_class]
                yield from found if isinstance(found, tuple | list) else [found]


def shapes_of(model: nn.Module) -> dict[str, tuple[int, ...]]:
    tensors = model.state_dict().items()
    return {key: tuple(x.shape) for key, x in tensors if not key.startswith("qatsync_")}


def check_shapes(found: Mapping[str, tuple[int, ...]], expected: nn.Module) -> None:
    """A loader fills what is missing with random numbers, and drops what it has no place for."""
    shapes = shapes_of(expected)
    for key in {**shapes, **found}:
        own, wanted = found.get(key), shapes.get(key)
        # ZeRO-3 and FSDP1 leave flat or empty tensors in the place of the parameters.
        is_hidden = own is not None and wanted is not None and len(own) < len(wanted)
        is_optional = own is None and "pooler." in key  # add_pooling_layer is not in the config
        if own != wanted and not (is_hidden or is_optional or own == (0,)):
            raise ValueError(
                f"this {type(expected).__name__} would not load from its file, since it is not "
                f"what its config describes: {key} is {own or 'missing'} in the model, and "
                f"{wanted or 'missing'} by the config. Change the config with the layers."
            )


def mark_uninitialized(skeleton: Any) -> Any:
    for module in skeleton.modules():
        vars(module).pop("_is_hf_initialized", None)
    return skeleton


def read_by_initializers(skeleton: Any) -> frozenset[str]:
    """The linear layers that cannot be without a ``weight`` while loading, as packed ones are.

    transformers runs the initializers even if it has loaded every tensor. This spoils ``skeleton``.
    """
    names = {m: name for name, m in skeleton.named_modules() if isinstance(m, nn.Linear)}
    weights = {module: module.weight for module in names}
    mark_uninitialized(skeleton)
    for linear in names:
        del linear.weight
    read: set[str] = set()
    while True:
        try:
            with torch.random.fork_rng(devices=[]), torch.device("meta"):
                skeleton.initialize_weights()
            return frozenset(read)
        except Exception as error:
            module = getattr(error, "obj", None)
            if not isinstance(module, nn.Linear) or module not in weights:
                return frozenset(names.values())  # it needs values, so it may read any
            module.weight = weights.pop(module)
            read.add(names[module])
