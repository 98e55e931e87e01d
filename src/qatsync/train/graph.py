"""Replaying a whole training step as one CUDA graph."""

import gc
import warnings
from collections.abc import Callable

import torch

from qatsync.train.data.feed import Batch

_WARM_UP_STEPS = 3


class GraphedStep:
    """Runs ``step`` on batches that always have the same shapes. Each call is exactly one step.

    The first few run as they are, which compiles kernels and creates the optimizer's state.
    The current stream must not be the default one; ``world.joined`` sees to that.
    """

    def __init__(self, step: Callable[[list[Batch]], None], say: Callable[[str], None]) -> None:
        self._step, self._say = step, say
        self._calls = 0
        self._capturable = True
        self._inputs: list[Batch] = []
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batches: list[Batch]) -> None:
        self._calls += 1
        if self._calls < _WARM_UP_STEPS or not self._capturable:
            self._step(batches)
        elif self._calls == _WARM_UP_STEPS:
            self._run_watching(batches)
        else:
            self.graph = self.graph or self._capture(batches)
            for static, batch in zip(self._inputs, batches, strict=True):
                static.images.copy_(batch.images)
                static.labels.copy_(batch.labels)
            self.graph.replay()

    def _run_watching(self, batches: list[Batch]) -> None:
        """A step that reads a value from the GPU cannot be captured, and trying is not safe."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._step(batches)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits = [w for w in caught or () if "called a synchronizing" in str(w.message)]
        if waits:
            self._capturable = False
            self._say(f"No CUDA graph: {waits[0].filename}:{waits[0].lineno} waits for the GPU")

    def _capture(self, batches: list[Batch]) -> torch.cuda.CUDAGraph:
        self._inputs = [Batch(batch.images.clone(), batch.labels.clone()) for batch in batches]
        gc.collect()  # Freeing a dead graph in the middle of a capture would spoil it.
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            # Other threads may pin memory meanwhile.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._step(self._inputs)
        except RuntimeError as error:
            raise ValueError(
                f"the step cannot be captured; pass --no-cuda-graph. PyTorch says: {error}"
            ) from error
        return graph
