"""How much of the outputs' error each site and each weight causes, for all in one backward pass.

The outputs get a random direction. Along it, a site's error changes them by that error times the
site's gradient, and the square of this is on average the squared error of the outputs.
"""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from qatsync.algorithms.output_error import errors_by_part, squared_total
from qatsync.algorithms.tuning.batches import Batch
from qatsync.algorithms.tuning.edits import Edits, Snapshot
from qatsync.algorithms.tuning.layers import Layer
from qatsync.algorithms.tuning.matrices import channel_axis, other_axes
from qatsync.algorithms.tuning.runs import Onlooker, Runs
from qatsync.algorithms.tuning.views import View
from qatsync.formats import reference
from qatsync.formats.reference import Clamp, Norm
from qatsync.ops.base import LayerCall
from qatsync.ops.layers import over_factors
from qatsync.ops.sites import ActivationSite
from qatsync.runtime.quantizer import Context, Quantizer, factors_in

_MOST_SAMPLES = 4


class _Probing(Onlooker):
    """Adds each error times a probe of zeros, whose gradient then says what the error would do.

    With ``only``, it adds that site's error itself.
    """

    def __init__(
        self, layers: Mapping[str, Layer], edits: Edits, unrounded: Snapshot, only: str | None
    ) -> None:
        super().__init__()
        self._layers, self._edits, self._unrounded, self._only = layers, edits, unrounded, only
        self.sites: list[str] = []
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
        if self._only in (None, site.name) and y.dim() and not y.is_nested:
            with torch.no_grad():
                error = Quantizer().activation(context, site, y) - y
            y = self._with_error(site.name, y, error, 1 if y.dim() > 3 else -1)
        return x.copy_(y) if in_place else y

    def layer(self, context: Context, call: LayerCall, norm: Norm | None) -> Tensor:
        y = super().layer(context, call, norm)
        layer = call.plan.weight and self._layers.get(call.plan.weight.name)
        if not layer or self._only not in (None, layer.name) or y.is_nested:
            return y
        with torch.no_grad():
            bare = self._without_bias(call)
            error, axis = bare.compute(self._change(context, call, layer), None), channel_axis(call)
            if layer.bias is not None and error.numel() > error.shape[axis]:
                error = error - error.mean(other_axes(error, axis), keepdim=True)
        return self._with_error(layer.name, y, error, axis)

    @staticmethod
    def _without_bias(call: LayerCall) -> LayerCall:
        """``addmm`` takes its bias first."""
        if call.op.data[0] == 0:
            return call
        args = [torch.zeros_like(call.args[0]), *call.args[1:]]
        return LayerCall(call.op, call.plan, call.func, args, call.rest)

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

    def _with_error(self, name: str, x: Tensor, error: Tensor, axis: int) -> Tensor:
        error = error.nan_to_num(0, 0, 0)
        if self._only is not None:
            return x + error
        self.sites.append(name)
        self.probes.append(probe_for(x, axis))
        return torch.addcmul(x, error.to(x.dtype), self.probes[-1])


def probe_for(x: Tensor, axis: int) -> Tensor:
    """Errors in other channels are all but independent, so each gives an estimate of its own."""
    shape = [size if each in (0, axis % x.dim()) else 1 for each, size in enumerate(x.shape)]
    return x.new_zeros(shape, requires_grad=True)


def sample_count(runs: Runs) -> int:
    """How many samples get a backward pass."""
    return min(_MOST_SAMPLES, len(runs.tuning.seeds) // 3 + 1)


def squared_effects(
    runs: Runs, layers: Mapping[str, Layer], edits: Edits, unrounded: Snapshot
) -> dict[str, float]:
    """By name. ``unrounded`` has the weights from before reconstruction."""
    count = sample_count(runs)
    effects: dict[str, float] = defaultdict(float)
    for number in runs.progress.track(range(count), "finding the sites that hurt"):
        sample, probing = runs.sample(number), _Probing(layers, edits, unrounded, None)
        if (gradients := runs.gradients(sample, probing, probing.probes)) is None:
            return runs.gather(_by_trials(runs, sample, probing))[0]
        # A checkpoint's second forward has added probes that lead nowhere.
        for name, gradient in zip(probing.sites, gradients, strict=False):
            if gradient is not None:
                effects[name] += gradient.float().square().sum().nan_to_num(0).item() / count
    return runs.gather(dict(effects))[0]


def _by_trials(runs: Runs, sample: Batch, failed: _Probing) -> dict[str, float]:
    """For a model that gives no gradients in eval mode: one run for each site."""
    outputs = runs.one(sample, Onlooker())
    view = View(outputs, runs.vocabularies)
    exact, effects = {name: x.clone() for name, x in view(outputs).items()}, {}
    names = [*(site.name for site in runs.plan.sites), *failed._layers]
    for name in runs.progress.track(names, "trying each site"):
        alone = _Probing(failed._layers, failed._edits, failed._unrounded, name)
        parts = errors_by_part([view(runs.one(sample, alone))], [exact])
        effects[name] = squared_total(parts)
    runs.reshard()
    return effects
