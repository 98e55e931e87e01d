"""All that touches CUDA itself. Tests put a recorder of CPU ops in its place."""

import gc
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from qatsync import _torch_private as private

TYPE = "cuda"
_STREAMS_IN_TORCH_POOL = 32

_live: "weakref.WeakSet[Capturer]" = weakref.WeakSet()
# The allocator may still point at a graph whose capture has failed.
_failed: list[torch.cuda.CUDAGraph] = []


def is_available() -> bool:
    return torch.cuda.is_available()


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Capturer:
    """Makes graphs that share one pool of memory, and so must replay in the order of capture."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, _unused_stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        _live.add(self)
        # The pool cannot use what the eager steps have left in the cache.
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()

    @contextmanager
    def on_own_stream(self) -> Iterator[None]:
        """The default stream cannot be captured."""
        outer, collects = torch.cuda.current_stream(self._device), gc.isenabled()
        self._stream.wait_stream(outer)
        gc.disable()  # freeing a dead graph in the middle of a capture would spoil it
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            if collects:
                gc.enable()
        outer.wait_stream(self._stream)

    def begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # Only this mode lets autograd's thread end a capture that another thread began.
        self._graph.capture_begin(self._pool, capture_error_mode="relaxed")

    def end(self) -> torch.cuda.CUDAGraph:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                self._graph.capture_end()
        except RuntimeError:
            self._recover()
            raise
        return self._graph

    def _recover(self) -> None:
        """A failed capture leaves the allocator and the random generator in capturing mode."""
        _failed.append(self._graph)
        with suppress(RuntimeError):  # newer versions of torch have done it
            private.abandon_pool(self._device.index, self._pool)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="relaxed")
        torch.zeros(1, device=self._device)
        graph.capture_end()


def _unused_stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS has a workspace for each stream, which torch may free with any graph made there."""
    used = [capturer._stream for capturer in _live]
    for _ in range(_STREAMS_IN_TORCH_POOL):
        if (stream := torch.cuda.Stream(device)) not in used:
            break
    return stream
