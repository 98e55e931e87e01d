"""Finding convolutions and products that only do arithmetic, such as a detector's box decoder.

Their error is small beside the output's norm, yet it is a bias of pixels in every box. No measure
of the output shows that, so they are told by what they are.
"""

import torch
from torch import Tensor

from qatsync.capture.graph import Graph, Key
from qatsync.formats import reference
from qatsync.ops.sites import WeightSite
from qatsync.ops.weight_sources import attribute
from qatsync.runtime.state import Root

_LARGEST = 2**14  # weights; larger layers are learned, also where they are frozen now


def fixed_layers(root: Root) -> list[str]:
    """The names of the quantized weights that are fixed, and that training cannot mend."""
    plan = root._qatsync.plan
    calls: dict[WeightSite, list[Key]] = {}
    for key, op in plan.ops.items():
        if op.weight is not None and plan.graph.nodes[key].macs:  # else no example reached it
            calls.setdefault(op.weight, []).append(key)
    return [
        site.name
        for site, keys in calls.items()
        if _is_fixed(root, site, all(_training_skips(plan.graph, key) for key in keys))
    ]


def _training_skips(graph: Graph, key: Key) -> bool:
    if not graph.train_calls:  # the example did not run in training mode, so nothing is known
        return False
    calls = graph.train_calls.get(key.path)
    numbering = calls and calls.numberings.get(key.kind)
    return not numbering or key.number not in numbering.numbers


def _is_fixed(root: Root, site: WeightSite, skipped: bool) -> bool:
    """It takes two of three signs: frozen, skipped in training, and evenly spaced values.

    One alone also fits a learned layer, in a frozen backbone or under layer drop.
    """
    if len(site.sources) != 1 or torch.Size(site.shape).numel() > _LARGEST:
        return False
    (source,) = site.sources
    try:
        frozen = not any(attribute(root, name).requires_grad for name in source.parameters)
        if frozen == skipped:
            return frozen
        weight = source.read(root).cpu().float()
    except ValueError:  # the layer has changed since prepare, or its weight exists only in forward
        return False
    # If training runs it and its weights are exact, it is only one more layer with rounded inputs.
    exact = torch.allclose(reference.fake_quantize_weight(weight, site.format), weight)
    return _is_evenly_spaced(weight) and (skipped or not exact)


def _is_evenly_spaced(weight: Tensor) -> bool:
    """Whether all values are a few whole steps apart, as in 0, 1, ..., 15 or a binomial filter."""
    values = weight.unique().double()
    if weight.numel() < 4 or len(values) < 2:
        return weight.numel() >= 4 and bool(values.any())
    steps = (values - values[0]) / values.diff().min()
    return bool(steps[-1] <= 64 and (steps - steps.round()).abs().max() < 1e-3)
