"""Moving outliers and unlike channel sizes into the weights, without changing the function.

Where a module's parameters can take a layer's factors, they cost nothing at run time. Elsewhere, as
after a norm that also feeds a residual, a matrix product can keep them as input factors.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qatsync.algorithms.tuning import links
from qatsync.algorithms.tuning.channels import Channels
from qatsync.algorithms.tuning.edits import Edits
from qatsync.algorithms.tuning.factors import Choice, Maker, Reader, choose
from qatsync.algorithms.tuning.layers import Layer
from qatsync.algorithms.tuning.links import Producer
from qatsync.algorithms.tuning.matrices import Layout, is_convolution
from qatsync.algorithms.tuning.runs import Runs
from qatsync.algorithms.tuning.views import last_layers
from qatsync.capture.graph import module_of
from qatsync.formats.integer import Integer
from qatsync.formats.scaled import ActivationFormat
from qatsync.runtime.quantizer import factors_in
from qatsync.runtime.replanning import set_factors
from qatsync.runtime.weights import read_weight

# The least gains that are worth a change of the parameters, and a multiplication at run time.
_WORTH_FOLDING, _WORTH_MULTIPLYING = 1.25, 2.0


class Equalized(NamedTuple):
    rescaled: list[str]  # the modules whose parameters took factors
    multiplied: int  # how many inputs get theirs at run time


def equalize(
    runs: Runs, edits: Edits, layers: Mapping[str, Layer], channels: Mapping[str, Channels]
) -> Equalized:
    groups = _sharing_an_input(runs, layers, channels)
    widths = [len(channels[group[0].name].mean) for group in groups]
    likely = links.likely_links(runs, groups, widths, links.producers(runs, layers))
    last = set(last_layers(runs.plan))
    likely = {
        index: each
        for index, each in likely.items()
        if _can_fold(groups[index]) and not _reads_features(runs, groups[index], each, last)
    }
    makers = {index: _maker(runs, each, layers, channels) for index, each in likely.items()}
    choices = [
        _choice(runs, groups[index], channels, makers.get(index))
        for index in runs.progress.track(range(len(groups)), "evening out channels")
    ]
    choices = runs.gather(choices)[0]
    wanted = {i: each for i, each in likely.items() if choices[i].gain >= _WORTH_FOLDING}
    folded = links.true_links(runs, edits, groups, wanted)
    for index, producer in folded.items():
        _fold(edits, producer, groups[index], choices[index].factors, channels)
    kept = {
        index: choice.factors
        for index, choice in enumerate(choices)
        if index not in folded and choice.gain >= _WORTH_MULTIPLYING
        if _can_multiply(runs, groups[index]) and makers.get(index) is None
    }
    _multiply(runs, {layer.name: kept[index] for index in kept for layer in groups[index]})
    return Equalized([each.module for each in folded.values()], len(kept))


def _sharing_an_input(
    runs: Runs, layers: Mapping[str, Layer], channels: Mapping[str, Channels]
) -> list[list[Layer]]:
    nodes, groups = runs.plan.graph.nodes, defaultdict(list)
    for name, layer in layers.items():
        if name in channels:
            sources = (source for key in layer.keys for source in nodes[key].inputs[0])
            groups[frozenset(each.first_use for each in sources)].append(layer)
    return [
        group
        for group in groups.values()
        if len({len(channels[layer.name].mean) for layer in group}) == 1
        if all(_has_even_steps(layer) for layer in group)
    ]


def _has_even_steps(layer: Layer) -> bool:
    """A format with an exponent has the same relative error at any size, and gains nothing."""
    number = layer.site.format.number
    return isinstance(number, Integer) or number.bits < 8


def _can_fold(group: Sequence[Layer]) -> bool:
    slots = (layer.slot for layer in group)
    return all(slot is not None and slot.is_whole and not slot.is_tied for slot in slots)


def _reads_features(runs: Runs, group: Sequence[Layer], producer: Producer, last: set[str]) -> bool:
    """Whether it is a head after a norm, and can do without a fold. People read that tensor too."""
    is_norm = all(runs.root.get_parameter(key).dim() == 1 for key in producer.axes)
    is_head = all(module_of(key.path) in last for layer in group for key in layer.keys)
    return is_norm and is_head and _can_multiply(runs, group)


def _can_multiply(runs: Runs, group: Sequence[Layer]) -> bool:
    """Not where the input comes as integers, since the product would take it off its grid."""
    plan = runs.plan
    return plan.target.scales_inputs and not any(
        is_convolution(layer.op) or plan.ops[key].rounded_before
        for layer in group
        for key in layer.keys
    )


def _weight(runs: Runs, layer: Layer) -> Tensor:
    return read_weight(runs.root, layer.site, layer.site.sources[0])


def _choice(
    runs: Runs, group: Sequence[Layer], channels: Mapping[str, Channels], maker: Maker | None
) -> Choice:
    readers = []
    for layer in group:
        weight, site = _weight(runs, layer), layer.site
        readers.append(Reader.of(weight, site.format, site.axis, channels[layer.name].groups))
    fmt = next(filter(None, (_input_format(runs, layer) for layer in group)), None)
    return choose(channels[group[0].name], readers, fmt, maker, weight.dtype)


def _input_format(runs: Runs, layer: Layer) -> ActivationFormat | None:
    plan = runs.plan
    recipe = plan.recipes[module_of(layer.keys[0].path)]
    if recipe is None or recipe.activations is None or not plan.target.quantizes_input(layer.op):
        return None
    return plan.target.activation_format(recipe.activations, 1)


def _maker(
    runs: Runs, producer: Producer, layers: Mapping[str, Layer], channels: Mapping[str, Channels]
) -> Maker | None:
    """With a scale for each channel, scaling a layer's rows changes none of its codes."""
    for layer in layers.values():
        is_it = layer.slot is not None and layer.slot.key in producer.axes
        if is_it and layer.site.format.axis is None and layer.name in channels:
            seen = channels[layer.name]
            layout = Layout(layer.site.shape, layer.site.axis, seen.groups)
            largest = layout.matrices(_weight(runs, layer)).abs().amax(2).flatten().cpu().double()
            power = layout.columns(seen.variance).sum().item() / seen.groups
            return Maker(largest, power / layer.site.format.number.qmax**2)
    return None


def _fold(
    edits: Edits,
    producer: Producer,
    group: Sequence[Layer],
    factors: Tensor,
    channels: Mapping[str, Channels],
) -> None:
    producer.scale(edits, factors)
    for layer in group:
        assert layer.slot is not None
        weight = layer.slot.within(edits.read(layer.slot.key))
        layout = Layout(weight.shape, layer.site.axis, channels[layer.name].groups)
        layer.slot.write(edits, weight / layout.weight(layout.columns(factors.to(weight))))


@torch.no_grad()
def _multiply(runs: Runs, new: Mapping[str, Tensor]) -> None:
    """The model may have factors from an earlier ``tune``, which the new ones come on top of."""
    if new:
        sites = [site for site in runs.plan.weights if site.factors]
        old = {
            s.name: f.cpu().clone() for s in sites if (f := factors_in(runs.root, s)) is not None
        }
        set_factors(runs.root, old | {k: (v * old.get(k, 1)).float() for k, v in new.items()})
