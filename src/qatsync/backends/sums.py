"""In a compiled forward: the terms of the sum that the last op made.

A compiler fuses nothing into a kernel of ours. So a quantizer that comes straight after a
convolution's bias, or a residual add, takes their terms and adds them itself. The sum is traced
too, and is dropped unless something else reads it. Terms last for one op, since any op might write
to them or to the sum.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Terms = tuple[Tensor, Tensor | None, Tensor | None]  # an image, a bias, and another image
# The ops that write to nothing before their quantizer has run, or tell ``Sums`` when they do.
_READERS = frozenset(["add", "conv", "hardtanh", "relu"])


def is_channels_last(x: Any) -> bool:
    return type(x) is Tensor and x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)


class Sums:
    def __init__(self) -> None:
        self.made: tuple[Tensor, Terms] | None = None  # by the op that is running
        self.given: tuple[Tensor, Terms] | None = None  # by the one before it

    def next_op(self, kind: str | None, function: Callable[..., Any]) -> Callable[..., Any]:
        """What to call in the place of ``function``. ``kind`` is from the op table."""
        if self.made is not None or self.given is not None:
            self.given, self.made = self.made if kind in _READERS else None, None
        if kind == "add" and torch.compiler.is_compiling():
            return functools.partial(self._add, function)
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
        self.made = (total, (x, bias, None)) if is_channels_last(x) else None
        return total

    def _add(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        known = self.given
        if known is not None:
            self.given = None
        if kwargs or len(args) != 2 or not _are_alike(*args):
            return function(*args, **kwargs)
        x, other = args[::-1] if known is not None and known[0] is args[1] else args
        # The add may overwrite either. The compiler drops these copies.
        if known is not None and known[0] is x and known[1][2] is None:
            terms = known[1][0], known[1][1], other.clone()
        else:
            terms = x.clone(), None, other.clone()
        total = function(*args)
        self.made = total, terms
        return total


def _are_alike(x: Any, other: Any) -> bool:
    return (
        is_channels_last(x)
        and is_channels_last(other)
        and x.is_floating_point()
        and x.device == other.device
        and x.shape == other.shape
        and x.dtype == other.dtype
    )
