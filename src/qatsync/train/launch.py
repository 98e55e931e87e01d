"""``--nproc``: start the workers, pass signals on, and report the first failure only."""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from qatsync._terminal import flush, needs_no_traceback, say
from qatsync.train import signals
from qatsync.train.settings import Settings
from qatsync.train.world import Placement

Work = Callable[[Settings, Placement], int]
_INTERRUPTED = [code for number in signals.STOPS for code in (128 + number, -number)]
_GRACE_SECONDS = 5


def supervise(work: Work, settings: Settings) -> int:
    count = settings.nproc or 1
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(prefix="qatsync-") as name:
        scratch = Path(name)
        # Meeting in a file needs no free port.
        places = [Placement(rank, count, rank, count, scratch / "store") for rank in range(count)]
        workers = [
            context.Process(target=_worker, args=(work, settings, place, scratch))
            for place in places
        ]
        for worker in workers:
            worker.start()
        received = _wait(workers)
        return _outcome(workers, scratch, received)


def _wait(workers: list[Any]) -> list[int]:
    """Wait until all have ended or one has failed, and return the signals that came meanwhile."""
    received = []

    def forward(number: int, _frame: Any) -> None:
        received.append(number)
        # On Windows this would kill them unsaved, and the console tells them itself.
        for worker in workers if sys.platform != "win32" else ():
            worker.terminate()

    with signals.handled(forward):
        while not any(w.exitcode for w in workers) and (alive := _alive(workers)):
            wait([worker.sentinel for worker in alive])
        deadline = time.monotonic() + _GRACE_SECONDS
        for worker in workers:
            worker.join(max(0.0, deadline - time.monotonic()))
    return received


def _alive(workers: list[Any]) -> list[Any]:
    return [worker for worker in workers if worker.is_alive()]


def _outcome(workers: list[Any], scratch: Path, received: list[int]) -> int:
    codes = [worker.exitcode for worker in workers]
    for worker in _alive(workers):
        worker.kill()
        worker.join()
    # A worker's death makes the others fail too, so causes are looked at before their effects.
    for rank, code in enumerate(codes):
        if code is not None and code < 0 and code not in _INTERRUPTED:
            raise ChildProcessError(f"worker {rank} was killed by {signal.Signals(-code).name}")
    interrupted = [abs(code) % 128 for code in codes if code in _INTERRUPTED]
    failures = sorted(scratch.glob("failure-*"))
    if failures and (failures[0].suffix == ".message" or not interrupted):
        if failures[0].suffix == ".message":
            raise ValueError(failures[0].read_text("utf-8"))
        say(*failures[0].read_text("utf-8").splitlines(), file=sys.stderr)
        return 1
    if interrupted:
        return 128 + (received + interrupted)[0]
    return next((code for code in codes if code), 0)


def _worker(work: Work, settings: Settings, place: Placement, scratch: Path) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        sys.exit(work(settings, place))
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except Exception as error:
        code = 1
        failure = scratch / f"failure-{time.monotonic_ns():020}"
        if needs_no_traceback(error):
            failure.with_suffix(".message").write_text(str(error), "utf-8", "backslashreplace")
        else:
            text = f"Worker {place.rank} failed:\n{traceback.format_exc()}"
            failure.write_text(text, "utf-8", "backslashreplace")
    finally:
        flush()
    os._exit(code)  # An orderly exit could wait for collectives that will never end.


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
