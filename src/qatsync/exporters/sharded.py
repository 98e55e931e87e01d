"""Exporting a model that is sharded: all workers send their shards, and the first one writes."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import nn

from qatsync.distributed import groups, shards, unsharded
from qatsync.distributed.workers import Workers
from qatsync.runtime.state import roots

_ADVICE = "The model is sharded, so every worker must call export."
# Writing may outlast the job's timeout. A worker that dies is still noticed at once.
_PATIENCE = timedelta(days=1)


def written_whole(model: nn.Module, write: Callable[[nn.Module], list[str]]) -> list[str]:
    """``write(model)``. Of a sharded model, only the first worker runs that, on the whole of it.

    All workers return when the file is there, with its warnings, or else all raise.
    """
    workers = roots(model)[0]._qatsync.workers
    if not shards.has_shards(model):
        return write(model)
    group = _meet(workers)
    is_first = group is None or workers.index == 0
    with unsharded.gathered(model, keep=is_first) as whole:
        try:
            notes = write(whole) if is_first else []
        except BaseException as error:
            _from_first(f"{type(error).__name__}: {error}", group, workers)
            raise
        outcome = _from_first(notes, group, workers)
    if isinstance(outcome, str):
        raise RuntimeError(f"export failed on rank {workers.ranks[0]}, which writes: {outcome}")
    return outcome


def _meet(workers: Workers) -> "dist.ProcessGroup | None":
    """The group to wait on. A worker that has come alone learns that here, before any gathering."""
    if not workers.together:
        return None
    with workers.explaining("export", _ADVICE):
        dist.barrier(groups.gloo_sibling(workers.group, "export"))
        return groups.gloo_sibling(workers.group, "export's end", _PATIENCE)


def _from_first(value: Any, group: "dist.ProcessGroup | None", workers: Workers) -> Any:
    if group is None:
        return value
    values = [value] * group.size()
    with workers.explaining("export", _ADVICE):
        dist.all_gather_object(values, value, group)
    return values[0]
