"""Checking a file at other sizes than the example's: a trace takes one side of ``if n > 8``."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from qatsync.exporters import verify
from qatsync.exporters.call import Call
from qatsync.exporters.guards import Probe
from qatsync.exporters.variations import Axis, tiled, with_size

_LARGEST = 2049
_MOST_ELEMENTS = 2**23


class Trial(NamedTuple):
    """Some axes, set to one size."""

    axes: tuple[Axis, ...]
    size: int


def faults(
    file: verify.File, call: Call, dynamic: Mapping[Axis, str], beyond: Collection[Probe]
) -> Iterator[tuple[Trial, verify.Fault]]:
    """Trials that the model takes and the file fails. Axes with a silent fault count as fixed."""
    fixed: set[Axis] = set()
    refused: set[Axis] = set()
    for group, size in sorted(set(_trials(call.example, dynamic, beyond)), key=_order):
        trial = Trial(tuple(axis for axis in group if axis not in fixed), size)
        inputs = _inputs(trial, call.example, sorted(dynamic.keys() - fixed))
        if (fault := verify.compare_on_any(file, call, inputs)) is None:
            continue
        if fault.silent:
            fixed.update(trial.axes)
            yield trial, fault
        elif refused.isdisjoint(trial.axes) and _is_ordinary(trial, call.example, dynamic):
            refused.update(trial.axes)
            yield trial, fault


def _trials(
    example: Sequence[Tensor], dynamic: Mapping[Axis, str], beyond: Collection[Probe]
) -> Iterator[Trial]:
    def as_large(axis: Axis) -> tuple[Axis, ...]:
        return tuple(other for other in dynamic if other.size(example) == axis.size(example))

    def beside(axis: Axis) -> tuple[Axis, ...]:
        return tuple(other for other in dynamic if other.input == axis.input and other.dim)

    for axis in dynamic:
        yield Trial(as_large(axis), 1)
        yield Trial(as_large(axis), axis.size(example) + 1)
        if len(beside(axis)) > 1 and axis.dim:  # `if h != w` leaves no condition, but one name
            yield Trial((axis,), axis.size(example) + 1)
    for names, size in beyond:
        named = tuple(axis for axis in dynamic if dynamic[axis] in names)
        yield Trial(named, size)
        # The model may need other axes to match. And of `h > 64 and w > 64`, a trace sees half.
        for axis in named:
            yield Trial(as_large(axis), size)
            if axis.dim:
                yield Trial(beside(axis), size)


def _order(trial: Trial) -> tuple[int, int, tuple[Axis, ...]]:
    """Few axes first, so that a fault fixes no more than it has to."""
    return len(trial.axes), trial.size, trial.axes


def _inputs(
    trial: Trial, example: Sequence[Tensor], free: Collection[Axis]
) -> Iterable[list[Tensor]]:
    """None if they would be nothing new, or too large even with a batch of two."""
    own = {axis.size(example) for axis in trial.axes}
    if not 0 < trial.size <= _LARGEST or 0 in own or own <= {trial.size}:
        return []
    budget = max(_MOST_ELEMENTS, 2 * sum(x.numel() for x in example))
    if _elements(trial, example) > budget:
        batch = [a for a in free if a.dim == 0 and a not in trial.axes and a.size(example) > 2]
        example = tiled(example, dict.fromkeys(batch, 2))
    if _elements(trial, example) > budget:
        return []
    return with_size(example, trial.axes, trial.size, free)


def _elements(trial: Trial, inputs: Sequence[Tensor]) -> int:
    return sum(
        math.prod(trial.size if (place, dim) in trial.axes else n for dim, n in enumerate(x.shape))
        for place, x in enumerate(inputs)
    )


def _is_ordinary(trial: Trial, example: Sequence[Tensor], dynamic: Mapping[Axis, str]) -> bool:
    """Whether a refusal is worth a warning. That of a mask longer than its tokens is not."""
    return not any(
        dynamic[other] == dynamic[axis]
        or (other.input != axis.input and other.size(example) == axis.size(example))
        for axis in trial.axes
        for other in dynamic.keys() - trial.axes
    )
