"""What a run tells its user: lines or progress bars, JSON Lines, and TensorBoard events."""

import json
import math
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm

T = TypeVar("T")


class Log:
    """Only the main worker's speaks. A full disk or a closed pipe does not end the training."""

    def __init__(self, speaks: bool) -> None:
        # tqdm's own lock is a semaphore, which Python reports as leaked if a worker fails.
        tqdm.set_lock(threading.RLock())
        self._speaks = speaks
        self._bars = speaks and sys.stdout.isatty()
        self._bar: tqdm | None = None
        self._files: tuple[Path, Path] | None = None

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
        (folder / "tensorboard").mkdir(parents=True, exist_ok=True)
        events = folder / "tensorboard" / f"events.out.tfevents.{time.time():.0f}.{os.getpid()}"
        self._files = folder / "metrics.jsonl", events
        _drop_unfinished_line(self._files[0])
        self._write(
            {"event": "start", "step": step},
            Event(wall_time=time.time(), file_version="brain.Event:2"),
            # Makes TensorBoard forget the steps that a killed run took after its last save.
            Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)),
        )

    def record(self, event: str, step: int, values: dict[str, float], **labels: Any) -> None:
        group = "_".join([event, *([labels["model"]] if "model" in labels else [])])
        scalars = [Summary.Value(tag=f"{group}/{k}", simple_value=v) for k, v in values.items()]
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        self._write(
            {"event": event, "step": step, **labels, **finite},
            Event(wall_time=time.time(), step=step, summary=Summary(value=scalars)),
        )

    def _write(self, line: dict[str, Any], *events: Event) -> None:
        # Written here and now: SummaryWriter's thread would lose events to a kill.
        if self._files is None:
            return
        try:
            with open(self._files[0], "a", encoding="utf-8") as text:
                text.write(json.dumps({**line, "time": round(time.time(), 3)}) + "\n")
            with open(self._files[1], "ab") as binary:
                for event in events:
                    RecordWriter(binary).write(event.SerializeToString())
        except OSError as error:
            self.say(f"Warning: no more metrics go to {self._files[0].parent}: {error.strerror}")
            self._files = None


def _drop_unfinished_line(path: Path) -> None:
    if path.is_file():
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
