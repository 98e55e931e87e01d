"""Checking a file at other sizes than the example's: a trace takes one side of ``if n > 8``."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from qatsync.export import axes, verify
from qatsync.export.axes import Axis
from qatsync.export.call import Call
from qatsync.export.guards import Probe
from qatsync.export.runtime import Exported

_LARGEST = 2049


class Trial(NamedTuple):
    """Some axes, set to one size."""

    axes: tuple[Axis, ...]
    size: int


def faults(
    file: Exported, call: Call, dynamic: Mapping[Axis, str], beyond: Collection[Probe]
) -> Iterator[tuple[Trial, verify.Fault]]:
    """Trials that the model takes and the file fails. Axes with a silent fault count as fixed."""
    fixed: set[Axis] = set()
    refused: set[tuple[Axis, ...]] = set()
    for group, size in sorted(set(_trials(call.example, dynamic, beyond)), key=_order):
        trial = Trial(tuple(axis for axis in group if axis not in fixed), size)
        if not _is_new(trial, call.example):
            continue
        inputs = axes.resized(call.example, trial.axes, trial.size)
        expected = call.attempt(inputs)
        if expected is None or not (fault := verify.compare(file, call, inputs, expected)):
            continue
        if fault.silent:
            fixed.update(trial.axes)
            yield trial, fault
        elif _is_declared(trial, dynamic) and not any(set(trial.axes) & set(r) for r in refused):
            refused.add(trial.axes)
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


def _is_new(trial: Trial, example: Sequence[Tensor]) -> bool:
    own = {axis.size(example) for axis in trial.axes}
    return 0 < trial.size <= _LARGEST and 0 not in own and bool(own - {trial.size})


def _is_declared(trial: Trial, dynamic: Mapping[Axis, str]) -> bool:
    """Whether the file says that it takes these sizes: axes of one name have to be equal."""
    names = {dynamic[axis] for axis in trial.axes}
    return all(axis in trial.axes for axis, name in dynamic.items() if name in names)
