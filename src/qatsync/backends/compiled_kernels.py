"""The activation kernels as ops of a compiled graph.

Traced, a quantizer is some forty ops, which take the compiler long and leave a byte of mask for
each element. These keep a bit. They record extremes in ``seen``, a table like ``pending``.
"""

from typing import Any

import torch
from torch import Tensor

from qatsync import _torch_private as private
from qatsync.backends import kernel_ops, stamps
from qatsync.backends.opaque import kernel_op, kernels, one_node


def bits_for(x: Tensor) -> Tensor:
    return x.new_empty((x.numel() + 7) // 8, dtype=torch.uint8)


def as_pixels(grad: Tensor) -> Tensor:
    return grad.contiguous(memory_format=torch.channels_last)


def _quantized(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(x), bits_for(x), bits_for(x[:0] if rest[-1] is None else x)


@kernel_op(_quantized, writes=("seen",))
def _quantize_pixels(
    x: Tensor,
    bias: Tensor | None,
    other: Tensor | None,
    ranges: Tensor,
    seen: Tensor | None,
    row: int,
    grid: list[int],
    clamp: list[float] | None,
    inner_row: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The site in ``inner_row`` rounds ``x + bias`` first, and has the second mask."""
    y, bits, _ = results = _quantized(x, inner_row)
    activation = kernels("activation")
    site = ranges, seen, row, activation.constants(grid[0], grid[1], clamp)
    if inner_row is None:
        activation.run(x, y, bits, None, site, bias, other)
    else:
        kernels("residual").run(x, results, site, inner_row, bias, other)
    return results


def image_and_bias_like(grad: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(grad), grad.new_empty(grad.shape[1])


@kernel_op(image_and_bias_like)
def _mask_and_sum(grad: Tensor, twin: Tensor | None, bits: Tensor) -> tuple[Tensor, Tensor]:
    """``grad + twin`` under the mask, and its sum for each channel."""
    results = image_and_bias_like(grad)
    kernels("bias_gradient").backward(grad, bits, *results, twin)
    return results


@kernel_op(image_and_bias_like, writes=("grad",))
def _mask_twice_and_sum(
    grad: Tensor, twin: Tensor | None, bits: Tensor, sum_bits: Tensor
) -> tuple[Tensor, Tensor]:
    """``_mask_and_sum`` under both masks. It leaves in ``grad`` what passed ``sum_bits``."""
    results = image_and_bias_like(grad)
    kernels("bias_gradient").backward(grad, bits, *results, twin, sum_bits)
    return results


def terms_of(total: Tensor, x: Tensor, bias: Tensor | None, other: Tensor | None) -> Any:
    """The terms if they still hold, their sum, and the hooks that going past it would miss."""
    if x is total or not stamps.is_unchanged(total):
        return total, None, None, None, []
    return x, bias, other, total, stamps.hooks_bypassed(total, x)


@one_node
def quantized_sum(
    total: Tensor,
    x: Tensor,
    bias: Tensor | None,
    other: Tensor | None,
    ranges: Tensor,
    seen: Tensor | None,
    row: int,
    grid: list[int],
    clamp: list[float] | None,
) -> Tensor:
    """``dispatch.activation`` of a channels-last image, which was ``x + bias + other``."""
    site = ranges, seen, row, grid, clamp, None
    y, _ = _QuantizedSum.apply(*terms_of(total, x, bias, other), site)
    return stamps.stamped(y)


@one_node
def quantized_residual(
    total: Tensor,
    x: Tensor,
    bias: Tensor | None,
    other: Tensor,
    ranges: Tensor,
    seen: Tensor | None,
    row: int,
    grid: list[int],
    clamp: list[float] | None,
    unrounded: Tensor | None,
    inner_bias: Tensor | None,
    inner_row: int | None,
    seen_before: Tensor | None,
) -> list[Tensor]:
    """``quantized_sum``, its twin, and the table that takes the place of ``seen`` if there is one.

    If the site in ``inner_row`` has made ``x`` from ``unrounded + inner_bias``, this does that
    again, and goes on from the table as it was before. Unless ``x`` has other readers, nothing is
    then left that depends on that site's own op, and the compiler drops it.
    """
    if unrounded is not None and stamps.is_unchanged(total) and stamps.original_of(x) is not None:
        terms = unrounded, inner_bias, other, total, stamps.hooks_bypassed(total, x, unrounded)
        seen = seen_before
    else:
        terms, inner_row = terms_of(total, x, bias, other), None
    seen = None if seen is None else seen.clone()
    y, twin = _QuantizedSum.apply(*terms, (ranges, seen, row, grid, clamp, inner_row))
    results = [stamps.stamped(y), y.clone() if twin is None else twin]
    return results if seen is None else [*results, seen]


class _QuantizedSum(torch.autograd.Function):
    """A residual's result mostly has two readers, so it comes twice: see ``Sums.note_twins``.

    ``total`` gets the gradient in the place of its terms if a hook waits for it on the way.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        other: Tensor | None,
        total: Tensor | None,
        hooks: list[stamps.Hooks],
        site: tuple[Any, ...],
    ) -> tuple[Tensor, Tensor | None]:
        bias = bias if bias is None else bias.contiguous()
        y, bits, inner_bits = _quantize_pixels(x, bias, other, *site)
        # The mask that is nearest to the image, and the sum's if that is another.
        ctx.save_for_backward(*((bits, None) if site[-1] is None else (inner_bits, bits)))
        ctx.hooks = hooks
        ctx.set_materialize_grads(False)  # zeros would keep an op that nothing reads in the graph
        return y, None if other is None else y.clone()

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        grads = [grad for grad in given if grad is not None]
        if not grads:
            return (None,) * 6
        (bits, sum_bits), (has_bias, has_other) = ctx.saved_tensors, ctx.needs_input_grad[1:3]
        if any(ctx.hooks):
            return None, None, None, _traced(grads, bits, sum_bits)[2], None, None
        grad, grad_bias, of_sum = (_by_kernel if has_bias else _traced)(grads, bits, sum_bits)
        return grad, grad_bias, of_sum if has_other else None, None, None, None


def _by_kernel(grads: list[Tensor], bits: Tensor, sum_bits: Tensor | None) -> tuple[Any, ...]:
    """The gradients of the image, of the bias, and of the other image."""
    twin = as_pixels(grads[1]) if len(grads) == 2 else None
    if sum_bits is None:
        grad, grad_bias = _mask_and_sum(as_pixels(grads[0]), twin, bits)
        return grad, grad_bias, grad
    of_sum = grads[0].clone(memory_format=torch.channels_last)  # the compiler drops the copy
    return *_mask_twice_and_sum(of_sum, twin, bits, sum_bits), of_sum


def _traced(grads: list[Tensor], bits: Tensor, sum_bits: Tensor | None) -> tuple[Any, ...]:
    """The same without a bias, in ops that fuse with the backward of a live batch norm."""
    of_sum = _where_set(bits if sum_bits is None else sum_bits, sum(grads[1:], grads[0]))
    return of_sum if sum_bits is None else _where_set(bits, of_sum), None, of_sum


def _where_set(bits: Tensor, grad: Tensor) -> Tensor:
    return kernel_ops.where_set(bits, grad.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class _EndHistory(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        return None


@one_node
def overwritten(x: Tensor, y: Tensor) -> Tensor:
    """``x.copy_(y)``, whose own backward would send zeros through all that made the sum ``x``."""
    if stamps.is_unchanged(x) and private.base_of(x) is x:
        # Inside the Function, the compiler would take the copy for one that autograd is not to see.
        x = _EndHistory.apply(x)
    return stamps.stamped(x.copy_(y))
