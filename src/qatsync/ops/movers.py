"""Functions outside the op table that only move values, or read none."""

from collections.abc import Callable
from typing import Any

from torch.nn import functional as F

# Ops whose results hold only values of their first argument, so that what was quantized still is.
# Dropout counts, since placement follows the eval-mode graph.
_MOVERS = """
    channel_shuffle clone contiguous detach expand expand_as flatten flip max_pool1d max_pool2d
    max_pool3d movedim permute pixel_shuffle pixel_unshuffle reshape reshape_as squeeze transpose
    unflatten unsqueeze view view_as
"""
_PART_NAMES = frozenset(["__getitem__", "chunk", "narrow", "select", "split", "unbind"])
_MOVER_NAMES = _PART_NAMES.union(_MOVERS.split())


def only_moves_values(func: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    if func is F.pad:
        return not kwargs.get("value")
    if func is F.interpolate:
        return kwargs.get("mode", "nearest") == "nearest"
    return getattr(func, "__name__", "") in _MOVER_NAMES


def with_values_read(func: Callable[..., Any], tensors: list[Any]) -> list[Any]:
    """Of what stands for an op's tensors, those that give more than a shape, dtype or device."""
    name = getattr(func, "__name__", "")
    if name in ("to", "type_as"):
        return tensors[:1]
    return tensors[1:] if name.startswith("new_") or name.endswith("_like") else tensors


def can_fold_batch(func: Callable[..., Any]) -> bool:
    """Whether an op can move the samples of a batch to another axis than the first."""
    names = ("__getitem__", "permute", "reshape", "transpose", "unflatten", "unsqueeze", "view")
    return getattr(func, "__name__", "") in names


def takes_a_part(func: Callable[..., Any]) -> bool:
    return getattr(func, "__name__", "") in _PART_NAMES
