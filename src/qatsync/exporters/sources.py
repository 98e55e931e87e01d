"""Finding the line of the user's code that export stumbled over."""

import dis
import inspect
import io
import linecache
import logging
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from types import FrameType
from typing import NamedTuple

_LIBRARIES = ("contextlib", "functools", "onnx_ir", "onnxscript", "qatsync", "sympy", "torch")


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number} (`{linecache.getline(*self).strip()}`)"


def running_line() -> Line | None:
    """The line that called the running torch function."""
    return _first(traceback.walk_stack(inspect.currentframe()))


def failing_line(error: BaseException) -> Line | None:
    return _first(reversed(list(traceback.walk_tb(error.__traceback__))))


def _first(frames: Iterable[tuple[FrameType, int]]) -> Line | None:
    return next((Line(f.f_code.co_filename, line) for f, line in frames if _is_users(f)), None)


def _is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "torch").partition(".")[0] not in _LIBRARIES


def is_deliberate(error: BaseException) -> bool:
    """Whether an error comes from a ``raise`` or an ``assert`` in the user's code."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or error.__context__ is not None or not _is_users(last.tb_frame):
        return False
    return last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]


def about_failure(error: BaseException) -> str:
    return f"cannot export {failing_line(error) or 'the model'}: {first_cause(error)}"


def first_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    reason = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {reason}"


@contextmanager
def quiet() -> Iterator[None]:
    """torch logs pages about a failed trace, and prints the part of the graph that it has."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
