"""The size of each input channel of each layer, over all workers."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from qatsync.algorithms.calibration import Calibration
from qatsync.algorithms.tuning import matrices
from qatsync.algorithms.tuning.layers import Layer
from qatsync.algorithms.tuning.runs import Runs, doubled
from qatsync.distributed import shards
from qatsync.formats.reference import Norm, widened
from qatsync.ops.base import LayerCall
from qatsync.ops.layers import ADDMM
from qatsync.ops.weight_sources import attribute
from qatsync.runtime.quantizer import Context


class Channels(NamedTuple):
    """Of one layer's input."""

    groups: int
    ends: Tensor  # each channel's (-min, max), from 0 on
    ends_of_half: Tensor  # the same on half of the batches, so that the others can test a choice
    sums: Tensor  # each channel's count, sum, and sum of squares

    def merged(self, other: "Channels | None") -> "Channels":
        if other is None:
            return self
        ends, half = self.ends.maximum(other.ends), self.ends_of_half.maximum(other.ends_of_half)
        return Channels(self.groups, ends, half, self.sums + other.sums)

    def cpu(self) -> "Channels":
        return Channels(self.groups, self.ends.cpu(), self.ends_of_half.cpu(), self.sums.cpu())

    @property
    def mean(self) -> Tensor:
        return self.sums[1] / self.sums[0]

    @property
    def variance(self) -> Tensor:
        return (self.sums[2] / self.sums[0] - self.mean.square()).clamp(min=0)


class Survey(Calibration):
    """Calibrates, and on the way looks at each layer's channels and at its bias."""

    def __init__(self, runs: Runs, layers: Mapping[str, Layer]) -> None:
        self._runs, self._layers, self._half = runs, layers, set(runs.tuning.seeds[::2])
        self._channels: dict[str, Channels] = {}
        self._wrong_biases: set[str] = set()

    def layer(self, context: Context, call: LayerCall, norm: Norm | None) -> Tensor:
        layer = call.plan.weight and self._layers.get(call.plan.weight.name)
        if layer and call.input.numel() and not call.input.is_nested:
            if layer.name not in self._channels and not _adds_its_bias(context, call, layer):
                self._wrong_biases.add(layer.name)
            if groups := matrices.groups_of(call):
                in_half = self._runs.seed in self._half
                seen = _measured(call.input, matrices.channel_axis(call), groups, in_half)
                self._channels[layer.name] = seen.merged(self._channels.get(layer.name))
        return super().layer(context, call, norm)

    def results(self) -> tuple[dict[str, Channels], set[str]]:
        """The channels of the layers that ran, and the layers whose bias was guessed wrongly."""
        own = {name: each.cpu() for name, each in self._channels.items()}
        channels: dict[str, Channels] = {}
        wrong: set[str] = set()
        for theirs, biases in self._runs.gather((own, self._wrong_biases)):
            channels |= {name: each.merged(channels.get(name)) for name, each in theirs.items()}
            wrong |= biases
        return channels, wrong


def _measured(x: Tensor, axis: int, groups: int, in_half: bool) -> Channels:
    x = widened(x)[None].nan_to_num(0, 0, 0)
    others = matrices.other_axes(x, axis)
    ends = doubled(torch.stack([-x.amin(others), x.amax(others)])).clamp(min=0)
    total = x.sum(others)
    count = torch.full_like(total, x.numel() // len(total))
    sums = doubled(torch.stack([count, total, x.square_().sum(others)]))
    return Channels(groups, ends, ends * in_half, sums)


def _adds_its_bias(context: Context, call: LayerCall, layer: Layer) -> bool:
    if layer.bias is None or layer.bias.is_mean:
        return True
    given = call.args[0] if call.op.kind == ADDMM.kind else call.bias
    own = shards.Reader(None)(attribute(context.root, layer.bias.key))
    return given is not None and given.dim() == 1 and torch.equal(given, own.to(given))
