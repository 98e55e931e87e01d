"""Which axes of the inputs may vary, and what they are called."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import onnx_ir as ir
from torch import Tensor

from qatsync.exporters import caches
from qatsync.exporters.call import Call
from qatsync.exporters.onnx import detectors, editing
from qatsync.exporters.variations import Axis, with_size

_MOST_TRIES = 64


def by_default(call: Call) -> dict[Axis, str | None]:
    """All but those of an image. Tracing finds out which of them hold features."""
    if detectors.resizes_in_python(call.model):
        return {}
    axes: dict[Axis, str | None] = {
        Axis(position, dim): None
        for position, x in enumerate(call.example)
        for dim in range(1 if x.dim() > 3 and x.is_floating_point() else x.dim())
    }
    return axes | {Axis(place, 4 + caches.LENGTH_AXIS): "cached" for place in call.cache_inputs}


def grown(call: Call, axes: Collection[Axis]) -> list[Tensor]:
    """The example with as few axes of size 1 as the model takes, since tracing fixes those."""
    single = [axis for axis in axes if axis.size(call.example) == 1]
    # A size of its own, or an axis that is only broadcast might fit by chance.
    taken = {size for x in call.example for size in x.shape}
    size = next(size for size in itertools.count(2) if size not in taken)
    subsets = (s for n in range(len(single), 0, -1) for s in itertools.combinations(single, n))
    leading = [tuple(axis for axis in single if axis.dim == 0)] if single else []
    for subset in [*itertools.islice(subsets, _MOST_TRIES), *leading]:
        inputs = next(with_size(call.example, subset, size, axes), None)
        if inputs is not None and call.attempt(inputs) is not None:
            return inputs
    return call.example


def dynamic(model: ir.Model) -> dict[Axis, str]:
    return {
        Axis(position, dim): str(size)
        for position, value in enumerate(model.graph.inputs)
        for dim, size in enumerate(value.shape or ())
        if not isinstance(size, int)
    }


def fix(model: ir.Model, axes: Iterable[Axis], example: Sequence[Tensor]) -> None:
    """Make a runtime refuse any other size than the example's."""
    for position, dim in axes:
        value = model.graph.inputs[position]
        sizes = list(value.shape or ())
        sizes[dim] = example[position].shape[dim]
        value.shape = ir.Shape(sizes)


def rename(model: ir.Model, labels: Mapping[Axis, str | None]) -> None:
    """Replace the tracer's names, such as ``s21``, wherever they occur."""
    found = dynamic(model)
    only_batch = all(axis.dim == 0 for axis in found)
    names = {symbol: label for axis, symbol in found.items() if (label := labels.get(axis))}
    for (position, dim), symbol in found.items():
        plain = (
            "batch" if only_batch and not names else f"{model.graph.inputs[position].name}_{dim}"
        )
        names.setdefault(symbol, plain)
    editing.map_sizes(model, lambda size: re.sub(r"\w+", lambda s: names.get(s[0], s[0]), size))
