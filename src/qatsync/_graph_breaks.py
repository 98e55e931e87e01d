"""Keeping collectives out of the CUDA graphs of ``use_cuda_graphs``.

NCCL can be captured, but then all ranks must capture and replay in the same steps, a dead rank
never times out, and ``destroy_process_group`` waits for as long as a graph lives.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Action = Callable[[], object]

# Not thread-local, since autograd runs backward on a thread of its own.
_handlers: list[Callable[[Action], None]] = []


def between_graphs(action: Action) -> None:
    """Run ``action``, which works in place. Under a capture, leave it for each replay to run."""
    if _handlers:
        _handlers[-1](action)
    else:
        action()


@contextmanager
def handled_by(handler: Callable[[Action], None]) -> Iterator[None]:
    _handlers.append(handler)
    try:
        yield
    finally:
        _handlers.pop()
