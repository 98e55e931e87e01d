"""Measuring the mean and the covariance of each layer's inputs, over all workers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qatsync.algorithms.tuning import matrices
from qatsync.algorithms.tuning.curvature import Curvature, OutputHessian, Uses
from qatsync.algorithms.tuning.layers import Layer
from qatsync.algorithms.tuning.runs import Onlooker, Runs, doubled, exact_sum_device
from qatsync.formats.reference import Norm, widened
from qatsync.ops.base import LayerCall
from qatsync.runtime.quantizer import Context

# A layer with so many inputs gets at most max(_FEWEST_ROWS, _ROWS_PER_INPUT * inputs) samples.
# Tokens with weights are all taken, since a few of them count for most.
_ROWS_PER_INPUT, _FEWEST_ROWS = 8, 8192
_BYTES_ON_A_CPU = 2**31
_STRIP = 768


class Inputs(NamedTuple):
    """Of one layer, for each of its groups."""

    samples: float
    mean: Tensor  # (groups, 1, inputs)
    covariance: Tensor  # (groups, inputs, inputs), or only its diagonal, in the shape of the mean
    outputs: OutputHessian | None


def in_stages(runs: Runs, layers: list[Layer]) -> Iterator[list[Layer]]:
    """As many layers at a time as there is memory for.

    The last come first, so that each sees the float model's inputs however they are split.
    """
    free = torch.cuda.mem_get_info(runs.device)[0] if runs.device.type == "cuda" else None
    room = min(runs.gather(_BYTES_ON_A_CPU if free is None else free // 3))
    stage: list[Layer] = []
    used = 0
    for layer in reversed(layers):
        size = torch.Size(layer.site.shape).numel()
        inputs = size // layer.site.shape[layer.site.axis]
        needed = 8 * inputs**2 + 4 * size  # its covariance, and its result
        if stage and used + needed > room:
            yield stage
            stage, used = [], 0
        stage, used = [layer, *stage], used + needed
    if stage:
        yield stage


class Hessians(Onlooker):
    def __init__(self, runs: Runs, layers: Iterable[Layer], curvature: Curvature) -> None:
        super().__init__()
        self._curvature = curvature
        self._uses = Uses(runs)
        self._runs, self._layers = runs, {layer.name: layer for layer in layers}
        self._products: dict[str, Tensor] = {}  # about each call's own mean
        self._means: dict[str, list[tuple[int, Tensor]]] = defaultdict(list)

    def layer(self, context: Context, call: LayerCall, norm: Norm | None) -> Tensor:
        layer = call.plan.weight and self._layers.get(call.plan.weight.name)
        if layer and call.input.numel() and not call.input.is_nested and matrices.groups_of(call):
            with torch.autocast(call.input.device.type, enabled=False):
                self._add(layer, call)
        return super().layer(context, call, norm)

    def _add(self, layer: Layer, call: LayerCall) -> None:
        inputs = call.weight.numel() // call.weight.shape[call.op.axis]
        rows, mean = self._centred_rows(layer, call, inputs)
        self._means[layer.name].append((rows.shape[1], doubled(mean)))
        if layer.name not in self._products:
            self._products[layer.name] = self._zeros(layer, len(rows), inputs)
        total = self._products[layer.name]
        if layer.slot is None:
            total += doubled(rows.square().sum(1, keepdim=True))
            return
        for start in range(0, inputs, _STRIP):  # it is symmetric, so the upper half will do
            strip = slice(start, start + _STRIP)
            total[:, strip, start:] += (rows[..., strip].mT @ rows[..., start:]).to(total.device)

    def _centred_rows(self, layer: Layer, call: LayerCall, inputs: int) -> tuple[Tensor, Tensor]:
        """And their mean. Left in, a large one would drown a small variance in float32."""
        weights = self._curvature.tokens.get(self._uses.next(layer.name))
        # An expert may get other tokens than it did, if its router had a near tie.
        if weights is not None and len(weights) * inputs == call.input.numel():
            rows = widened(call.input).reshape(1, -1, inputs).nan_to_num(0, 0, 0)
            mean = (rows * weights).mean(1, keepdim=True)
            return rows.sub_(mean).mul_(weights.sqrt()), mean
        limit = max(_FEWEST_ROWS, _ROWS_PER_INPUT * inputs) // len(self._curvature.part.seeds) + 1
        rows = widened(matrices.input_rows(call, limit, self._runs.seed)).nan_to_num(0, 0, 0)
        mean = rows.mean(1, keepdim=True)
        return rows.sub_(mean), mean

    def _zeros(self, layer: Layer, groups: int, inputs: int) -> Tensor:
        """A weight that cannot be rewritten gets only scales, and those need only the diagonal."""
        shape = groups, inputs if layer.slot else 1, inputs
        return torch.zeros(shape, dtype=torch.float64, device=exact_sum_device(self._runs.device))

    def results(self) -> Iterator[tuple[Layer, Inputs]]:
        """For each layer that any worker has run."""
        own = {name: (len(each), each.shape[2]) for name, each in self._products.items()}
        sizes = {name: size for each in self._runs.gather(own) for name, size in each.items()}
        for name, layer in self._layers.items():
            if name in sizes:
                yield layer, self._summed(layer, *sizes[name])

    def _summed(self, layer: Layer, groups: int, inputs: int) -> Inputs:
        workers = self._runs.workers
        total = self._products.pop(layer.name, None)
        total = self._zeros(layer, groups, inputs) if total is None else total
        seen = self._means.pop(layer.name, None) or [(0, total.new_zeros(groups, 1, inputs))]
        counts = total.new_tensor([count for count, _ in seen])[:, None]
        means = torch.cat([mean for _, mean in seen], 1)
        count = workers.sum_(counts.sum()).item()
        mean = workers.sum_((means * counts).sum(1, keepdim=True)) / count
        apart = (means - mean) * counts.sqrt()
        if layer.slot is None:
            total += apart.square().sum(1, keepdim=True)
        else:
            total = total.baddbmm_(apart.mT, apart).triu_()
            total += total.triu(1).mT
        part, _, outputs = self._curvature
        total = workers.sum_(total).div_(count)
        return Inputs(count / part.copies, mean, total, outputs.get(layer.name))
