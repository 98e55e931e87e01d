"""A decoder's key-value cache, which a file takes and returns as two tensors for each layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qatsync import _trees as trees

LENGTH_AXIS = -2
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


class Pairs(list[tuple[Tensor, Tensor]]):
    """Stands for a ``DynamicCache`` of transformers."""


def opened(tree: Any) -> Any:
    """With ``Pairs`` in the place of each cache."""
    return trees.walk(tree, lambda _, leaf: _pairs(leaf) if _is_cache(leaf) else leaf)


def closed(value: Any) -> Any:
    """An argument as the model takes it. The cache keeps all tokens, as a file has to."""
    if not isinstance(value, Pairs):
        return value
    from transformers import DynamicCache

    return DynamicCache(value)


def _is_cache(value: Any) -> bool:
    return type(value).__name__ == "DynamicCache" and hasattr(value, "layers")


def _pairs(cache: Any) -> Pairs:
    for layer in cache.layers:
        if type(layer).__name__ not in _PLAIN_LAYERS:
            raise TypeError(
                f"a file can hold a cache of keys and values, but not a {type(layer).__name__}. "
                "Export a module that takes and returns that state as tensors."
            )
    filled = [layer for layer in cache.layers if layer.keys is not None]
    if any(layer.get_seq_length() > layer.keys.shape[LENGTH_AXIS] for layer in filled):
        raise ValueError(
            "this cache has dropped tokens that left its sliding window, so their number is lost. "
            "Fill a DynamicCache() that was made without a config, which keeps them."
        )
    return Pairs((layer.keys, layer.values) for layer in filled)


def growing(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[int]:
    """The places of the inputs that come back with more tokens: a cache, however it is passed."""
    return [
        place
        for place, x in enumerate(inputs)
        if x.dim() == 4 and x.is_floating_point() and any(_extends(y, x) for y in outputs)
    ]


def _extends(longer: Tensor, x: Tensor) -> bool:
    length = x.shape[LENGTH_AXIS]
    if longer.dim() != x.dim() or longer.shape[LENGTH_AXIS] <= length:
        return False
    return torch.equal(longer.narrow(LENGTH_AXIS, 0, length), x)
