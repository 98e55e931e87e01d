"""SIGTERM, SIGHUP and Ctrl-C ask for a stop, which comes when state can next be saved."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_HANG_UP = getattr(signal, "SIGHUP", None)  # Windows has none
STOPS = (signal.SIGINT, signal.SIGTERM, *([_HANG_UP] if _HANG_UP else []))
_CAN_SHIELD = hasattr(signal, "sigwaitinfo")


class Interrupted(Exception):
    """Raised on all workers at once."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_status = 128 + number


class StopRequest:
    """``number`` is the signal that came, or 0."""

    def __init__(self) -> None:
        self.number = 0
        self._interrupts = 0

    def listening(self) -> AbstractContextManager[None]:
        return handled(self._note)

    def _note(self, number: int, _frame: Any) -> None:
        self.number = self.number or number
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1:
            raise KeyboardInterrupt


@contextmanager
def handled(handler: Callable[[int, Any], None]) -> Iterator[None]:
    # Under nohup, a run is meant to outlive its terminal.
    heeded = [n for n in STOPS if n != _HANG_UP or signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextmanager
def blocked() -> Iterator[None]:
    """Processes started in here are born with the stop signals blocked; see ``obey_parent``."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS) if _CAN_SHIELD else None
    try:
        yield
    finally:
        if before is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def obey_parent(_worker_id: int) -> None:
    """Let a decoding process be stopped by its parent only.

    Terminals and schedulers signal a job's every process. If a decoder died of that, the
    DataLoader would raise in the middle of a step, before anything was saved.
    """

    def listen() -> None:
        while signal.sigwaitinfo(STOPS).si_pid != os.getppid():
            pass
        os._exit(0)

    if _CAN_SHIELD:
        threading.Thread(target=listen, daemon=True).start()
