"""The SiLU kernel as an op of a compiled graph.

Traced, its chain of quantizers takes the compiler minutes, and leaves it a mask to keep for each.
"""

import math
from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("qatsync::silu", mutates_args=())
def silu(x: Tensor, ranges: Tensor, row: int, qmin: int, qmax: int) -> tuple[Tensor, Tensor]:
    """The result, and the extremes of the gate and the product, whose rows start at ``row``.

    A slice of ``ranges`` would make the compiler take the result for unaligned, too.
    """
    from qatsync.backends.triton import gated, layout

    x, seen = layout.dense(x), ranges.new_full((2, 2), -math.inf)
    y = torch.empty_like(x)
    gated.forward(x, y, None, None, (ranges[row : row + 2].contiguous(), seen, 0, 1, qmin, qmax))
    return y, seen


@torch.library.custom_op("qatsync::silu_backward", mutates_args=())
def _silu_backward(
    grad: Tensor, x: Tensor, ranges: Tensor, row: int, qmin: int, qmax: int
) -> Tensor:
    from qatsync.backends.triton import gated, layout

    return gated.backward(grad, layout.dense(x), ranges[row : row + 2].contiguous(), (qmin, qmax))


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.numbers = inputs[2:]


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> Any:
    return _silu_backward(grad, *ctx.saved_tensors, *ctx.numbers), None, None, None, None


silu.register_autograd(_differentiate, setup_context=_keep)
silu.register_fake(lambda x, ranges, *_: (torch.empty_like(x), ranges.new_empty(2, 2)))
_silu_backward.register_fake(lambda grad, x, *_: torch.empty_like(x))
