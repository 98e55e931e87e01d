"""In a compiled forward: whether a kernel may read a sum's terms in the place of the sum.

Dynamo hides some ops from a mode, so the later stages check the sum's version. A gradient that goes
straight to the terms would miss the hooks on the sum, so they keep track of those too.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qatsync import _torch_private as private
from qatsync.backends.opaque import is_traced, one_node

Hooks = Mapping[int, Any]
_STAMP, _ORIGINAL = "_qatsync_version", "_qatsync_original"


def _state(x: Tensor) -> tuple[int, int, bool]:
    """Terms from one side of a ``no_grad`` would give other gradients than their sum does."""
    return private.tensor_version(x), private.traced_writes(x), torch.is_grad_enabled()


def stamped(x: Tensor) -> Tensor:
    """Inside a ``one_node``: note its state, for ``is_unchanged``."""
    if not x.is_inference():  # those have no version
        vars(x)[_STAMP] = _state(x)
    return x


@one_node
def stamp_if_traced(total: Tensor) -> None:
    if is_traced(total):  # with real tensors, no later stage is left to drop what is not read
        stamped(total)


def is_unchanged(total: Tensor) -> bool:
    """Inside a ``one_node``: whether it is as it was stamped, and in the same graph."""
    return vars(total).get(_STAMP) == _state(total)


@one_node
def image_and_bias(total: Tensor, x: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    if not is_unchanged(total):
        return total.clone(), torch.zeros_like(bias)
    image = x.clone()
    vars(image)[_ORIGINAL] = total
    return image, bias.clone()


def _can_bypass(x: Tensor, by: Tensor) -> bool:
    return is_traced(x) and is_unchanged(x) and by.requires_grad == x.requires_grad


@one_node
def copy_of_term(x: Tensor) -> Tensor:
    copy = x.clone()
    if _can_bypass(x, copy):
        vars(copy)[_ORIGINAL] = x
    return copy


def original_of(term: Tensor) -> Tensor | None:
    """Inside a ``one_node``: the model's tensor that this stands for, unless that had changed."""
    return vars(term).get(_ORIGINAL)


def hooks_bypassed(total: Tensor, *terms: Tensor) -> list[Hooks]:
    """Those that a gradient misses if it goes straight to these terms of ``total``.

    Look at them in backward, since a hook may be put on a tensor long after it was read.
    """
    originals = (each for each in map(original_of, terms) if each is not None)
    return [private.gradient_hooks(each) for each in (total, *originals)]


@one_node
def twin_if_unchanged(y: Tensor, twin: Tensor) -> Tensor:
    return _Twin.apply(y, twin, [private.gradient_hooks(y)]) if _can_bypass(y, twin) else y.clone()


class _Twin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, twin: Tensor, hooks: list[Hooks]) -> Tensor:
        ctx.hooks = hooks
        return twin.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # A hook, which may come after the convolution, has to see the whole gradient.
        return (grad, None, None) if any(ctx.hooks) else (None, grad, None)
