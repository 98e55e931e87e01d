"""A shortcut for large linear layers in training, which sees the input before its quantizer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatsync import _torch_private as private
from qatsync.backends import dispatch, grids, linear, linear_choice, weights
from qatsync.backends.opaque import kernels
from qatsync.backends.triton.layout import result_dtype
from qatsync.ops.sites import ActivationSite, OpPlan
from qatsync.runtime.module_call import ModuleCall
from qatsync.runtime.quantizer import Quantizer, stored_scales
from qatsync.runtime.weight_cache import cache_of


class Way(NamedTuple):
    """How a layer runs. It follows from its plan and from ``linear_choice.traits``."""

    grid: list[int]
    dtype: torch.dtype
    on_codes: bool


def run(
    call: ModuleCall,
    caller: ModuleCall | None,
    plan: OpPlan,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor | None:
    """The layer's output, before any quantizer of that. ``None`` leaves it to the usual way.

    ``caller`` is the forward that may pass ``x`` to other layers too.
    """
    if not call.is_training() or cache_of(call.root) is not None:
        return None
    way = choose(call, plan, x, weight, bias)
    return None if way is None else run_as(way, call, caller, plan, x, weight, bias)


def choose(
    call: ModuleCall, plan: OpPlan, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Way | None:
    site = plan.weight
    if type(call.state.quantizer) is not Quantizer or site is None or plan.fold is not None:
        return None
    if not (grid := linear_choice.grid_for(x, weight, bias, site.format)):
        return None
    inputs, dtype = plan.inputs[0] if plan.inputs else None, result_dtype(weight)
    if inputs and linear_choice.takes_codes(
        x, weight, call.root.qatsync_ranges, inputs.format, site.format
    ):
        return Way(grid, dtype, True)
    return Way(grid, dtype, False) if linear_choice.would_keep_a_copy(x, weight, dtype) else None


def run_as(
    way: Way,
    call: ModuleCall,
    caller: ModuleCall | None,
    plan: OpPlan,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    assert plan.weight is not None
    grid, dtype, on_codes = way
    inputs = plan.inputs[0] if plan.inputs else None
    scales = weights.for_kernels(stored_scales(call, plan.weight, weight), weight)
    if inputs is None:
        return linear.on_values(x, weight, bias, *scales, grid)
    if not on_codes:
        x = _once(call, caller, _values, inputs, x, dtype)
        return linear.on_values(x, weight, bias, *scales, grid)
    carrier, codes, table = _once(call, caller, _codes, inputs, x, dtype)
    has_offsets = not inputs.format.symmetric
    return linear.on_codes(carrier, codes, table, has_offsets, weight, bias, *scales, grid)


def _once(
    call: ModuleCall,
    caller: ModuleCall | None,
    quantize: Callable[..., Any],
    site: ActivationSite,
    x: Tensor,
    dtype: torch.dtype,
) -> Any:
    """Layers that read one tensor in turn, as attention's three do, share its quantizer's result.

    A compiler does this by itself. A checkpoint must find the same ops when it recomputes.
    """
    if torch.compiler.is_compiling() or caller is None or caller.checkpointed or call.checkpointed:
        return quantize(call, site, x, dtype)
    when = private.tensor_version(x), torch.is_grad_enabled(), x.requires_grad
    where = kernels("launch").stream_of(x), private.top_saved_tensors_hooks()
    key = quantize, site.row, site.format, dtype, call.pending() is None, when, where
    last = caller.last_input
    if last is None or last[0] is not x or last[1] != key:
        last = caller.last_input = x, key, quantize(call, site, x, dtype)
    return last[2]


def _values(call: ModuleCall, site: ActivationSite, x: Tensor, dtype: torch.dtype) -> Tensor:
    assert call.state.quantizer is not None
    x = call.state.quantizer.activation(call, site, x)
    return x if x.dtype == dtype else x.to(dtype)


def _codes(call: ModuleCall, site: ActivationSite, x: Tensor, dtype: torch.dtype) -> Any:
    grid = grids.of_activation(site.format)
    assert grid is not None
    if site.format.dynamic_dims:
        return linear.encoded(x, None, None, 0, grid, dtype)
    ranges, pending = call.root.qatsync_ranges, call.pending()
    if not torch.compiler.is_compiling():
        return linear.encoded(x, ranges, pending, site.row, grid, dtype)
    codes = linear.encoded(x, ranges, None, site.row, grid, dtype)
    if pending is not None and call.compiled is not None:
        call.compiled.encoded.append((site.row, codes[2]))
    elif pending is not None:
        dispatch.observe(codes[2][:, 2:], pending, site.row)
    return codes
