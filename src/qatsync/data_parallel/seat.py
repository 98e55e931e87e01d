"""A replica's side of the meeting, for the operations that need the whole batch."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from qatsync._torch_private import in_function_forward
from qatsync.data_parallel.checkpoints import stop_recomputing
from qatsync.data_parallel.meeting import Meeting

this_thread = threading.local()


@dataclass
class Seat:
    meeting: Meeting
    index: int
    rows: int
    needs_grad: bool
    name_of: Callable[[Tensor | None], str | None]
    warn: Callable[[str, str], None]

    def can_meet(self) -> bool:
        """Not inside a reentrant checkpoint, whose backward runs each replica alone."""
        return not (self.needs_grad and in_function_forward())

    def place(self, what: str, *state: Tensor | None) -> str:
        """Describe a layer by the first of these tensors that belongs to a module."""
        name = next(filter(None, map(self.name_of, state)), "").rpartition(".")[0]
        return f"{what} {name!r}" if name else what

    def exchange(self, place: str, offer: Callable[[], Any]) -> list[Any]:
        """Every replica's offer. It is made here, so that no checkpoint drops what it saves."""
        if stop_recomputing():
            self.warn(
                "checkpoint",
                f"{place} needs every replica, so it cannot be recomputed: checkpoints keep their "
                "activations from such a layer on. To save that memory, put the layer in eval "
                "mode or pass sync=False.",
            )
        return self.meeting.exchange(self.index, place, offer())


def current_seat() -> Seat | None:
    return getattr(this_thread, "seat", None)
