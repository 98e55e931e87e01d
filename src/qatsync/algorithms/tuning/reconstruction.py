"""Rounding each layer's weights for the inputs that it really gets, and pinning their scales.

A weight is moved onto its codes. So training starts from those, and as far as can be from the
points where they would flip. Its bias takes the mean of the error. Errors that come from earlier
layers are left: matching those means too is unstable, and doubles the error of a ResNet.
"""

from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor

from qatsync.algorithms.tuning import curvature, rounding
from qatsync.algorithms.tuning.edits import Edits
from qatsync.algorithms.tuning.hessians import Hessians, Inputs, in_stages
from qatsync.algorithms.tuning.layers import Layer
from qatsync.algorithms.tuning.matrices import Layout
from qatsync.algorithms.tuning.runs import Runs
from qatsync.formats import reference
from qatsync.formats.scaled import StoredScales
from qatsync.ops.layers import over_factors
from qatsync.ops.weight_sources import attribute
from qatsync.runtime.quantizer import factors_in
from qatsync.runtime.replanning import pin_scales
from qatsync.runtime.weights import read_weight

# A learned ratio cannot pass 1. From here, training can widen a scale as well as narrow it.
_FIRST_RATIO = 0.5


@torch.no_grad()
def reconstruct(runs: Runs, edits: Edits, layers: Collection[Layer]) -> int:
    """Returns how many the batches have reached."""
    pins: dict[str, Tensor] = {}
    tied: list[Callable[[], None]] = []  # written last, since all stages read the embedding
    curved = curvature.measured(runs, layers)
    for stage in in_stages(runs, list(layers)):
        hessians = Hessians(runs, stage, curved)
        runs.over(curved.part, hessians, "measuring the layers' inputs")
        with torch.autocast(runs.device.type, enabled=False):
            pins |= _round(runs, edits, list(hessians.results()), tied)
    for store in tied:
        store()
    learned = {layer.name for layer in layers if layer.site.clips} & pins.keys()
    pin_scales(runs.root, pins | {name: pins[name] / _FIRST_RATIO for name in learned})
    for site in runs.plan.weights:
        if site.clips and site.name in learned:
            runs.root.qatsync_clips[site.clips.start : site.clips.stop] = _FIRST_RATIO
    return len(pins)


def _round(
    runs: Runs, edits: Edits, measured: list[tuple[Layer, Inputs]], tied: list[Callable[[], None]]
) -> dict[str, Tensor]:
    """The workers take a layer each, and then all get the results, bit for bit."""
    workers, scales = runs.workers, {}
    own = workers.index if workers.together else 0
    for start in runs.progress.track(range(0, len(measured), workers.size), "rounding weights"):
        turn = measured[start : start + workers.size]
        weights = [_weight(runs, layer) for layer, _ in turn]
        with runs.failing_together():
            results = [
                _solved(layer, weight, inputs) if index == own else _blank(layer, weight)
                for index, ((layer, inputs), weight) in enumerate(zip(turn, weights, strict=True))
            ]
        for (layer, inputs), weight, result in zip(turn, weights, results, strict=True):
            rounded, scales[layer.name] = (workers.sum_(each.contiguous()) for each in result)
            _correct_bias(edits, layer, weight - rounded, inputs.mean)
            store = partial(_store, runs, edits, layer, weight, rounded, scales[layer.name])
            if layer.slot and layer.slot.is_tied:
                tied.append(store)
            elif layer.slot:
                store()
    return scales


def _weight(runs: Runs, layer: Layer) -> Tensor:
    return reference.widened(read_weight(runs.root, layer.site, layer.site.sources[0]))


def _blank(layer: Layer, weight: Tensor) -> tuple[Tensor, Tensor]:
    return torch.zeros_like(weight), weight.new_zeros(layer.site.format.scales_shape(weight.shape))


def _solved(layer: Layer, weight: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
    fmt, hessian, mean = layer.site.format, inputs.covariance, inputs.mean
    layout = Layout(weight.shape, layer.site.axis, len(mean))
    if layer.bias is None:  # or else the bias takes care of the mean
        hessian = hessian + (mean.mT @ mean if layer.slot else mean.square())
    hessian = hessian.to(weight.dtype).to(weight.device)
    if layer.slot is None:
        scales = rounding.best_scales(weight, fmt, layout.weight(rounding.floored(hessian)))
        codes, _ = reference.quantize_weight(weight, fmt, StoredScales(pinned=scales.flatten()))
        rounded = (codes * scales).reshape(weight.shape)
    else:
        hessian = rounding.damped(hessian, inputs.samples)
        importance = layout.weight(hessian.diagonal(dim1=1, dim2=2)[:, None])
        scales = rounding.best_scales(weight, fmt, importance)
        rounded, scales = rounding.reconstructed(
            weight, fmt, layout, hessian, scales, inputs.outputs
        )
    return rounded, scales.reshape(fmt.scales_shape(weight.shape))


def _correct_bias(edits: Edits, layer: Layer, error: Tensor, mean: Tensor) -> None:
    if layer.bias is not None:
        error = Layout(error.shape, layer.site.axis, len(mean)).matrices(error)
        layer.bias.shift(edits, (error * mean.to(error.dtype).to(error.device)).sum(2).flatten())


def _store(
    runs: Runs, edits: Edits, layer: Layer, weight: Tensor, rounded: Tensor, scales: Tensor
) -> None:
    assert layer.slot is not None
    if layer.slot.is_tied:
        dtype = attribute(runs.root, layer.slot.key).dtype
        rounded = rounding.least_moved(weight, rounded, layer.site.format, scales, dtype)
    values = rounded if layer.slot.is_whole else rounded - weight
    if (factors := factors_in(runs.root, layer.site)) is not None:
        values = over_factors(values, 1 / factors, layer.site.axis)
    if not layer.slot.is_whole:
        values = values + edits.read(layer.slot.key)
    layer.slot.write(edits, values)
