"""Batch axes that are not in plain sight: flattened together with others, or squeezed away."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from qatsync._trees import Path, label
from qatsync.data_parallel.axes import Evidence


class Folded:
    """Each question is settled once, by a trial run."""

    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self._warn = warn
        self._squeezed: dict[Any, int | None] = {}
        self._blocks: dict[Any, int] = {}
        self._row_major: set[Any] = set()

    def unsqueeze(
        self, path: Path, values: Sequence[Any], rows: Sequence[int], evidence: Evidence
    ) -> Sequence[Any]:
        """Give back the batch axis that ``squeeze()`` took from the chunks with one row."""
        last = values[-1]
        if rows[-1] != 1 or not isinstance(last, Tensor):
            return values
        if rows[0] > 1:
            axis = _extra_axis(rows[0], values[0], last)
        else:
            key = evidence.context, path, last.dim()
            if key not in self._squeezed:
                self._squeezed[key] = _extra_axis(*evidence.resized(path), last)
            axis = self._squeezed[key]
        if axis is None:
            return values
        return [v.unsqueeze(axis) if n == 1 else v for v, n in zip(values, rows, strict=True)]

    def blocks(self, path: Path, axis: int, each: int, evidence: Evidence) -> int:
        """How often an axis with ``each`` entries per row runs through the rows.

        Once if it was flattened from (N, T), and T times if from (T, N).
        """
        key = evidence.context, path, axis
        if key in self._row_major:
            return 1
        if (key, each) not in self._blocks:
            found = (_blocks_of_twins(value, axis, each) for value in evidence.twins(path))
            blocks = next(filter(None, found), None)
            if blocks is None:
                name = label(path)
                self._warn(
                    f"order {name}",
                    f"{name} has {each} entries for each row on axis {axis}, in an unknown order. "
                    "The chunks are put end to end; if that is right, give the axis in out_dims "
                    "or merge.",
                )
            self._blocks[key, each] = blocks or 1
            if self._blocks[key, each] == 1:
                self._row_major.add(key)
        return self._blocks[key, each]


def _extra_axis(rows: int, larger: Any, single: Tensor) -> int | None:
    shape = list(larger.shape) if isinstance(larger, Tensor) else []
    axes = [a for a, n in enumerate(shape) if n == rows]
    axes = [a for a in axes if shape[:a] + shape[a + 1 :] == list(single.shape)]
    return axes[0] if len(axes) == 1 else None


def _blocks_of_twins(value: Any, axis: int, each: int) -> int | None:
    """Given the value for three rows, the one reading under which the first two are equal."""
    if not isinstance(value, Tensor) or value.dim() <= axis or value.shape[axis] != 3 * each:
        return None
    value = value.detach().to_dense().movedim(axis, 0).cpu().real.double().nan_to_num(0, 0, 0)
    fitting = []
    for blocks in (n for n in range(1, each + 1) if each % n == 0):
        first, second, third = value.unflatten(0, (blocks, 3, -1)).unbind(1)
        # Twins may differ by rounding, which is far less than sets two samples apart.
        if (first - second).abs().sum() <= 0.01 * (first - third).abs().sum():
            fitting.append(blocks)
    return fitting[0] if len(fitting) == 1 else None
