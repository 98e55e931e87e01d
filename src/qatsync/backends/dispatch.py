"""Fake quantization by the fastest route: Triton, a shortcut on the CPU, or the reference."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from qatsync import _torch_private as private
from qatsync.backends import cpu, in_parts
from qatsync.backends.availability import triton_runs_on
from qatsync.backends.compiled import CompiledSites
from qatsync.formats import reference
from qatsync.formats.integer import Integer
from qatsync.formats.learned import GAIN
from qatsync.formats.reference import Clamp, Norm, clamped
from qatsync.formats.scaled import ActivationFormat, StoredScales, WeightFormat

_KERNEL_DEVICE = "cuda"
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@functools.cache
def _kernel(name: str) -> ModuleType:
    return importlib.import_module(f"qatsync.backends.triton.{name}")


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
        and x.dtype == ranges.dtype
        and type(x) is Tensor
        and x.numel() > 0
        and not reference.is_transformed()
    )


def is_plain_integer(fmt: ActivationFormat | WeightFormat) -> bool:
    """The formats that the fast paths take. Any other goes to the reference."""
    return type(fmt.number) is Integer and type(fmt) in (ActivationFormat, WeightFormat)


def _fits(ranges: Tensor, x: Tensor) -> bool:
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
    is_plain = is_plain_integer(fmt)
    if is_plain and _kernels_take(x) and _fits(ranges, x):
        return _kernel("activation").fake_quantize(
            x,
            ranges,
            pending,
            row,
            fmt.number.qmin,
            fmt.number.qmax,
            clamp,
            in_place,
            log_scale_delta,
            1 / GAIN,
        )
    if is_plain and log_scale_delta is None and _host_takes(x, ranges):
        seen = None if pending is None else pending[row]
        if (y := cpu.fake_quantize(x, ranges[row], seen, fmt, clamp, in_place)) is not None:
            return y
    if compiled is None or ranges.device != x.device:
        if pending is not None:
            observe(clamped(x.detach(), clamp), pending, row)
        steps = reference.steps_over(ranges[row].to(x.device), fmt)
    else:
        if pending is not None:
            compiled.observe(row, clamped(x.detach(), clamp))
        steps = compiled.steps(ranges, row, fmt)
    y = reference.round_to(x, steps, fmt.number, log_scale_delta, clamp)
    return x.copy_(y) if in_place else y


class SitesOnGpu:
    """``activation`` for tables that are known to suit the kernels, with fewer questions asked."""

    def __init__(self, ranges: Tensor, pending: Tensor | None) -> None:
        self._ranges, self._pending, self._device = ranges, pending, ranges.get_device()
        self._fake_quantize = _kernel("activation").fake_quantize

    def activation(
        self, x: Tensor, row: int, fmt: ActivationFormat, clamp: Clamp | None, in_place: bool
    ) -> Tensor | None:
        """None for any tensor or format but the usual ones."""
        number: Any = fmt.number
        if type(fmt) is not ActivationFormat or type(number) is not Integer:
            return None
        if fmt.learned or fmt.dynamic_dims or type(x) is not Tensor:
            return None
        if x.dtype not in _KERNEL_DTYPES or x.get_device() != self._device or not x.numel():
            return None
        tables, ends = (self._ranges, self._pending), (number.qmin, number.qmax)
        return self._fake_quantize(x, *tables, row, *ends, clamp, in_place, None, 1.0)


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
    if not (is_plain_integer(fmt) and suits_kernels(x)):
        return None
    if ranges.dtype != torch.float32 or ranges.device != x.device:
        return None
    if torch.compiler.is_compiling():
        if compiled is None or rows[1] != rows[0] + 1:
            return None
        y = compiled.silu(x.clone() if in_place else x, ranges, pending is not None, rows[0], fmt)
        return x.copy_(y) if in_place else y
    if not _kernel("layout").is_dense(x):
        return None
    return _kernel("gated").silu(
        x, (ranges, pending, *rows, fmt.number.qmin, fmt.number.qmax), in_place
    )


def dynamic_activation(x: Tensor, fmt: ActivationFormat) -> Tensor:
    return x if x.numel() == 0 else reference.fake_quantize(x, reference.own_spans(x, fmt), fmt)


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
    if _kernels_take(weight) and is_plain_integer(fmt) and fmt.axis == 0 and stored is None:
        if fmt.group_size is None and (kernel := _kernel("weight")).has_dense_rows(weight):
            return kernel.layer_parameters(weight, bias, fmt.number.qmax, norm)
        if fmt.group_size is not None and norm is None and weight.is_contiguous():
            return _kernel("groups").rounded(
                weight, fmt.group_size, fmt.number.qmin, fmt.number.qmax
            ), bias
    return reference.folded(in_parts.fake_quantize_weight(weight, fmt, stored), bias, norm)


def move_statistics(mean: Tensor, var: Tensor, batch: Tensor, momentum: float) -> None:
    """See ``reference.move_statistics``."""
    if _kernels_take(mean) and mean.is_contiguous() and var.is_contiguous():
        _kernel("statistics").move(mean, var, batch, momentum)
    else:
        reference.move_statistics(mean.detach(), var.detach(), batch.detach(), momentum)
