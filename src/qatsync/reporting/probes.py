"""Quantizers that run a prepared model in float, but for what is being looked at."""

import math

import torch
from torch import Tensor

from qatsync.algorithms import histogram
from qatsync.formats import reference
from qatsync.formats.reference import Clamp, Norm
from qatsync.ops.base import LayerCall
from qatsync.ops.sites import ActivationSite, WeightSite
from qatsync.runtime.quantizer import Context, Quantizer, stored_scales


class Only(Quantizer):
    """Quantizes one site or weight, or none. Ops are split and folded as when all are."""

    def __init__(self, name: str | None) -> None:
        self.name = name

    def activation(
        self,
        context: Context,
        site: ActivationSite,
        x: Tensor,
        clamp: Clamp | None = None,
        in_place: bool = False,
    ) -> Tensor:
        if site.name == self.name:
            return super().activation(context, site, x, clamp, in_place)
        x = reference.clamped(x, clamp, in_place)
        self.see(context, site, x)
        return x

    def weight(
        self,
        context: Context,
        site: WeightSite,
        weight: Tensor,
        bias: Tensor | None,
        norm: Norm | None,
    ) -> tuple[Tensor, Tensor | None]:
        if site.name == self.name:
            return super().weight(context, site, weight, bias, norm)
        self.see_weight(context, site, weight)
        return reference.folded(weight, bias, norm)

    def bias(self, context: Context, call: LayerCall, bias: Tensor, norm: Norm | None) -> Tensor:
        is_chosen = call.plan.weight is not None and call.plan.weight.name == self.name
        return super().bias(context, call, bias, norm) if is_chosen else bias

    def see(self, context: Context, site: ActivationSite, x: Tensor) -> None:
        pass

    def see_weight(self, context: Context, site: WeightSite, weight: Tensor) -> None:
        pass


class Tally:
    """Sums over the finite values of one site or weight."""

    def __init__(self, kind: str, bits: int, span: tuple[float, float] | None) -> None:
        self.kind, self.bits, self.span = kind, bits, span
        self.low, self.high = math.inf, -math.inf
        self.signal = self.noise = 0.0
        self.values = self.clipped = 0
        self.counts = torch.zeros(histogram.BINS, dtype=torch.int64)

    def add(self, x: Tensor, rounded: Tensor, scale: Tensor) -> None:
        finite = x.isfinite()
        error = torch.where(finite, rounded - x, 0.0)
        # Rounding alone moves a value by half a step at most.
        self.clipped += int((error.abs() > 0.501 * scale).sum())
        self.noise += error.norm().item() ** 2
        if len(x := x[finite]):
            self.low, self.high = min(self.low, x.min().item()), max(self.high, x.max().item())
            self.signal += x.norm().item() ** 2
            self.values += len(x)
            self.counts += histogram.count(x).cpu()


class Survey(Only):
    """Tallies what rounding would do to each float tensor."""

    def __init__(self) -> None:
        super().__init__(None)
        self.tallies: dict[str, Tally] = {}

    def see(self, context: Context, site: ActivationSite, x: Tensor) -> None:
        if x.numel() == 0:
            return
        grid, x = site.format, reference.widened(x)
        stored = None if grid.dynamic_dims else context.root.qatsync_ranges[site.row].to(x.device)
        if site.name not in self.tallies:
            span = None if stored is None else (stored[0].item(), stored[1].item())
            bits = grid.number.bits
            self.tallies[site.name] = Tally("activation", bits, span)
        steps = reference.steps_over(
            reference.own_spans(x, grid) if stored is None else stored, grid
        )
        self.tallies[site.name].add(
            x, reference.round_to(x, steps, grid.number, None, None), steps[0]
        )

    def see_weight(self, context: Context, site: WeightSite, weight: Tensor) -> None:
        if weight.numel() == 0:
            return
        codes, scale = reference.quantize_weight(
            weight, site.format, stored_scales(context, site, weight)
        )
        top = scale.abs().max().item() * -site.format.number.qmin
        tally = self.tallies.setdefault(
            site.name, Tally("weight", site.format.number.bits, (-top, top))
        )
        tally.span = min(tally.span or (0, 0), (-top, top))  # a recurrent layer has several weights
        tally.add(reference.widened(weight).reshape(codes.shape), codes * scale, scale.abs())
