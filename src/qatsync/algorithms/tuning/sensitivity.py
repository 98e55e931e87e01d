"""How much of the outputs' error each site and each weight causes."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from qatsync.algorithms.output_error import errors_by_part, squared_total
from qatsync.algorithms.tuning.batches import Batch
from qatsync.algorithms.tuning.edits import Edits, Snapshot
from qatsync.algorithms.tuning.layers import Layer
from qatsync.algorithms.tuning.matrices import channel_axis, other_axes
from qatsync.algorithms.tuning.probes import Probing, samples
from qatsync.algorithms.tuning.runs import Onlooker, Runs
from qatsync.algorithms.tuning.views import View
from qatsync.formats.reference import Norm
from qatsync.ops.base import LayerCall
from qatsync.ops.layers import over_factors
from qatsync.ops.sites import ActivationSite
from qatsync.runtime.quantizer import Context, Quantizer, factors_in


class _Rounding(Probing[str]):
    """Probes each site's error. With ``only``, it adds that site's error itself."""

    def __init__(
        self, layers: Mapping[str, Layer], edits: Edits, unrounded: Snapshot, only: str | None
    ) -> None:
        super().__init__()
        self._layers, self._edits, self._unrounded, self._only = layers, edits, unrounded, only

    def errors(self, context: Context, site: ActivationSite, x: Tensor) -> dict[str, Tensor]:
        if self._only not in (None, site.name):
            return {}
        return {site.name: Quantizer().activation(context, site, x) - x}

    def layer(self, context: Context, call: LayerCall, norm: Norm | None) -> Tensor:
        y = super().layer(context, call, norm)
        layer = call.plan.weight and self._layers.get(call.plan.weight.name)
        if not layer or self._only not in (None, layer.name) or y.is_nested:
            return y
        with torch.no_grad():
            change, axis = self._change(context, call, layer), channel_axis(call)
            error = _without_bias(call).compute(change, None)
            if layer.bias is not None and error.numel() > error.shape[axis]:
                error = error - error.mean(other_axes(error, axis), keepdim=True)
        return self.with_error(layer.name, y, error, axis)

    def with_error(self, label: str, x: Tensor, error: Tensor, axis: int) -> Tensor:
        error = error.nan_to_num(0, 0, 0)
        return super().with_error(label, x, error, axis) if self._only is None else x + error

    def _change(self, context: Context, call: LayerCall, layer: Layer) -> Tensor:
        """From the float model's weight to the rounded one."""
        site = call.plan.weight  # the layer's own is from before its scales were pinned
        assert site is not None
        change = Quantizer().weight(context, site, call.weight, None, None)[0] - call.weight
        if (slot := layer.slot) is None:
            return change
        moved = slot.within(self._edits.read(slot.key) - self._unrounded.read(slot.key))
        if (factors := factors_in(context.root, site)) is not None:
            moved = over_factors(moved, factors, site.axis)
        return change + moved.to(change)


def _without_bias(call: LayerCall) -> LayerCall:
    """``addmm`` takes its bias first."""
    if call.op.data[0] == 0:
        return call
    args = [torch.zeros_like(call.args[0]), *call.args[1:]]
    return LayerCall(call.op, call.plan, call.func, args, call.rest)


def squared_effects(
    runs: Runs, layers: Mapping[str, Layer], edits: Edits, unrounded: Snapshot
) -> dict[str, float]:
    """By name. ``unrounded`` has the weights from before reconstruction."""
    rounding, count = partial(_Rounding, layers, edits, unrounded), 0
    sums: dict[str, float] = defaultdict(float)
    for sample in samples(runs, "finding the sites that hurt"):
        if (effects := rounding(None).squared_effects(runs, sample)) is None:
            names = [*(site.name for site in runs.plan.sites), *layers]
            return runs.gather(_by_trials(runs, sample, names, rounding))[0]
        count += 1
        for name, effect in effects:
            sums[name] += effect
    return runs.gather({name: total / count for name, total in sums.items()})[0]


def _by_trials(
    runs: Runs, sample: Batch, names: list[str], alone: Callable[[str], Quantizer]
) -> dict[str, float]:
    """For a model that gives no gradients in eval mode: one run for each site."""
    outputs = runs.one(sample, Onlooker())
    view = View(outputs, runs.vocabularies)
    exact, effects = {name: x.clone() for name, x in view(outputs).items()}, {}
    for name in runs.progress.track(names, "trying each site"):
        parts = errors_by_part([view(runs.one(sample, alone(name)))], [exact])
        effects[name] = squared_total(parts)
    runs.reshard()
    return effects
