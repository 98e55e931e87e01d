"""Noticing arguments that tie rows together, so that a call cannot be split.

Shapes do not show them. Offsets and a graph's edges look like constants, though they hold row
numbers. A table looks like part of the batch if it is as long by chance.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from qatsync._trees import Path, flatten, is_array, label
from qatsync.data_parallel.call import Call
from qatsync.data_parallel.split import SAMPLES, Layout
from qatsync.data_parallel.structure import AUTO, children
from qatsync.data_parallel.trial import Trial

_INDEX_TYPES = (torch.int32, torch.int64)


class RowCheck:
    """Each way of splitting is tried once. What ``in_dims`` says is taken on trust."""

    def __init__(self, warn: Callable[[str, str], None], devices: int, has_out_dims: bool) -> None:
        self._warn, self._devices, self._has_out_dims = warn, devices, has_out_dims
        self._passed: dict[Any, bool] = {}

    def allows(self, call: Call, layout: Layout, trial: Trial) -> bool:
        key = call.context, *layout.axes.items()
        if key not in self._passed:
            cause = self._cause(call, layout, trial)
            self._passed[key] = cause is None
            if cause is not None:
                self._warn(cause, f"{cause} Such calls run whole on the first device.")
        return self._passed[key]

    def _cause(self, call: Call, layout: Layout, trial: Trial) -> str | None:
        values = {path: value for path, value, _ in call.parts}
        unsaid = [path for path, _, spec in call.parts if spec == AUTO]
        batch_path, axis = next(iter(layout.axes.items()), ((), None))
        if not isinstance(batch := values.get(batch_path), Tensor):
            return None
        others = [path for path in unsaid if path != batch_path]
        numbers = {p: n for p in others if (n := _row_numbers(values[p], layout.rows)) is not None}
        whole = [path for path in numbers if path not in layout.axes]
        names = [p for p in numbers if _are_offsets(numbers[p], batch, layout.rows, p in whole)]
        probe = _Probe(call, layout, trial, self._has_out_dims)
        tensors = [path for path in whole if isinstance(values[path], Tensor)]
        if names or (tensors and probe.ties_rows(layout.axes)):
            return (
                f"{_listed(names or tensors)} holds row numbers of {label(batch_path)}, as offsets "
                "or a graph's edges do, and these have no meaning in a chunk. If they are no row "
                "numbers, say how to split it with in_dims."
            )
        split = [p for p in others if p in layout.axes and not _is_like_ids(values[p], batch)]
        chunk = -(-layout.rows // self._devices)
        # An entry that is a row's number brings in that row, so the batch has to change too.
        changing = layout.axes if numbers.keys() & split else split
        if split and probe.ties_rows(changing, [chunk, chunk + 1], [values[p] for p in split]):
            return (
                f"{_listed(split)} is as long as axis {axis} of {label(batch_path)}, but does not "
                "have one entry for each sample: a row's result needs other rows. If it "
                "is a table that every replica needs whole, say None for it in in_dims."
            )
        return None


def _listed(paths: Sequence[Path]) -> str:
    return " or ".join(map(label, paths))


def _row_numbers(value: Any, rows: int) -> Tensor | None:
    """The value as a tensor, if it is integers that could all be places in the batch."""
    if type(value) is list and value and all(type(item) is int for item in value):
        return torch.tensor(value) if min(value) >= 0 and max(value) <= rows else None
    if is_array(value) and value.dtype.kind in "iu":
        value = torch.tensor(value.astype("int64"))
    if not isinstance(value, Tensor) or value.dtype not in _INDEX_TYPES:
        return None
    if value.layout != torch.strided or not value.dim() or not value.numel():
        return None
    return value if -rows <= int(value.min()) and int(value.max()) <= rows else None


def _are_offsets(numbers: Tensor, batch: Tensor, rows: int, goes_whole: bool) -> bool:
    """EmbeddingBag's, or cu_seqlens. Their values tell, also for a kernel that no CPU can run."""
    if numbers.dim() != 1 or len(numbers) < 2 or numbers[0] != 0 or (numbers.diff() < 0).any():
        return False
    if batch.dim() == 1 and goes_whole:
        return True
    are_positions = bool((numbers.diff() == 1).all())
    beside_ids = batch.dim() == 1 and not batch.is_floating_point()
    return not are_positions and (beside_ids or int(numbers[-1]) == rows)


def _is_like_ids(value: Any, batch: Tensor) -> bool:
    """A mask or labels beside token ids, which spares language models a trial on the CPU."""
    is_ids = batch.dim() > 1 and not batch.is_floating_point()
    return is_ids and isinstance(value, Tensor) and value.shape == batch.shape


class _Probe:
    """Runs a few rows, changes all but one of them, and sees whether that one's output stays."""

    def __init__(self, call: Call, layout: Layout, trial: Trial, has_out_dims: bool) -> None:
        self._call, self._layout, self._trial = call, layout, trial
        self._has_out_dims = has_out_dims

    def ties_rows(
        self, changing: Collection[Path], sizes: Sequence[int] = (), values: Sequence[Any] = ()
    ) -> bool:
        """``sizes`` are tried if forward fails on a few rows. ``values`` are split arguments."""
        few = len(self._call.trial_rows(self._layout))
        for attempt in ([few], sizes):
            results = [self._mixes(changing, size, values) for size in attempt]
            if any(result is not None for result in results):
                return any(results)
        if self._trial.pads_sequences:  # to the batch's longest, which a few rows need not have
            return False
        # A model that does not run whole either, as one that needs a GPU, shows nothing.
        return self._trial.output(self._layout, range(self._layout.rows)) is not None

    def _mixes(self, changing: Collection[Path], size: int, values: Sequence[Any]) -> bool | None:
        if not (found := self._moving_outputs(changing, size, values)):
            return None if found is None else False
        # An output's fixed size may be the trial's by chance, but not twice.
        again = self._moving_outputs(changing, size + 1, values)
        return again is None or bool(found & again)

    def _moving_outputs(
        self, changing: Collection[Path], size: int, values: Sequence[Any]
    ) -> set[Path] | None:
        """The outputs in which a row depends on other rows, or None if forward fails."""
        layout = self._layout
        rows = [(layout.rows - 1) * place // max(size - 1, 1) for place in range(size)]
        if (usual := self._trial.output(layout, rows)) is None:
            return None
        base = dict(_tensors(usual, size))
        changing = [path for path in changing if layout.axes[path] != SAMPLES]
        if not base or not changing:
            return set()
        first, last = (
            dict(_tensors(self._trial.output(layout, rows, changing, [kept] * size), size))
            for kept in (rows[0], rows[-1])
        )
        groups = [(_groups(value, rows), _groups(value, rows[:1])) for value in values]

        def moves(path: Path) -> bool:
            lengths = len(base[path]), len(first[path])
            has_a_row_per_group = lengths[0] != lengths[1] and lengths in groups
            lenient = bool(values)
            return has_a_row_per_group or self._moves(
                base[path], first[path], last[path], size, lenient
            )

        return set(filter(moves, base.keys() & first.keys() & last.keys()))

    def _moves(self, base: Tensor, first: Tensor, last: Tensor, size: int, lenient: bool) -> bool:
        """``first`` had the same first row as ``base``, and ``last`` the same last row."""
        if base.numel() == 1 or not base.shape == first.shape == last.shape:
            return False
        if _close(base, first) and _close(base, last):
            return False
        # However an axis was flattened, it begins with the first row and ends with the last.
        axes = [axis for axis, length in enumerate(base.shape) if length % size == 0]
        if lenient and base.dim() == 1 and len(base) != size:
            return False  # such as the terms of a loss, which depend on every label
        if not axes:
            return not self._has_out_dims
        return not any(
            _close(base.select(axis, 0), first.select(axis, 0))
            and _close(base.select(axis, -1), last.select(axis, -1))
            for axis in axes
        )


def _tensors(output: Any, rows: int) -> Iterator[tuple[Path, Tensor]]:
    """Without losses and lists of samples, which have no axis of rows to compare along."""

    def parts(node: Any) -> dict[Any, Any] | None:
        return {} if type(node) is list and len(node) == rows else children(node)

    for path, leaf in flatten(output, parts, depth=8):
        if isinstance(leaf, Tensor) and leaf.dim() and leaf.numel():
            yield path, leaf.to_dense()


def _groups(value: Any, rows: Sequence[int]) -> int | None:
    """How many groups these rows make, if ``value`` holds each row's graph or bag number."""
    if isinstance(value, Tensor) and value.dim() == 1 and value.dtype in _INDEX_TYPES:
        return int(value[list(rows)].max()) + 1
    return None


def _close(one: Tensor, other: Tensor) -> bool:
    if not one.is_floating_point():
        return one.equal(other)
    one, other = one.nan_to_num(0, 0, 0), other.nan_to_num(0, 0, 0)
    slack = max(torch.finfo(one.dtype).eps ** 0.5, 1e-4)  # float64 may have passed through float32
    return bool((one - other).abs().max() <= slack * one.abs().max())
