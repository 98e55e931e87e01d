"""How a compressed-tensors folder names and splits the tensors of a transformers model."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def as_saved(model: Any, key: str, tensor: Tensor, *, quantized: bool = True) -> dict[str, Tensor]:
    """Some architectures have other names on disk, or each expert's matrices apart.

    Args:
        quantized: Whether the folder has a quantization config.
    """
    from transformers.core_model_loading import revert_weight_conversion

    if not _is_stack(key, tensor.dim()):
        return {_renamed(model, key, tensor.shape) or key: tensor}
    saved = revert_weight_conversion(model, {key: tensor})
    if not (quantized and model.config.model_type.startswith("llama4")):
        return saved
    # Loaders give a quantized Llama 4 an MLP for each expert, and a float one its stacks.
    ((key, tensor),) = saved.items()
    module, _, name = key.rpartition(".")
    layers = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
    return {
        f"{module}.{index}.{layer}.weight": part
        for index, matrix in enumerate(tensor.mT)
        for layer, part in zip(layers, matrix.chunk(len(layers)), strict=True)
    }


def _is_stack(key: str, rank: int) -> bool:
    return rank == 3 and "experts" in key


def _renamed(model: Any, key: str, shape: Sequence[int]) -> str | None:
    """The name on disk, or None if the tensor is also joined with others, split or transposed."""
    from transformers.core_model_loading import revert_weight_conversion

    probe = torch.empty(tuple(shape), device="meta")
    try:
        ((name, saved),) = revert_weight_conversion(model, {key: probe}).items()
    except Exception:  # the conversion lacks the tensors that this one is joined with
        return None
    # A quantized layer's tensors have longer names, which the same rules have to bring back.
    suffixes = ("", "_scale") if key.endswith(".weight") and len(shape) == 2 else ("",)
    is_sound = name == key or all(_loads_as(model, name + end, key + end) for end in suffixes)
    return name if saved is probe and is_sound else None


def _loads_as(model: Any, name: str, key: str) -> bool:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    rules = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]
    return rename_source_key(name, rules, [], model.base_model_prefix, {key: True})[0] == key


def split_on_load(model: Any) -> tuple[str, ...]:
    """A pattern for the first part of each weight that transformers splits into several."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return tuple(
        rule.target_patterns[0]
        for rule in get_model_conversion_mapping(model)
        if len(rule.target_patterns) > 1
        if all(source.endswith(".weight") for source in rule.source_patterns)
    )


def unconverted(model: Any, shapes: Mapping[str, Sequence[int]]) -> tuple[str, ...]:
    """The keys that a folder has as the model does, though its float checkpoints differ."""
    # All layers are named alike, and each look-up walks the whole model.
    kinds = {re.sub(r"\d+", "", key): key for key in reversed(list(shapes))}
    keys = [key for key in kinds.values() if not _is_stack(key, len(shapes[key]))]
    return tuple(key for key in reversed(keys) if _renamed(model, key, shapes[key]) is None)


def split_stacks(model: Any) -> dict[str, int]:
    """The stacks of experts that are saved as linear layers, and their numbers of inputs."""
    found = {}
    for key, parameter in model.named_parameters():
        if _is_stack(key, parameter.dim()):
            saved = as_saved(model, key, torch.empty(parameter.shape, device="meta"))
            if all(name.endswith(".weight") and part.dim() == 2 for name, part in saved.items()):
                found[key] = next(iter(saved.values())).shape[1]
    return found
