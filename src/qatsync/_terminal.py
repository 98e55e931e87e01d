"""Printing for the commands, whose text may hold any file name and may have no reader left."""

import os
import re
import sys
from contextlib import suppress
from typing import TextIO

# Control characters, and those that break a line or reverse its direction.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escaped(text: str, encoding: str = "utf-8") -> str:
    """One line that a terminal shows and does not obey."""
    text = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(*lines: str, file: TextIO | None = None) -> None:
    """Print escaped lines. If the reader has gone, as ``head`` does, the command goes on."""
    file = file or sys.stdout
    encoding = getattr(file, "encoding", None) or "utf-8"
    try:
        print("\n".join(escaped(line, encoding) for line in lines), file=file, flush=True)
    except BrokenPipeError:
        _silence(file)


def needs_no_traceback(error: Exception) -> bool:
    """Whether this is how a command says that the input was wrong. Anything else is a bug."""
    is_users = isinstance(error, ValueError | OSError | ModuleNotFoundError)
    return is_users and not os.environ.get("QATSYNC_TRACEBACK")


def flush() -> None:
    """Call last. Python's own flush at exit would turn a lost reader into exit status 120."""
    for file in filter(None, (sys.stdout, sys.stderr)):
        try:
            file.flush()
        except OSError:
            _silence(file)


def _silence(file: TextIO) -> None:
    with suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), file.fileno())
