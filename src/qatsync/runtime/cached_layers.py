"""Inside ``qatsync.cached``: layers that round not their parameter, but a weight made from it.

LoRA adds to the parameter and input factors divide it. Only the rounded result is kept.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qatsync.ops import adapters
from qatsync.ops.adapters import LowRank
from qatsync.ops.base import LayerCall
from qatsync.ops.layers import over_factors
from qatsync.runtime.quantizer import Quantizer, stored_scales
from qatsync.runtime.weight_cache import cache_of


def run(frame: Any, call: LayerCall, low_ranks: Sequence[LowRank] = ()) -> Tensor | None:
    """The output of a call whose input is not quantized yet, unless nothing can be cached."""
    cache, quantizer = cache_of(frame.root), frame.state.quantizer
    if cache is None or torch.is_grad_enabled() or type(quantizer) is not Quantizer:
        return None
    op, plan, site = call.op, call.plan, call.plan.weight
    if site is None or plan.fold is not None:
        return None
    factors = frame.input_factors(site, call.weight)

    def parameters() -> Any:
        weight, args = adapters.merged(call.weight, list(low_ranks)), list(call.args)
        args[op.weight] = weight if factors is None else over_factors(weight, factors, op.axis)
        given: Any = quantizer.layer(frame, LayerCall(op, plan, _arguments, args, {}), None)
        return given[op.weight], None if op.bias is None else given[op.bias]

    sources = [site.format, frame.is_training(), call.bias, frame.root.qatsync_ranges, factors]
    sources += stored_scales(frame, site, call.weight) or ()
    sources += (part for each in low_ranks for part in each)
    weight, bias = cache.get(f"{plan.name} derived", call.weight, sources, parameters)
    if factors is not None:
        call.args = op.with_activations(call.args, [call.input * factors.to(call.input)])
    call.args = op.with_quantized_inputs(frame, plan, call.args)
    return frame.quantize(plan.output, call.compute(weight, bias))


def _arguments(*args: Any) -> Any:
    return args
