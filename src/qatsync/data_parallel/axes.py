"""Finding the batch axis of an output or attribute: the one that grows with the rows."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatsync._trees import Path, is_array, label

Shape = Sequence[int]


class Unmergeable(ValueError):
    """The replicas' values do not determine the value for the whole batch."""


def shape_of(value: Any) -> Shape | None:
    """A list's length and an integer's value can count rows, just as a tensor's sizes can."""
    if isinstance(value, Tensor) or is_array(value):
        return value.shape
    if isinstance(value, (list, tuple)):
        return (len(value),)
    return (value,) if type(value) is int else None


class Evidence(NamedTuple):
    """What one call offers beyond the values themselves."""

    context: Any  # calls with the same context are taken to have the same axes
    is_common_size: Callable[[int], bool]
    resized: Callable[[Path], tuple[int, Any]]  # another number of rows, and the value that gave
    twins: Callable[
        [Path], Iterable[Any]
    ]  # values for three rows, of which the first two are equal


class Axes:
    """Unequal chunks show the axis. With equal ones, any doubt is settled once, by a trial run."""

    def __init__(self, dim: int, warn: Callable[[str, str], None]) -> None:
        self.dim, self._warn = dim, warn
        self._proven: dict[Any, tuple[int | None, bool]] = {}
        self._assumed: dict[Any, tuple[int, int | None]] = {}
        self._counting: dict[Any, bool] = {}
        self.ragged: dict[Any, int] = {}  # axes whose size depends on the data

    def find(
        self, path: Path, values: Sequence[Any], rows: Sequence[int], evidence: Evidence
    ) -> int | None:
        shapes: list[Any] = [shape_of(value) for value in values]
        first, size = shapes[0], rows[0]
        key = evidence.context, path, len(first), type(values[0])
        if rows[-1] != size:
            return self._prove(key, path, shapes, rows)
        if key in self._proven:
            axis, one_each = self._proven[key]
            if axis is None or (one_each and all(shape[axis] == size for shape in shapes)):
                return axis
        steady = [a for a, n in enumerate(first) if n and all(shape[a] == n for shape in shapes)]
        possible = [axis for axis in steady if first[axis] % size == 0]
        if not possible:
            return None
        if key in self._proven and not one_each and axis in possible:
            return axis
        exact = [axis for axis in possible if first[axis] == size]
        assumed_size, assumed = self._assumed.get(key, (0, None))
        if assumed_size == size and (assumed is None or assumed in exact):
            return assumed
        if not self._obvious(values, exact, size, evidence):
            other_rows, other = evidence.resized(path)
            other_shape = shape_of(other)
            if other_shape is not None and len(other_shape) == len(first):
                return self._prove(key, path, [*shapes, other_shape], [*rows, other_rows])
            return self._guess(key, path, values[0], exact, size)
        self._assumed[key] = size, exact[0]
        return exact[0]

    def counts_rows(self, path: Path, value: Tensor, evidence: Evidence) -> bool:
        """Whether a value that all replicas agree on is another for another number of rows."""
        key = evidence.context, path
        if key not in self._counting:
            _, other = evidence.resized(path)
            alike = isinstance(other, Tensor) and other.shape == value.shape
            self._counting[key] = alike and not torch.allclose(
                other.to_dense().to(value), value.to_dense(), rtol=1e-5, atol=0, equal_nan=True
            )
        return self._counting[key]

    def _obvious(self, values: Sequence[Any], exact: list[int], size: int, e: Evidence) -> bool:
        """Whether only the usual axis has the chunk's size, and nothing else explains that."""
        first = values[0]
        if not isinstance(first, Tensor) or size == 1 or e.is_common_size(size):
            return False
        usual = exact == [self.dim if first.dim() > 1 else 0]
        return usual and not first.equal(values[1].to(first))

    def _prove(self, key: Any, path: Path, shapes: list[Shape], rows: Sequence[int]) -> int | None:
        growing = [
            axis
            for axis, size in enumerate(shapes[0])
            if size
            and all(s[axis] * rows[0] == size * n for s, n in zip(shapes, rows, strict=True))
        ]
        if len(growing) > 1:
            raise Unmergeable(
                f"axes {growing} of {label(path)} all grow with the batch, so it relates "
                "samples to each other, and no replica has all the pairs"
            )
        axis = growing[0] if growing else None
        if 0 not in shapes[0]:  # an empty value shows nothing
            self._proven[key] = axis, axis is not None and shapes[0][axis] == rows[0]
        return axis

    def _guess(self, key: Any, path: Path, value: Any, exact: list[int], size: int) -> int | None:
        axis = None
        if exact and isinstance(value, Tensor):
            axis = self.dim if self.dim in exact else exact[0]
        name = label(path)
        self._warn(
            f"axis {name}",
            f"cannot find the batch axis of {name}, since a trial with another batch size did not "
            f"give it. Assuming {axis}; say which it is with out_dims or merge.",
        )
        self._assumed[key] = size, axis
        return axis
