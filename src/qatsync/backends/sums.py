"""In a compiled forward: the terms of the sum that the last op made.

A compiler fuses nothing into a kernel of ours. So a quantizer that comes straight after a
convolution's bias, or a residual add, takes their terms and adds them itself. The sum is traced
too, and is dropped unless something else reads it. Terms last for one op, and only while nothing
writes to the sum. Dynamo hides some ops from a mode, so the later stages check the sum's version.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qatsync import _torch_private as private
from qatsync.backends.opaque import one_node

Terms = tuple[Tensor, Tensor | None, Tensor | None]  # an image, a bias, and another image
_STAMP = "_qatsync_version"
_GATED = frozenset(["hardswish", "silu"])
# The ops that write to nothing before their quantizer has run, or tell ``Sums`` when they do.
_READERS = _GATED | {"add", "conv", "hardtanh", "relu"}


def is_channels_last(x: Any) -> bool:
    return type(x) is Tensor and x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)


@one_node
def _stamp(total: Tensor) -> None:
    if not total.is_inference():  # those have no version
        vars(total)[_STAMP] = private.tensor_version(total)


def is_unchanged(total: Tensor) -> bool:
    """Inside a ``one_node``: whether a sum is still that of its terms, and in the same graph."""
    return vars(total).get(_STAMP) == private.tensor_version(total)


@one_node
def _image_and_bias(total: Tensor, x: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    if is_unchanged(total):
        return x.clone(), bias.clone()
    return total.clone(), torch.zeros_like(bias)


class Sums:
    def __init__(self) -> None:
        self.made: tuple[Tensor, Terms] | None = None  # by the op that is running
        self.given: tuple[Tensor, Terms] | None = None  # by the one before it

    def next_op(self, kind: str | None, function: Callable[..., Any]) -> Callable[..., Any]:
        """What to call in the place of ``function``. ``kind`` is from the op table."""
        if not torch.compiler.is_compiling():
            # After a graph break, Dynamo's own calls get here between its guards and its graph.
            return function
        if self.made is not None or self.given is not None:
            self.given, self.made = self.made if kind in _READERS else None, None
        if kind == "add":
            return functools.partial(self._add, function)
        if kind in _GATED and self.given is not None:
            return functools.partial(self._forget, function)
        return function

    def take(self, x: Tensor) -> Terms:
        """What adds up to ``x``. The caller may go on to write to it."""
        known = self.made or self.given
        if known is None:
            return x, None, None
        self.made = self.given = None
        return known[1] if known[0] is x else (x, None, None)

    def with_bias(self, x: Tensor, bias: Tensor) -> Tensor:
        bias = bias.to(x.dtype)
        total = x + bias.view(-1, 1, 1)
        return self._made(total, (x, bias, None)) if is_channels_last(x) else total

    def _made(self, total: Tensor, terms: Terms) -> Tensor:
        _stamp(total)
        self.made = total, terms
        return total

    def _forget(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        self.given = None
        return function(*args, **kwargs)

    def _add(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        known = self.given
        if known is not None:
            self.given = None
        if kwargs or len(args) != 2 or not _are_alike(*args):
            return function(*args, **kwargs)
        x, other = args[::-1] if known is not None and known[0] is args[1] else args
        # The add may overwrite either. The compiler drops these copies.
        terms: Terms = x.clone(), None, other.clone()
        if known is not None and known[0] is x:
            image, bias, third = known[1]
            if bias is not None and third is None:
                terms = *_image_and_bias(x, image, bias), terms[2]
        return self._made(function(*args), terms)


def _are_alike(x: Any, other: Any) -> bool:
    return (
        is_channels_last(x)
        and is_channels_last(other)
        and x.is_floating_point()
        and x.device == other.device
        and x.shape == other.shape
        and x.dtype == other.dtype
    )
