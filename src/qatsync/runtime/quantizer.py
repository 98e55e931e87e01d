"""What a site does to a tensor.

``Quantizer`` is both the protocol and the way of training. Calibration, export and the report put
a subclass in its place, and so run the very ops that training does.
"""

from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from qatsync.backends import dispatch
from qatsync.backends.compiled import CompiledSites
from qatsync.distributed.shards import local
from qatsync.formats import reference
from qatsync.formats.reference import Clamp, Norm
from qatsync.formats.scaled import StoredScales
from qatsync.ops.base import Keywords, LayerCall
from qatsync.ops.sites import ActivationSite, IntegerBias, OpPlan, WeightSite
from qatsync.runtime.notices import CALL_REFRESH, warn_if_traced
from qatsync.runtime.tables import Tables
from qatsync.runtime.weight_cache import cache_of

_FINEST_BIAS = 2**23  # with more steps than this, float32 has nothing to round


class Context(Protocol):
    """What a quantizer may know of the forward that it is part of."""

    @property
    def root(self) -> Tables: ...

    @property
    def compiled(self) -> CompiledSites | None: ...

    def is_training(self) -> bool: ...

    def pending(self) -> Tensor | None:
        """Where to record what a site sees, if it observes."""

    def warn_once(self, key: str, message: str) -> None: ...


class Quantizer:
    # False leaves weights, biases, batch norms and SiLUs as the float model computes them.
    quantizes = True
    # A transposed convolution absorbs its batch norm only in a file, which changes no code.
    folds_transposed = False

    def enter(self, root: Tables, args: tuple[object, ...], kwargs: Keywords) -> None:
        """Called with the arguments whenever the model, or a part of it, is called from outside."""
        warn_if_traced()

    def activation(
        self,
        context: Context,
        site: ActivationSite,
        x: Tensor,
        clamp: Clamp | None = None,
        in_place: bool = False,
    ) -> Tensor:
        """Quantize ``x``, after clamping it as a ReLU or hardtanh would."""
        root, fmt = context.root, site.format
        if fmt.dynamic_dims:
            return dispatch.dynamic_activation(x, fmt)
        delta = local(root.qatsync_nudges)[site.row].to(x.device) if fmt.learned else None
        ranges, pending, compiled = root.qatsync_ranges, context.pending(), context.compiled
        return dispatch.activation(
            x, ranges, pending, site.row, fmt, clamp, in_place, delta, compiled
        )

    def weight(
        self,
        context: Context,
        site: WeightSite,
        weight: Tensor,
        bias: Tensor | None,
        norm: Norm | None,
    ) -> tuple[Tensor, Tensor | None]:
        """The weight and bias to compute with. A recurrent op asks once for each of its weights."""
        stored = stored_scales(context, site, weight)
        if type(self) is not Quantizer or (cache := cache_of(context.root)) is None:
            return dispatch.layer_parameters(weight, bias, site.format, norm, stored)
        compute = partial(dispatch.layer_parameters, weight, bias, site.format, norm, stored)
        sources = [site.format, bias, *(norm or ()), *(stored or ())]
        return cache.get(site.name, weight, sources, compute)

    def layer(self, context: Context, call: LayerCall, norm: Norm | None) -> Tensor:
        """The output of a layer, with ``norm`` folded in. Here its input meets its weight."""
        site = call.plan.weight
        assert site is not None
        weight, bias = self.weight(context, site, call.weight, call.bias, norm)
        # Rounding the bias moves one code in thousands: too few to learn from, so a training step
        # saves the launches, but enough to show in the predictions of a deep network.
        if bias is not None and call.plan.bias is not None and not context.is_training():
            bias = self._cached_bias(context, call, bias, norm)
        compiled = context.compiled if call.op.kind == "conv" else None
        if compiled and bias is not None and dispatch.takes_bias_later(call.input, weight):
            return compiled.sums.with_bias(call.compute(weight, None), bias)
        return call.compute(weight, bias)

    def _cached_bias(
        self, context: Context, call: LayerCall, bias: Tensor, norm: Norm | None
    ) -> Tensor:
        if type(self) is not Quantizer or (cache := cache_of(context.root)) is None:
            return self.bias(context, call, bias, norm)
        assert call.plan.weight is not None
        stored = stored_scales(context, call.plan.weight, call.weight)
        sources = [bias, context.root.qatsync_ranges, *(stored or ())]
        compute = partial(self.bias, context, call, bias, norm)
        return cache.get(f"{call.plan.name} bias", call.weight, sources, compute)

    def bias(self, context: Context, call: LayerCall, bias: Tensor, norm: Norm | None) -> Tensor:
        """As an integer kernel holds it. ``norm`` is already folded into it."""
        site, plan = call.plan.weight, call.plan.bias
        if not self.quantizes or site is None or plan is None or call.weight.numel() == 0:
            return bias
        # A weight's largest values have the scales of the whole, and are far quicker to round.
        largest = call.weight.detach().abs().amax(list(range(1, call.weight.dim())), keepdim=True)
        stored = stored_scales(context, site, call.weight)
        scales = reference.quantize_weight(largest, site.format, stored)[1].flatten() / plan.gain
        if norm is not None:
            scales = scales * reference.fold(None, norm)[0].detach().abs()
        return _rounded_bias(bias, scales, context.root.qatsync_ranges[plan.input.row], plan)

    def fused_silu(
        self, context: Context, plan: OpPlan, x: Tensor, in_place: bool
    ) -> Tensor | None:
        """A shortcut for the gate and the output of a SiLU, which only training itself takes."""
        gate, output = plan.inner[0], plan.output
        if type(self) is not Quantizer or output is None or gate.format.learned:
            return None
        ranges, rows, pending = (
            context.root.qatsync_ranges,
            (gate.row, output.row),
            context.pending(),
        )
        return dispatch.fused_silu(
            x, ranges, pending, rows, gate.format, in_place, context.compiled
        )

    def rounded_silu(
        self, context: Context, plan: OpPlan, x: Tensor, in_place: bool
    ) -> Tensor | None:
        """In a compiled graph: ``fused_silu`` together with the site of its input."""
        inputs = [site for site in (plan.incoming, *plan.inputs) if site is not None]
        output, compiled = plan.output, context.compiled
        if type(self) is not Quantizer or compiled is None or output is None:
            return None
        if len(inputs) != 1 or not plan.inner:
            return None
        first, gate = inputs[0], plan.inner[0]
        rows, formats = [first.row, gate.row, output.row], (first.format, gate.format)
        ranges, pending = context.root.qatsync_ranges, context.pending()
        return dispatch.rounded_silu(x, ranges, pending, rows, formats, in_place, compiled)

    def note_float_input(self, context: Context, plan: OpPlan, maker: str) -> None:
        """Called when the op ``maker`` has come between a layer and its input's quantizer."""
        context.warn_once(f"{plan.name} input", about_float_input(plan, maker))


def about_float_input(plan: OpPlan, maker: str) -> str:
    return (
        f"{plan.name} gets its input in float, from a '{maker}' that prepare did not see there. "
        f"Give prepare an input that takes this path in more_examples=. {CALL_REFRESH}"
    )


def _rounded_bias(bias: Tensor, weight_scales: Tensor, span: Tensor, plan: IntegerBias) -> Tensor:
    """The gradient passes."""
    scale, _, usable = reference.scale_and_zero_point(span.to(bias.device), plan.input.format)
    given, step = bias.detach(), scale * weight_scales
    steps = given / step
    change = torch.where(usable & (steps.abs() < _FINEST_BIAS), steps.round() * step - given, 0.0)
    return bias + change.to(bias.dtype)


def stored_scales(context: Context, site: WeightSite, weight: Tensor) -> StoredScales | None:
    """What the model keeps of a weight's scales, unless the weight has outgrown that."""
    if site.clips is None and site.pinned is None:
        return None
    if not fits(site, weight):
        context.warn_once(
            f"{site.name} scales",
            f"{site.name} has another number of channels than prepare saw, so its weight scales "
            f"are not learned or pinned. {CALL_REFRESH}",
        )
        return None
    return scales_in(context.root, site, weight.device)


def fits(site: WeightSite, weight: Tensor) -> bool:
    """Whether the site's stored scales are for a weight of this shape."""
    if site.pinned is not None or site.factors is not None:
        return tuple(weight.shape) == site.shape
    axis = site.format.axis
    return (
        site.clips is None
        or axis is None
        or weight.shape[axis] == site.clips.stop - site.clips.start
    )


def factors_in(root: Tables, site: WeightSite) -> Tensor | None:
    factors = site.factors
    return None if factors is None else root.qatsync_factors[factors.start : factors.stop]


def scales_in(root: Tables, site: WeightSite, device: torch.device | None) -> StoredScales | None:
    """With a ``device``, the learned ratios get a gradient there."""
    clips, pinned = site.clips, site.pinned
    scales = None if pinned is None else root.qatsync_scales[pinned.start : pinned.stop]
    if clips is None:
        return None if scales is None else StoredScales(None, None, scales)
    first, delta = root.qatsync_ranges.shape[0], None
    if device is not None:
        delta = local(root.qatsync_nudges)[first + clips.start : first + clips.stop].to(device)
    return StoredScales(root.qatsync_clips[clips.start : clips.stop], delta, scales)
