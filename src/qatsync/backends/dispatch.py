"""Fake quantization by the fastest route: Triton, a shortcut on the CPU, or the reference."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from qatsync import _torch_private as private
from qatsync.backends import compiled_kernels, compiled_silu, cpu, grids, in_parts, weights
from qatsync.backends.availability import triton_runs_on
from qatsync.backends.compiled import CompiledSites
from qatsync.backends.folded import folded
from qatsync.backends.grids import is_plain_integer
from qatsync.backends.opaque import kernels
from qatsync.backends.sums import is_channels_last
from qatsync.backends.triton.layout import is_dense, result_dtype
from qatsync.formats import reference
from qatsync.formats.learned import GAIN
from qatsync.formats.reference import Clamp, Norm, clamped
from qatsync.formats.scaled import ActivationFormat, StoredScales, WeightFormat

_KERNEL_DEVICE = "cuda"
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _kernels_take(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and suits_kernels(x)


def suits_kernels(x: Tensor) -> bool:
    return (
        (x.is_cuda if _KERNEL_DEVICE == "cuda" else x.device.type == _KERNEL_DEVICE)
        and x.dtype in _KERNEL_DTYPES
        and type(x) in (Tensor, nn.Parameter)
        and x.numel() > 0
        and not reference.is_transformed()
        and triton_runs_on(x.get_device())
    )


def _host_takes(x: Tensor, ranges: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and ranges.is_cpu
        and x.dtype == ranges.dtype in (torch.float32, torch.float64)
        and type(x) is Tensor
        and x.numel() > 0
        and not reference.is_transformed()
    )


def fits_kernels(ranges: Tensor, x: Tensor) -> bool:
    return ranges.dtype == torch.float32 and ranges.get_device() == x.get_device()


def activation(
    x: Tensor,
    ranges: Tensor,
    pending: Tensor | None,
    row: int,
    fmt: ActivationFormat,
    clamp: Clamp | None = None,
    in_place: bool = False,
    log_scale_delta: Tensor | None = None,
    compiled: CompiledSites | None = None,
) -> Tensor:
    """Clamp ``x``, record its extremes in ``pending[row]``, and round it over ``ranges[row]``."""
    grid = grids.of_activation(fmt) if suits_kernels(x) and fits_kernels(ranges, x) else None
    if grid and not torch.compiler.is_compiling():
        return kernels("activation").fake_quantize(
            x, ranges, pending, row, grid[0], grid[1], clamp, in_place, log_scale_delta, 1 / GAIN
        )
    if compiled is not None:
        # Other layouts are traced: the compiler reorders them for its convolutions, and for
        # transformers it fuses a quantizer into the op before it.
        if grid and log_scale_delta is None and is_channels_last(x):
            return compiled.quantize(x, ranges, pending, row, grid, clamp, in_place)
        compiled.sums.forget()
    if log_scale_delta is None and _host_takes(x, ranges) and is_plain_integer(fmt):
        seen = None if pending is None else pending[row]
        if (rounded := cpu.fake_quantize(x, ranges[row], seen, fmt, clamp, in_place)) is not None:
            return rounded
    if pending is not None:
        record(clamped(x.detach(), clamp), pending, row, compiled)
    if compiled is None or ranges.device != x.device:
        steps = reference.steps_over(ranges[row].to(x.device), fmt)
    else:
        steps = compiled.steps(ranges, row, fmt)
    y = reference.round_to(x, steps, fmt.number, log_scale_delta, clamp)
    return x.copy_(y) if in_place else y


def fused_silu(
    x: Tensor,
    ranges: Tensor,
    pending: Tensor | None,
    rows: tuple[int, int],
    fmt: ActivationFormat,
    in_place: bool,
    compiled: CompiledSites | None,
) -> Tensor | None:
    """``x * sigmoid(x)`` with the gate and the product quantized, if one kernel can do it all."""
    if not (is_plain_integer(fmt) and suits_kernels(x) and fits_kernels(ranges, x)):
        return None
    if torch.compiler.is_compiling():
        if compiled is None:
            return None
        compiled.sums.forget()
        sites = ranges, compiled.table_for_kernels(pending), list(rows), _ends(fmt)
        y = compiled_silu.silu(x.clone() if in_place else x, *sites)
        return x.copy_(y) if in_place else y
    if not is_dense(x):
        return None
    return kernels("gated").silu(x, (ranges, pending, *rows, *_ends(fmt)), in_place)


def rounded_silu(
    x: Tensor,
    ranges: Tensor,
    pending: Tensor | None,
    rows: list[int],
    formats: tuple[ActivationFormat, ActivationFormat],
    in_place: bool,
    compiled: CompiledSites,
) -> Tensor | None:
    """``fused_silu`` when compiled, after the site that is first in ``rows`` and ``formats``."""
    if not (is_channels_last(x) and suits_kernels(x) and fits_kernels(ranges, x)):
        return None
    for fmt in formats:
        if fmt.learned or not (is_plain_integer(fmt) and fmt.is_static_int8):
            return None
    if (grid := _ends(formats[0])) != _ends(formats[1]):
        return None
    terms = compiled.sums.take(x)
    compiled.sums.forget()
    seen = compiled.table_for_kernels(pending)
    y = compiled_silu.silu_of_sum(x, *terms, ranges, seen, rows, grid)
    return compiled_kernels.overwritten(x, y) if in_place else y


def _ends(fmt: ActivationFormat) -> list[int]:
    return [int(fmt.number.qmin), int(fmt.number.qmax)]


def dynamic_activation(x: Tensor, fmt: ActivationFormat) -> Tensor:
    dims = fmt.dynamic_dims
    if _kernels_take(x) and x.shape[-dims:].numel() % 8 == 0 and (grid := grids.of_activation(fmt)):
        return kernels("tokens").fake_quantize(x, dims, grid)
    return x if x.numel() == 0 else reference.fake_quantize(x, reference.own_spans(x, fmt), fmt)


def record(x: Tensor, pending: Tensor, row: int, compiled: CompiledSites | None) -> None:
    """``observe``, which a compiled forward puts off until it ends."""
    if compiled is None or pending.device != x.device:
        observe(x, pending, row)
    else:
        compiled.observe(row, x)


def observe(x: Tensor, pending: Tensor, row: int) -> None:
    if reference.is_transformed():
        # torch.func forbids writes to outside tensors. Under its wrappers is the whole batch.
        with private.outside_functorch():
            return _observe(torch.func.debug_unwrap(x), pending, row)
    _observe(x, pending, row)


def _observe(x: Tensor, pending: Tensor, row: int) -> None:
    pending[row] = torch.maximum(pending[row], reference.extremes(x).to(pending))


def layer_parameters(
    weight: Tensor,
    bias: Tensor | None,
    fmt: WeightFormat,
    norm: Norm | None,
    stored: StoredScales | None = None,
) -> tuple[Tensor, Tensor | None]:
    """See ``reference.layer_parameters``."""
    if fmt.axis == 1 and _can_transpose(weight, fmt, stored) and norm is None:
        transposed = weight.t().contiguous()
        return layer_parameters(transposed, None, replace(fmt, axis=0), None, stored)[0].t(), bias
    if (grid := weight_grid(weight, fmt)) is None:
        return reference.folded(in_parts.fake_quantize_weight(weight, fmt, stored), bias, norm)
    scales, dtype = weights.for_kernels(stored, weight), result_dtype(weight)
    if norm is None:
        return weights.rounded(weight, *scales, grid, dtype), bias
    qmax = None
    if stored is None and grids.is_plain_channel(fmt):
        qmax = grid[2]
    else:
        weight = weights.rounded(weight, *scales, grid, weight.dtype)
    return folded(weight, bias, *norm[:4], float(norm.eps), qmax, dtype)


def weight_grid(weight: Tensor, fmt: WeightFormat) -> list[int] | None:
    """The format as ``kernel_ops`` takes it, if the kernels can round this weight."""
    return grids.of_weight(weight, fmt) if suits_kernels(weight) else None


def takes_bias_later(x: Tensor, weight: Tensor) -> bool:
    """Whether in a compiled graph the next quantizer's kernel could add a convolution's bias."""
    fits = is_channels_last(x) and weight.dim() == 4 and weight.shape[0] % 8 == 0
    return fits and torch.compiler.is_compiling() and suits_kernels(x)


def _can_transpose(weight: Tensor, fmt: WeightFormat, stored: StoredScales | None) -> bool:
    """For ``x @ weight``, a copy with whole rows takes far less than the reference's passes."""
    keeps_order = stored is None or stored.pinned is None or fmt.group_size is None
    return weight.dim() == 2 and keeps_order and type(fmt) is WeightFormat and _kernels_take(weight)


def move_statistics(mean: Tensor, var: Tensor, batch: Tensor, momentum: float) -> None:
    """See ``reference.move_statistics``."""
    if _kernels_take(mean) and mean.is_contiguous() and var.is_contiguous():
        kernels("statistics").move(mean, var, batch, momentum)
    else:
        reference.move_statistics(mean.detach(), var.detach(), batch.detach(), momentum)
