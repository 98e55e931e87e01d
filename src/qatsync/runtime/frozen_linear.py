"""A linear layer whose weight is frozen, perhaps with a LoRA adapter that is not.

Autograd would keep each rounded weight until backward, which is a second copy of the model, and
would reach the adapter through a gradient of the weight's size. This rounds again in backward,
and gives the adapter its gradient as float LoRA does. Clipped weights pass theirs on too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qatsync.backends import dispatch
from qatsync.formats.reference import is_transformed
from qatsync.formats.scaled import StoredScales, WeightFormat
from qatsync.ops.adapters import LowRank
from qatsync.ops.base import LayerCall
from qatsync.ops.layers import ADDMM, LINEAR
from qatsync.runtime.module_call import ModuleCall
from qatsync.runtime.quantizer import Quantizer, stored_scales


def takes(frame: ModuleCall, call: LayerCall) -> bool:
    if call.weight.requires_grad or not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    site, x = call.plan.weight, call.input
    return (
        (call.op is LINEAR or call.op is ADDMM)
        and type(frame.state.quantizer) is Quantizer
        and frame.is_training()
        and call.plan.fold is None
        and not (
            site is None or site.factors or (site.clips and frame.root.qatsync_nudges.requires_grad)
        )
        and type(call.weight) is nn.Parameter
        and type(x) is Tensor
        and x.numel() > 0
        and not (x.is_nested or is_transformed())
        and (call.op is LINEAR or call.args[0].dim() == 1)
    )


def run(frame: ModuleCall, call: LayerCall, adapter: LowRank | None = None) -> Tensor:
    """The layer's output, before any quantizer of that."""
    site, x = call.plan.weight, call.input
    assert site is not None
    stored = stored_scales(frame, site, call.weight)
    rounding = partial(_rounded, site.format, stored, adapter, call.op is ADDMM)
    bias = call.args[0] if call.op is ADDMM else call.bias
    down, up, scaling = (None, None, 1.0) if adapter is None else adapter[:3]
    # Flattened out here, since a view that a Function makes may not be written to.
    tokens = x.reshape(-1, x.shape[-1])
    y = _FrozenLinear.apply(tokens, bias, call.weight, down, up, scaling, rounding)
    return y.view(*x.shape[:-1], -1)


def _rounded(
    fmt: WeightFormat,
    stored: StoredScales | None,
    adapter: LowRank | None,
    is_transposed: bool,
    weight: Tensor,
    down: Tensor,
    up: Tensor,
) -> Tensor:
    """With a row for each output."""
    with torch.no_grad():
        if adapter is not None:
            weight = adapter._replace(down=down, up=up).merged(weight)
        weight = dispatch.layer_parameters(weight, None, fmt, None, stored)[0]
    return weight.T if is_transposed else weight


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        weight: Tensor,
        down: Tensor | None,
        up: Tensor | None,
        scaling: float,
        rounding: Callable[..., Tensor],
    ) -> Tensor:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[3:5]) else None, weight, down, up)
        ctx.scaling, ctx.rounding = scaling, rounding
        return F.linear(x, rounding(weight, down, up), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, down, up = ctx.saved_tensors
        for_x, for_bias, _, for_down, for_up = ctx.needs_input_grad[:5]
        grad_x = grad @ ctx.rounding(weight, down, up).to(grad.dtype) if for_x else None
        grad_down = grad_up = None
        if x is not None:
            x, down, up = x.to(grad.dtype), down.to(grad.dtype), up.to(grad.dtype)
            grad_down = (grad @ up * ctx.scaling).T @ x if for_down else None
            grad_up = grad.T @ (x @ down.T * ctx.scaling) if for_up else None
            if for_x and torch.is_grad_enabled():  # a gradient penalty will differentiate this
                low_rank = grad @ up @ down - grad @ up.detach() @ down.detach()
                grad_x = grad_x + low_rank * ctx.scaling
        return grad_x, grad.sum(0) if for_bias else None, None, grad_down, grad_up, None, None
