"""The activation kernels for an eager training step, with as little Python as a launch can have.

They can also add a convolution's bias, to a channels-last image. torch does that in a pass of its
own, and sums the gradient in another. Here the bias comes as many equal rows, so that each program
of backward can leave its part of that sum in one of them.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qatsync import _torch_private as private
from qatsync.backends.triton import activation
from qatsync.backends.triton.launch import launch, relauncher
from qatsync.backends.triton.layout import in_order
from qatsync.formats.integer import Integer
from qatsync.formats.reference import Clamp
from qatsync.formats.scaled import ActivationFormat

_TILE, _WARPS = 512, 8  # bytes of the bit mask, for eight elements each
_MOST_ROWS = 512  # of a bias. many_weights.py adds up to so many.
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_LAST = torch.channels_last

# By all that sets apart the builds of launches whose addresses and size are multiples of 16.
Launchers = dict[tuple[Any, ...], Callable[..., None] | None]


@triton.jit(do_not_specialize=["pixels", "width", "parts"])
def _backward(
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    pixels: int,
    width: int,
    parts: int,
    PIXELS: tl.constexpr,
    BYTES: tl.constexpr,
) -> None:
    """``width`` is in bytes of the mask. Each program has ``BYTES`` of it, in one part's pixels."""
    columns = tl.cdiv(width, BYTES)
    part = tl.program_id(0) // columns
    column = tl.program_id(0) % columns * BYTES + tl.arange(0, BYTES)
    bit = tl.arange(0, 8)
    total = tl.zeros([PIXELS, BYTES, 8], tl.float32)
    for start in range(part * PIXELS, pixels, parts * PIXELS):
        pixel = start + tl.arange(0, PIXELS)
        byte = pixel.to(tl.int64)[:, None] * width + column[None, :]
        exists = (pixel < pixels)[:, None] & (column < width)[None, :]
        element = byte[:, :, None] * 8 + bit[None, None, :]
        packed = tl.load(bits_ptr + byte, exists, other=0).to(tl.int32)
        grad = tl.load(grad_ptr + element, exists[:, :, None], other=0.0)
        grad = tl.where(((packed[:, :, None] >> bit[None, None, :]) & 1) != 0, grad, 0.0)
        tl.store(out_ptr + element, grad, exists[:, :, None])
        total += grad.to(tl.float32)
    channel = (part * width + column)[:, None] * 8 + bit[None, :]
    tl.store(sums_ptr + channel, tl.sum(total, 0), (column < width)[:, None])


def _bytes_for(channels: int) -> int:
    return 4 if channels <= 32 else 8 if channels <= 96 else 16


class EagerSites:
    """The quantizers of one forward, whose tables are known to suit the kernels."""

    def __init__(self, ranges: Tensor, pending: Tensor | None, launchers: Launchers) -> None:
        self.ranges, self.pending, self.launchers = ranges, pending, launchers
        self.device = ranges.get_device()
        self.addresses = ranges.data_ptr(), None if pending is None else pending.data_ptr()
        self.traits = self.device, *(None if at is None else at % 16 for at in self.addresses)

    def bias_rows(self, x: Tensor, weight: Tensor) -> int:
        """How many a layer's bias needs for backward to fill a GPU, or 0 if it stays apart."""
        channels = weight.shape[0]
        if channels % 8 or not x.is_contiguous(memory_format=_LAST):
            return 0
        return max(16, _MOST_ROWS // -(-channels // (8 * _bytes_for(channels))))

    def activation(
        self,
        x: Tensor,
        row: int,
        fmt: ActivationFormat,
        clamp: Clamp | None,
        in_place: bool,
        bias: Tensor | None = None,
    ) -> Tensor | None:
        """``dispatch.activation``, or None for any tensor or format but the usual ones."""
        number: Any = fmt.number
        if type(fmt) is not ActivationFormat or type(number) is not Integer:
            return None
        if fmt.learned or fmt.dynamic_dims or type(x) is not Tensor or x.dtype not in _DTYPES:
            return None
        if not (x.requires_grad and torch.is_grad_enabled() and x.get_device() == self.device):
            return None
        if not (x.is_contiguous(memory_format=_LAST) or (bias is None and x.is_contiguous())):
            return None
        if not x.numel() or (bias is not None and bias.dtype != x.dtype):
            return None
        return _quantize(x, bias, (self, row, number.qmin, number.qmax, clamp, in_place))


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, site: tuple[Any, ...]) -> Tensor:
        sites, row, qmin, qmax, clamp, in_place = site
        size, address = x.numel(), x.data_ptr()
        y = x if in_place else torch.empty_like(x)
        bits = x.new_empty((size + 7) // 8, dtype=torch.uint8)
        shape, added = ((0, 8), None) if bias is None else (bias.shape, bias.data_ptr())
        is_even = size < 2**31 and not (size | address | (added or 0)) % 16
        key = sites.traits, x.dtype, qmin, qmax, clamp, bias is None, shape[1] % 16
        relaunch = sites.launchers.get(key) if is_even else None
        if relaunch is not None and private.current_gpu() == sites.device:
            tensors = address, y.data_ptr(), bits.data_ptr(), None, *sites.addresses, added, None
            relaunch(-(-size // activation.PER_PROGRAM), *tensors, row, size, shape[1])
        else:
            fixed = sites.ranges, sites.pending, row, activation.constants(qmin, qmax, clamp)
            launched = activation.run(x, y, bits, None, fixed, bias)
            if is_even:
                sites.launchers[key] = relauncher(launched)
        if in_place:
            ctx.mark_dirty(x)
        ctx.save_for_backward(bits)
        ctx.settings = (
            sites.launchers,
            (sites.device, x.dtype) if is_even else None,
            x.stride(),
            shape,
        )
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (bits,), (launchers, key, strides, (rows, channels)) = ctx.saved_tensors, ctx.settings
        if torch.is_grad_enabled():
            out = activation.masked(grad, bits, strides)
            return out, (out.sum((0, 2, 3)) / rows).expand(rows, -1) if rows else None, None
        grad, out = in_order(grad, strides)
        size, addresses = grad.numel(), (grad.data_ptr(), out.data_ptr(), bits.data_ptr())
        each = _bytes_for(channels) if rows else 0
        key = None if key is None or (addresses[0] | addresses[2]) % 16 else (*key, each)
        relaunch, launched, sums = launchers.get(key), None, None
        if rows:
            sums, width = grad.new_empty((rows, channels)), channels // 8
            programs, sizes = rows * -(-width // each), (size // channels, width, rows)
            if relaunch is None:
                args = grad, out, bits, sums, *sizes
                launched = launch(_backward, programs, args, (_TILE // each, each), _WARPS)
            else:
                relaunch(programs, *addresses, sums.data_ptr(), *sizes)
        elif relaunch is None:
            launched = activation.run_backward(grad, out, bits, None, None)
        else:
            relaunch(-(-size // activation.PER_PROGRAM), *addresses, None, None, size)
        if key is not None and launched is not None:
            launchers[key] = relauncher(launched)
        return out, sums, None


_quantize = private.bare_apply(_Quantize)
