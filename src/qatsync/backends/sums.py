"""In a compiled forward: the terms of the sum that the last op made.

A compiler fuses nothing into a kernel of ours. So a quantizer that comes straight after a
convolution's bias, or a residual add, takes their terms and adds them itself. The sum is traced
too, and is dropped unless something else reads it. Terms last for one op, and only while nothing
writes to the sum.

In the same way, the quantizer of a sum takes over from one that has just rounded a term of it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qatsync.backends import stamps

Terms = tuple[Tensor, Tensor | None, Tensor | None]  # an image, a bias, and another image
# A site's input as an image and a bias, its row, and the kernels' table as it was before.
Inner = tuple[Tensor, Tensor | None, int, Tensor | None]
_GATED = frozenset(["hardswish", "silu"])
# The ops that write to nothing before their quantizer has run, or tell ``Sums`` when they do.
_READERS = _GATED | {"add", "conv", "hardtanh", "relu"}


def is_channels_last(x: Any) -> bool:
    return type(x) is Tensor and x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)


class Sums:
    def __init__(self) -> None:
        self.made: tuple[Tensor, Terms] | None = None  # by the op that is running
        self.given: tuple[Tensor, Terms] | None = None  # by the one before it
        # The last site's result, or a copy of it that is a term of the sum, with the site's grid.
        self.rounded: tuple[Tensor, list[int], Inner] | None = None
        self.twins: tuple[Tensor, Tensor] | None = None

    def next_op(self, kind: str | None, function: Callable[..., Any]) -> Callable[..., Any]:
        """What to call in the place of ``function``. ``kind`` is from the op table."""
        if not torch.compiler.is_compiling():
            # After a graph break, Dynamo's own calls get here between its guards and its graph.
            return function
        if self.made is not None or self.given is not None:
            self.given, self.made = self.made if kind in _READERS else None, None
        if self.rounded is not None and kind != "add" and self.given is None:
            self.rounded = None
        if (twins := self.twins) is not None:
            self.twins = None
            if kind == "conv":
                return functools.partial(
                    _read_twin, function, twins[0], stamps.twin_if_unchanged(*twins)
                )
        if kind == "add":
            return functools.partial(self._add, function)
        if kind in _GATED and self.given is not None:
            return functools.partial(self._without_terms, function)
        return function

    def take(self, x: Tensor) -> Terms:
        """What adds up to ``x``. The caller may go on to write to it."""
        known = self.made or self.given
        if known is None:
            return x, None, None
        self.made = self.given = None
        return known[1] if known[0] is x else (x, None, None)

    def forget(self) -> None:
        """For a site that takes no terms, but may write to a sum or to the kernels' table."""
        if self.made is not None or self.given is not None or self.rounded is not None:
            self.made = self.given = self.rounded = None

    def take_inner(self, term: Tensor, grid: list[int]) -> Inner | None:
        """The site that has made this term, if it was the last one and has this grid."""
        known = self.rounded
        if known is None:
            return None
        self.rounded = None
        return known[2] if known[0] is term and known[1] == grid else None

    def note_rounded(
        self, y: Tensor, x: Tensor, terms: Terms, row: int, grid: list[int], before: Tensor | None
    ) -> None:
        """The site in ``row`` has made ``y`` from ``x``, which has no second image as a term."""
        image, bias, _ = terms
        image, bias = (x.clone(), None) if bias is None else stamps.image_and_bias(x, image, bias)
        self.rounded = y, grid, (image, bias, row, before)

    def note_twins(self, y: Tensor, twin: Tensor) -> None:
        """A convolution that comes next reads ``twin`` in the place of ``y``.

        So its gradient arrives apart from that of the other readers, and the kernel of the
        backward adds the two. Autograd would take a pass of its own for that.
        """
        self.twins = y, twin

    def with_bias(self, x: Tensor, bias: Tensor) -> Tensor:
        bias = bias.to(x.dtype)
        total = x + bias.view(-1, 1, 1)
        return self._made(total, (x, bias, None)) if is_channels_last(x) else total

    def _made(self, total: Tensor, terms: Terms) -> Tensor:
        stamps.stamp_if_traced(total)
        self.made = total, terms
        return total

    def _without_terms(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        self.given = None
        return function(*args, **kwargs)

    def _add(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        known, rounded = self.given, self.rounded
        if known is not None or rounded is not None:
            self.given = self.rounded = None
        if kwargs or len(args) != 2 or not _are_alike(*args):
            return function(*args, **kwargs)
        last = known or rounded
        x, other = args[::-1] if last is not None and last[0] is args[1] else args
        # The add may overwrite either. The compiler drops these copies.
        is_rounded = rounded is not None and rounded[0] is x
        terms: Terms = stamps.copy_of_term(x) if is_rounded else x.clone(), None, other.clone()
        if rounded is not None and is_rounded:
            self.rounded = terms[0], rounded[1], rounded[2]
        if known is not None and known[0] is x:
            image, bias, third = known[1]
            if bias is not None and third is None:
                terms = *stamps.image_and_bias(x, image, bias), terms[2]
        return self._made(function(*args), terms)


def _read_twin(
    function: Callable[..., Tensor], y: Tensor, twin: Tensor, /, *args: Any, **kwargs: Any
) -> Tensor:
    return function(*[twin if arg is y else arg for arg in args], **kwargs)


def _are_alike(x: Any, other: Any) -> bool:
    return (
        is_channels_last(x)
        and is_channels_last(other)
        and x.is_floating_point()
        and x.device == other.device
        and x.shape == other.shape
        and x.dtype == other.dtype
    )
