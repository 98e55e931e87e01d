"""Showing how far ``tune`` has got."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 30  # in a log, where a line cannot be written over


class Progress:
    """Writes to standard error: one changing line on a terminal, and otherwise a line a step."""

    def __init__(self, shown: bool) -> None:
        self._file = sys.stderr if shown else None
        self._on_terminal = self._file is not None and self._file.isatty()
        self._title, self._since, self._width = "", 0.0, 0

    def track(self, items: Sequence[T], title: str) -> Iterator[T]:
        for done, item in enumerate(items):
            text, now = f"qatsync.tune: {title}", time.monotonic()
            if self._on_terminal:
                self._overwrite(f"{text} {done + 1}/{len(items)}")
            elif title != self._title or now - self._since > _SECONDS_BETWEEN_LINES:
                self._write(f"{text} {done + 1}/{len(items)}\n" if done else f"{text}\n")
                self._title, self._since = title, now
            yield item

    def say(self, text: str) -> None:
        """A line that stays."""
        self.close()
        self._write(f"qatsync.tune: {text}\n")

    def close(self) -> None:
        if self._width:
            self._overwrite("")

    def _overwrite(self, text: str) -> None:
        self._write(f"\r{text:{self._width}}\r")
        self._width = len(text)

    def _write(self, text: str) -> None:
        if self._file is not None:
            with suppress(BrokenPipeError):
                print(text, end="", file=self._file, flush=True)
