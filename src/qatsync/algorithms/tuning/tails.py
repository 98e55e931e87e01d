"""How much more, or less, clipping hurts the outputs than a rounding error of the same size.

A site's largest values are often the features that decide the result, while its most negative ones
may be about to meet a ReLU. Squared error treats them all alike. As in ``sensitivity``, gradients
along a random direction of the outputs tell them apart.
"""

import torch
from torch import Tensor

from qatsync.algorithms.tuning.runs import Onlooker, Runs
from qatsync.algorithms.tuning.sensitivity import probe_for, sample_count
from qatsync.formats import reference
from qatsync.formats.reference import Clamp
from qatsync.ops.sites import ActivationSite
from qatsync.runtime.quantizer import Context, Quantizer

_TAIL = 0.5  # of a tensor's extreme: where its tail begins
# A gradient of zero holds only nearby, as clipping deep enough would turn a ReLU on.
_LEAST_WEIGHT, _MOST_WEIGHT = 1 / 16, 1000.0
_ROUNDING, _LOW, _HIGH = range(3)


class _Probing(Onlooker):
    def __init__(self) -> None:
        super().__init__()
        self.places: list[tuple[int, int]] = []  # the site's row, and the kind of error
        self.powers: list[Tensor] = []
        self.probes: list[Tensor] = []

    def activation(
        self,
        context: Context,
        site: ActivationSite,
        x: Tensor,
        clamp: Clamp | None = None,
        in_place: bool = False,
    ) -> Tensor:
        y = reference.clamped(x.clone() if in_place else x, clamp)
        if not site.format.dynamic_dims and y.dim() and y.numel() and not y.is_nested:
            for kind, error in _errors(context, site, y.detach()).items():
                self.places.append((site.row, kind))
                self.powers.append(reference.widened(error).square().sum())
                self.probes.append(probe_for(y, 1 if y.dim() > 3 else -1))
                y = torch.addcmul(y, error, self.probes[-1])
        return x.copy_(y) if in_place else y


@torch.no_grad()
def _errors(context: Context, site: ActivationSite, x: Tensor) -> dict[int, Tensor]:
    x = x.nan_to_num(0, 0, 0).clamp(*site.limits)
    low, high = context.root.qatsync_ranges[site.row].to(x)
    inside = x.clamp(low, high)
    errors = {_ROUNDING: Quantizer().activation(context, site, inside) - inside}
    if low < 0:
        errors[_LOW] = (_TAIL * x.min().clamp(max=0) - x).clamp(min=0)
    if high > 0:
        errors[_HIGH] = (_TAIL * x.max().clamp(min=0) - x).clamp(max=0)
    return errors


def clipping_weights(runs: Runs) -> Tensor:
    """For each site, of its low and its high end. They are 1 where the gradients say nothing."""
    shape = len(runs.root.qatsync_ranges), 3
    effects, powers = torch.zeros(2, *shape, dtype=torch.float64, device="cpu")
    for number in runs.progress.track(range(sample_count(runs)), "weighing the ends of ranges"):
        probing = _Probing()
        gradients = runs.gradients(runs.sample(number), probing, probing.probes) or ()
        for place, power, gradient in zip(probing.places, probing.powers, gradients, strict=False):
            if gradient is not None:
                effects[place] += reference.widened(gradient).square().sum().item()
                powers[place] += power.item()
    harm = effects / powers
    weights = (harm[:, _LOW:] / harm[:, :_LOW]).nan_to_num(1.0, 1.0)
    return runs.gather(weights.clamp(_LEAST_WEIGHT, _MOST_WEIGHT))[0]
