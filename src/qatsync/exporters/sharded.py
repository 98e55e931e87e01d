"""Exporting a model that is sharded: all workers send their shards, and the first one writes.

A file that holds a graph needs the model to run, so the first worker gathers all of it. For a file
of named tensors it needs only one at a time, and the others gather each when it asks.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn

from qatsync.distributed import groups, shards, unsharded
from qatsync.distributed.workers import Workers
from qatsync.exporters import named_tensors
from qatsync.runtime.state import Root, roots
from qatsync.targets.language import LanguageTarget

Step = Callable[[nn.Module], Sequence[str]]  # returns what the user should be warned of

_ADVICE = "The model is sharded, so every worker must call export."
# Writing may outlast the job's timeout. A worker that dies is still noticed at once.
_PATIENCE = timedelta(days=1)
_NEXT_TENSOR = None


def written(model: nn.Module, write: Step, check: Step) -> list[str]:
    """Write ``model`` and, if it can be run here, check it.

    If it is sharded, all workers return when the file is there, or else all raise.
    """
    root = roots(model)[0]
    if not shards.has_shards(model):
        return [*write(model), *check(model)]
    line = _Line(root._qatsync.workers)
    shards.reshard(model)
    # FSDP1 can gather only whole units, and meanwhile hides their parameters.
    is_flat = any(map(shards.fsdp1_wrapper, model.modules()))
    if isinstance(root._qatsync.plan.target, LanguageTarget) and not is_flat:
        with named_tensors.paced(root, partial(line.from_first, _NEXT_TENSOR)):
            return _lead(partial(write, model), line) if line.is_first else _follow(root, line)
    with unsharded.gathered(model, keep=line.is_first) as whole:
        if line.is_first:
            return _lead(lambda: [*write(whole), *check(whole)], line)
        return _follow(root, line)


class _Line:
    """From the first worker to the rest. One that has come alone learns that when it is made."""

    def __init__(self, workers: Workers) -> None:
        self.workers, self.is_first = workers, not workers.together or workers.index == 0
        if workers.together:
            with workers.explaining("export", _ADVICE):
                dist.barrier(groups.gloo_sibling(workers.group, "export"))
                self._group = groups.gloo_sibling(workers.group, "export's writing", _PATIENCE)

    def from_first(self, value: Any = None) -> Any:
        values = [value] * self.workers.size
        if self.workers.together:
            with self.workers.explaining("export", _ADVICE):
                dist.all_gather_object(values, value, self._group)
        return values[0]


def _lead(write: Callable[[], Sequence[str]], line: _Line) -> list[str]:
    try:
        notes = write()
    except BaseException as error:
        line.from_first(f"{type(error).__name__}: {error}")
        raise
    return line.from_first(list(notes))


def _follow(root: Root, line: _Line) -> list[str]:
    tensors = named_tensors.unpaced(root)
    while (message := line.from_first()) is _NEXT_TENSOR:
        with suppress(ValueError):  # the first worker meets the same bad weight, and reports it
            if next(tensors, None) is None:
                tensors = named_tensors.unpaced(root)
    if isinstance(message, str):
        first = line.workers.ranks[0]
        raise RuntimeError(f"export failed on rank {first}, which writes: {message}")
    return message
