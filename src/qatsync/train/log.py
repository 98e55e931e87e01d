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

if TYPE_CHECKING:
    from qatsync.train.events import Events

T = TypeVar("T")


class Log:
    """Only the main worker's speaks. A full disk or a closed pipe does not end the training."""

    def __init__(self, speaks: bool) -> None:
        # tqdm's own lock is a semaphore, which Python reports as leaked if a worker fails.
        tqdm.set_lock(threading.RLock())
        self._speaks = speaks
        self._bars = speaks and sys.stdout.isatty()
        self._bar: tqdm | None = None
        self._lines: Path | None = None
        self._events: Events | None = None

    def say(self, text: str) -> None:
        if self._speaks:
            self.say_anyway(text)

    def say_anyway(self, text: str) -> None:
        # File names need not be valid in the terminal's encoding.
        encoding = sys.stdout.encoding or "utf-8"
        with suppress(OSError):
            tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n", end="")
            sys.stdout.flush()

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
        """Start recording after ``step``, below whatever earlier runs recorded."""
        if not self._speaks:
            return
        self._lines = folder / "metrics.jsonl"
        _drop_unfinished_line(self._lines)
        with self._writing():
            self._append({"event": "start", "step": step})
            if importlib.util.find_spec("tensorboard") is None:
                self.say(f"tensorboard is not installed, so metrics go only to {self._lines}")
            else:
                from qatsync.train.events import Events

                self._events = Events(folder / "tensorboard", step)

    def record(self, event: str, step: int, values: dict[str, float], **labels: Any) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        group = "_".join([event, *([labels["model"]] if "model" in labels else [])])
        with self._writing():
            self._append({"event": event, "step": step, **labels, **finite})
            if self._events is not None:
                self._events.add(group, step, values)

    def _append(self, line: dict[str, Any]) -> None:
        if self._lines is not None:
            with open(self._lines, "a", encoding="utf-8") as file:
                file.write(json.dumps({**line, "time": round(time.time(), 3)}) + "\n")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.say(f"Warning: no more metrics are recorded: {error.strerror}")
            self._lines = self._events = None


def _drop_unfinished_line(path: Path) -> None:
    if path.is_file():
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
