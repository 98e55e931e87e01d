"""A step's messages while some workers have run out of data, inside torch's ``Join``.

A worker that has finished cannot know how many batch norms and optimizer steps the others will
run, and its main thread is busy answering DDP. So a thread answers for it, always with nothing.
The messages go over gloo, since NCCL can deadlock when two threads use it.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from qatsync.distributed import groups
from qatsync.distributed.workers import Workers

# One for each group, however many models a Join covers, since only one thread may answer.
_open: "weakref.WeakKeyDictionary[dist.ProcessGroup, Relay]" = weakref.WeakKeyDictionary()


def begin(workers: Workers, needed: Callable[[], bool]) -> None:
    """All workers call this together. ``needed`` is asked once, when the first message is due."""
    _open[workers.group] = Relay(workers, needed)


def current(workers: Workers) -> "Relay | None":
    relay = _open.get(workers.group) if _open and workers.together else None
    if relay is not None and relay.needed is not None:
        if not relay.needed():
            del _open[workers.group]
            return None
        relay.needed = None
    return relay


def has_data(workers: Workers) -> bool:
    relay = current(workers)
    return relay is None or not relay.standing_by


def end(workers: Workers) -> None:
    if (relay := current(workers)) is not None:
        del _open[workers.group]
        relay.finish()


class Relay:
    def __init__(self, workers: Workers, needed: Callable[[], bool]) -> None:
        self.needed: Callable[[], bool] | None = needed
        self._workers, self._ranks = workers, workers.ranks
        self._thread: threading.Thread | None = None
        self._error: RuntimeError | None = None
        with workers.explaining("the start of a Join"):
            self._group = groups.gloo_sibling(workers.group, "relay")

    @property
    def standing_by(self) -> bool:
        """Whether this worker has run out of data."""
        return self._thread is not None

    def exchange(self, place: str, values: Tensor | None) -> dict[int, tuple[str, Tensor]]:
        """The place and values of each worker that has any, by rank."""
        offers: list[Any] = [None] * len(self._ranks)
        with self._workers.explaining(place):
            dist.all_gather_object(offers, (place, values), self._group)
        return {r: each for r, each in zip(self._ranks, offers, strict=True) if each[1] is not None}

    def stand_by(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._answer, name="qatsync-join", daemon=True)
            self._thread.start()

    def finish(self) -> None:
        """Return once no worker has anything more to send."""
        if self._thread is None:
            self._answer()
        else:
            self._thread.join()
        if self._error is not None:
            raise self._error

    def _answer(self) -> None:
        try:
            while self.exchange("the end of its data", None):
                pass
        except RuntimeError as error:
            self._error = error
