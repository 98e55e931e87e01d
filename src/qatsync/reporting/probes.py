"""What rounding would do to each tensor of the float model."""

import math

import torch
from torch import Tensor

from qatsync.algorithms import histogram
from qatsync.algorithms.trials import Only
from qatsync.formats import reference
from qatsync.formats.numbers import NumberFormat
from qatsync.ops.sites import ActivationSite, WeightSite
from qatsync.runtime.quantizer import Context, stored_scales


class Tally:
    """Sums over the finite values of one site or weight."""

    def __init__(self, kind: str, bits: int, span: tuple[float, float] | None) -> None:
        self.kind, self.bits, self.span = kind, bits, span
        self.low, self.high = math.inf, -math.inf
        self.signal = self.noise = 0.0
        self.values = self.clipped = 0
        self.counts = torch.zeros(histogram.BINS, dtype=torch.int64)

    def add(self, x: Tensor, rounded: Tensor, scale: Tensor, number: NumberFormat) -> None:
        finite = x.isfinite()
        error = torch.where(finite, rounded - x, 0.0)
        unclipped = number.round(x / scale) * scale
        self.clipped += int((finite & ((unclipped - rounded).abs() > scale.abs() / 2)).sum())
        self.noise += error.norm().item() ** 2
        if len(x := x[finite]):
            self.low, self.high = min(self.low, x.min().item()), max(self.high, x.max().item())
            self.signal += x.norm().item() ** 2
            self.values += len(x)
            self.counts += histogram.count(x).cpu()


class Survey(Only):
    """Tallies what rounding would do to each float tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.tallies: dict[str, Tally] = {}

    def see(self, context: Context, site: ActivationSite, x: Tensor) -> None:
        if x.numel() == 0:
            return
        fmt, x = site.format, reference.widened(x)
        stored = None if fmt.dynamic_dims else context.root.qatsync_ranges[site.row].to(x.device)
        if site.name not in self.tallies:
            span = None if stored is None else (stored[0].item(), stored[1].item())
            bits = fmt.number.bits
            self.tallies[site.name] = Tally("activation", bits, span)
        steps = reference.steps_over(reference.own_spans(x, fmt) if stored is None else stored, fmt)
        self.tallies[site.name].add(
            x, reference.round_to(x, steps, fmt.number, None, None), steps[0], fmt.number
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
        tally.add(
            reference.widened(weight).reshape(codes.shape), codes * scale, scale, site.format.number
        )
