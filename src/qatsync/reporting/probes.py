"""Quantizers that run a prepared model in float, but for what is being looked at."""

import math

import torch
from torch import Tensor

from qatsync.algorithms import histogram
from qatsync.formats import reference
from qatsync.formats.reference import Clamp, Norm
from qatsync.planning.plan import ActivationSite, OpPlan
from qatsync.runtime.frame import Frame
from qatsync.runtime.quantizer import Quantizer, clip_of


class Only(Quantizer):
    """Quantizes one site or weight, or none. Ops are split and folded as when all are."""

    def __init__(self, name: str | None) -> None:
        self.name = name

    def activation(
        self,
        frame: Frame,
        site: ActivationSite,
        x: Tensor,
        clamp: Clamp | None = None,
        in_place: bool = False,
    ) -> Tensor:
        if site.name == self.name:
            return super().activation(frame, site, x, clamp, in_place)
        x = reference.clamped(x, clamp, in_place)
        self.see(frame, site, x)
        return x

    def parameters(
        self, frame: Frame, step: OpPlan, weight: Tensor, bias: Tensor | None, norm: Norm | None
    ) -> tuple[Tensor, Tensor | None]:
        if step.name == self.name:
            return super().parameters(frame, step, weight, bias, norm)
        self.see_weight(frame, step, weight)
        return reference.folded(weight, bias, norm)

    def see(self, frame: Frame, site: ActivationSite, x: Tensor) -> None:
        pass

    def see_weight(self, frame: Frame, step: OpPlan, weight: Tensor) -> None:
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

    def see(self, frame: Frame, site: ActivationSite, x: Tensor) -> None:
        if x.numel() == 0:
            return
        grid, x = site.grid, reference.widened(x)
        stored = None if grid.dynamic_dims else frame.root.qatsync_ranges[site.row].to(x.device)
        if site.name not in self.tallies:
            span = None if stored is None else (stored[0].item(), stored[1].item())
            bits = (grid.qmax - grid.qmin).bit_length()
            self.tallies[site.name] = Tally("activation", bits, span)
        steps = reference.steps_over(
            reference.own_spans(x, grid) if stored is None else stored, grid
        )
        self.tallies[site.name].add(x, reference.round_to(x, steps, None, None), steps[0])

    def see_weight(self, frame: Frame, step: OpPlan, weight: Tensor) -> None:
        if step.weight is None or weight.numel() == 0:
            return
        clip = clip_of(frame, step, weight)
        codes, scale = reference.quantize_weight(weight, step.weight, clip and clip.ratio)
        top = scale.abs().max().item() * -step.weight.qmin
        tally = self.tallies.setdefault(step.name, Tally("weight", step.weight.bits, (-top, top)))
        tally.span = min(tally.span or (0, 0), (-top, top))  # a recurrent layer has several weights
        tally.add(reference.widened(weight).reshape(codes.shape), codes * scale, scale.abs())
