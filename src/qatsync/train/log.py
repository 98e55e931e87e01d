"""What a run tells its user: lines or progress bars, JSON Lines, and TensorBoard events."""

import importlib.util
import json
import math
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tqdm import tqdm

from qatsync._terminal import say

if TYPE_CHECKING:
    from qatsync.train.events import Events

T = TypeVar("T")


class Log:
    """Only the main worker's speaks. A full disk or a closed pipe does not end the training."""

    def __init__(self, speaks: bool) -> None:
        # tqdm's own lock is a semaphore, which Python reports as leaked if a worker fails.
        tqdm.set_lock(threading.RLock())
        self._speaks = speaks
        self._bars = speaks and sys.stdout is not None and sys.stdout.isatty()
        self._bar: tqdm | None = None
        self._lines: Path | None = None
        self._events: Events | None = None
        self._held: list[dict[str, Any]] | None = [] if speaks else None  # until record_in
        self._started = _now()

    def say(self, *lines: str) -> None:
        if self._speaks:
            self.say_anyway(*lines)

    def say_anyway(self, *lines: str) -> None:
        with suppress(OSError), tqdm.external_write_mode():
            say(*lines)

    def track(self, items: Iterable[T], title: str, total: int) -> Iterator[T]:
        """Show a progress bar, on a terminal."""
        if not self._bars:
            yield from items
            return
        with tqdm(items, title, total, leave=False, file=sys.stdout, unit="batch") as self._bar:
            yield from self._bar

    def status(self, where: str, figures: str) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(figures, refresh=False)
        else:
            self.say(f"{where}  {figures}")

    def record_in(self, folder: Path, step: int) -> None:
        """Start writing the records since ``step``, below whatever the folder has already."""
        if self._held is None:
            return
        held, self._held, self._lines = self._held, None, folder / "metrics.jsonl"
        with self._writing():
            _drop_unfinished_line(self._lines)
            self._append({"event": "start", "step": step, "time": self._started})
            if importlib.util.find_spec("tensorboard") is None:
                self.say(f"tensorboard is not installed, so metrics go only to {self._lines}")
            else:
                from qatsync.train.events import Events

                self._events = Events(folder / "tensorboard", step)
        for record in held:
            self._write(**record)

    def record(self, event: str, step: int, values: dict[str, float], **labels: Any) -> None:
        line = {"event": event, "step": step, **labels}
        record: dict[str, Any] = {"line": line, "values": dict(values), "when": _now()}
        if self._held is None:
            self._write(**record)
        else:
            self._held.append(record)

    def _write(self, line: dict[str, Any], values: dict[str, float], when: float) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        group = "_".join(line[key] for key in ("event", "model") if key in line)
        with self._writing():
            self._append({**line, **finite, "time": when})
            if self._events is not None:
                self._events.add(group, line["step"], values, when)

    def _append(self, line: dict[str, Any]) -> None:
        if self._lines is not None:
            with open(self._lines, "a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.say(f"Warning: no more metrics are recorded: {error.strerror}")
            self._lines = self._events = None


def _now() -> float:
    return round(time.time(), 3)


def _drop_unfinished_line(path: Path) -> None:
    if path.is_file():
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
