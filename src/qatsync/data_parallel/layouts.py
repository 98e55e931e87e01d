"""Choosing among the ways to split a call's arguments, by trying them where shapes cannot tell."""

import math
from collections.abc import Callable
from itertools import product
from typing import Any

from qatsync._trees import Path, label
from qatsync.data_parallel.inputs import Reading
from qatsync.data_parallel.split import Layout

_MOST_TRIALS = 32
# Whether forward runs on a batch that was made this way, of so many rows or else of a few.
Works = Callable[[Layout, int | None], bool]


class Layouts:
    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self._warn = warn
        self._plain: dict[Path, Any] = {}  # how each part was split when there was no doubt
        self._working: dict[Any, list[int]] = {}

    def choose(self, readings: list[Reading], context: Any, works: Works) -> Layout | None:
        """None means that the call is not to be split."""
        if all(reading.rows < 2 for reading in readings):
            return None
        readings = [self._with_past(reading) for reading in readings]
        count = sum(math.prod(map(len, reading.options.values())) for reading in readings)
        if count == 1:
            layout = _layouts(readings)[0]
            self._plain.update({path: layout.axes.get(path) for path in readings[0].options})
            return layout
        left = self._try(readings, context, works) if count <= _MOST_TRIALS else []
        if len(left) > 1:
            left = [layout for layout in left if self._as_before(layout)]
        if len(left) == 1:
            return left[0]
        unsure = [p for r in readings for p, o in r.options.items() if len(o) > 1]
        names = ", ".join(map(label, unsure or readings[-1].options))
        self._warn(
            f"in_dims {names}",
            f"cannot tell where the batch is in {names}, so such calls run whole on the first "
            "device. Say where with in_dims.",
        )
        return None

    def _with_past(self, reading: Reading) -> Reading:
        """A part that used to go whole may have the batch's size by chance."""
        first = next((path for path, axes in reading.options.items() if axes != (None,)), None)
        for path, axes in reading.options.items():
            was_whole = self._plain.get(path, 0) is None
            if was_whole and None not in axes and path != first and path not in reading.given:
                reading.options[path] = (*axes, None)
        return reading

    def _try(self, readings: list[Reading], context: Any, works: Works) -> list[Layout]:
        layouts = _layouts(readings)
        key = context, tuple(tuple(layout.axes.items()) for layout in layouts)
        if key not in self._working:
            left = [i for i, layout in enumerate(layouts) if works(layout, None)]
            # An argument that wrongly went whole may only index the rows or be indexed by them, as
            # an RNN's lengths and state. That fails with fewer rows, or with more, but not both.
            for step in (-1, 1):
                if len(left) > 1:
                    left = [i for i in left if works(layouts[i], layouts[i].rows + step)] or left
            self._working[key] = left
        return [layouts[i] for i in self._working[key]]

    def _as_before(self, layout: Layout) -> bool:
        return layout.axes == {path: axis for path, axis in self._plain.items() if axis is not None}


def _layouts(readings: list[Reading]) -> list[Layout]:
    return [
        Layout(rows, {p: axis for p, axis in zip(options, axes, strict=True) if axis is not None})
        for rows, options, _ in readings
        for axes in product(*options.values())
    ]
