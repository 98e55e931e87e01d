"""Where the layers of ``linear.py`` are worth taking, and can be."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from qatsync._torch_private import run_while_tracing
from qatsync.backends import dispatch, grids
from qatsync.backends.triton.layout import result_dtype
from qatsync.formats.integer import Integer
from qatsync.formats.scaled import ActivationFormat, WeightFormat

# A copy of a smaller weight is not worth a launch and a backward in Python.
SMALLEST_WEIGHT = 2**19
# Multiply-accumulates. Below this, an integer product saves less than its launches cost.
SMALLEST_PRODUCT = 2**32


def traits(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
    """All that the choices below read of plain tensors. The number of tokens mostly varies."""
    size = x.numel() * weight.shape[0]
    inputs = x.dtype, x.device, x.shape[-1:], x.requires_grad, size > 0, size >= SMALLEST_PRODUCT
    added = None if bias is None else (type(bias), bias.dtype, bias.device, bias.shape)
    return inputs, weight.dtype, weight.device, weight.shape, weight.stride(), added


def grid_for(x: Tensor, weight: Tensor, bias: Tensor | None, fmt: WeightFormat) -> list[int] | None:
    """The weight's grid, if the call is an ordinary one. ``F.linear`` judges all others."""
    if weight.numel() < SMALLEST_WEIGHT or weight.dim() != 2 or not _goes_with(x, weight):
        return None
    channels, width = weight.shape
    if x.is_nested or x.dim() == 0 or x.shape[-1] != width or x.numel() == 0:
        return None
    if bias is not None and not (_goes_with(bias, weight) and bias.shape == (channels,)):
        return None
    return dispatch.weight_grid(weight, fmt)


def _goes_with(x: Tensor, weight: Tensor) -> bool:
    if type(x) not in (Tensor, nn.Parameter) or x.get_device() != weight.get_device():
        return False
    if x.dtype == weight.dtype:
        return True
    return dispatch.suits_kernels(x) and result_dtype(x) == result_dtype(weight)


def takes_codes(
    x: Tensor, weight: Tensor, ranges: Tensor, inputs: ActivationFormat, weights: WeightFormat
) -> bool:
    """Whether both operands are int8 with scales that factor out of the sum, and large enough."""
    channels, width = weight.shape
    return (
        weights.group_size is None
        and type(weights.number) is Integer
        and type(inputs.number) is Integer
        and grids.of_activation(inputs) is not None
        and inputs.number.bits <= 8
        and not inputs.learned
        and (inputs.dynamic_dims == 1 if inputs.dynamic_dims else dispatch.fits_kernels(ranges, x))
        and channels % 16 == 0
        and width % 16 == 0
        and x.numel() * channels >= SMALLEST_PRODUCT
        and _is_hopper(x.get_device())
    )


def would_keep_a_copy(x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether ``F.linear`` would keep more than in float, where autocast makes a copy too."""
    return x.requires_grad and torch.is_grad_enabled() and weight.dtype == dtype


@run_while_tracing
def _is_hopper(device: int) -> bool:
    """The product is written and measured for it. -1 is Triton's interpreter."""
    return device < 0 or (torch.version.hip is None and _capability(device) == (9, 0))


_capability = functools.cache(torch.cuda.get_device_capability)
