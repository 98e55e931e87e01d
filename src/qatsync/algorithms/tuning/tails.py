"""How much more, or less, clipping hurts the outputs than a rounding error of the same size.

A site's largest values are often the features that decide the result, while its most negative ones
may be about to meet a ReLU. Squared error treats them all alike, and probes tell them apart.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from qatsync.algorithms.tuning.probes import Probing, samples
from qatsync.algorithms.tuning.runs import Runs
from qatsync.formats import reference
from qatsync.ops.sites import ActivationSite
from qatsync.runtime.quantizer import Context, Quantizer

_TAIL = 0.5  # of a tensor's extreme: where its tail begins
# A gradient of zero holds only nearby, as clipping deep enough would turn a ReLU on.
_LEAST_WEIGHT, _MOST_WEIGHT = 1 / 16, 1000.0
_ROUNDING, _LOW, _HIGH = range(3)


class _Error(NamedTuple):
    row: int
    kind: int
    power: float


class _Tails(Probing[_Error]):
    def errors(self, context: Context, site: ActivationSite, x: Tensor) -> dict[_Error, Tensor]:
        if site.format.dynamic_dims or not x.numel():
            return {}
        x = x.nan_to_num(0, 0, 0).clamp(*site.limits)
        low, high = context.root.qatsync_ranges[site.row].to(x)
        inside = x.clamp(low, high)
        errors = {_ROUNDING: Quantizer().activation(context, site, inside) - inside}
        if low < 0:
            errors[_LOW] = (_TAIL * x.min().clamp(max=0) - x).clamp(min=0)
        if high > 0:
            errors[_HIGH] = (_TAIL * x.max().clamp(min=0) - x).clamp(max=0)
        return {
            _Error(site.row, kind, reference.widened(error).square().sum().item()): error
            for kind, error in errors.items()
        }


def clipping_weights(runs: Runs) -> Tensor:
    """For each site, of its low and its high end. They are 1 where the gradients say nothing."""
    shape = len(runs.root.qatsync_ranges), 3
    effects, powers = torch.zeros(2, *shape, dtype=torch.float64, device="cpu")
    for sample in samples(runs, "weighing the ends of ranges"):
        for error, effect in _Tails().squared_effects(runs, sample) or ():
            effects[error.row, error.kind] += effect
            powers[error.row, error.kind] += error.power
    harm = effects / powers
    weights = (harm[:, _LOW:] / harm[:, :_LOW]).nan_to_num(1.0, 1.0)
    return runs.gather(weights.clamp(_LEAST_WEIGHT, _MOST_WEIGHT))[0]
