"""The batches that ``tune`` works on, and the part of them that it holds out.

A batch's role and seed follow from its content. So the result does not depend on the order of the
batches or on which worker has which, and workers that share a batch, as under tensor parallelism,
treat it alike.
"""

import ctypes
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatsync import _trees as trees
from qatsync._examples import as_call, copied
from qatsync.algorithms.trials import Call
from qatsync.distributed import shards
from qatsync.distributed.workers import Workers

_HOLD_OUT_ONE_IN = 5


class Batch(NamedTuple):
    call: Call
    seed: int


@dataclass(frozen=True)
class Part:
    """Some of the batches of all workers."""

    own: list[Batch]  # those that this worker has
    seeds: list[int]  # of all, each once
    most: int  # that any one worker has
    copies: float  # how often each is there, on average


def split(
    examples: Iterable[Any], limit: int, workers: Workers, device: torch.device
) -> tuple[Part, Part]:
    """The batches to tune on, and those to judge by. A single batch has to serve for both."""
    own, failure = [], None
    try:
        own = _taken(examples, -(-limit // workers.size))
    except Exception as error:
        failure = error
    raise_on_all(failure, workers, device)
    by_worker = workers.gather([batch.seed for batch in own], device)
    seeds = sorted({seed for each in by_worker for seed in each})
    if not seeds:
        raise ValueError("tune got no batches; if they come from a generator, it may be used up")
    held_out = seeds[: max(len(seeds) // _HOLD_OUT_ONE_IN, 1)]
    tuning = seeds[len(held_out) :] or seeds
    return part_of(own, by_worker, tuning), part_of(own, by_worker, held_out)


def part_of(own: list[Batch], by_worker: list[list[int]], chosen: list[int]) -> Part:
    """``by_worker`` has the seeds of each worker's batches."""
    counts = [sum(seed in chosen for seed in each) for each in by_worker]
    mine = sorted((batch for batch in own if batch.seed in chosen), key=lambda b: b.seed)
    return Part(mine, chosen, max(counts), sum(counts) / len(chosen))


def raise_on_all(failure: Exception | None, workers: Workers, device: torch.device) -> None:
    """If any worker has failed, so that the others do not wait for it."""
    messages = workers.gather(failure and f"{type(failure).__name__}: {failure}", device)
    if failure is not None:
        raise failure
    for index, message in enumerate(messages):
        if message is not None:
            raise RuntimeError(f"tune failed on rank {workers.ranks[index]}: {message}")


def _taken(examples: Iterable[Any], limit: int) -> list[Batch]:
    if isinstance(examples, Tensor | Mapping):
        raise TypeError(
            "tune takes an iterable of batches, not one batch. Split it into several, as with "
            "x.split(32), so that some can be held out."
        )
    # Copies, since a loader may fill the same buffer again.
    calls = [copied(as_call(example)) for example in islice(examples, limit)]
    return [Batch(call, _digest(call)) for call in calls]


def _digest(call: Call) -> int:
    """Of all values, since batches that are sparse or mostly padding differ in only a few."""
    digest = hashlib.sha256()
    for _, leaf in trees.leaves(call):
        if type(leaf) in trees.ATOMS:
            digest.update(repr(leaf).encode())
        elif trees.is_numeric_array(leaf):
            digest.update(leaf.tobytes())
        for x in trees.tensors_within(leaf):
            digest.update(_content(x))
    return int.from_bytes(digest.digest()[:7])


def _content(x: Tensor) -> bytes:
    if x.is_nested or x.layout != torch.strided:
        x = (x.coalesce() if x.is_sparse else x).values()
    flat = shards.local(x).detach().flatten().to("cpu", copy=True)
    content = (ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())  # NumPy is optional
    return repr(tuple(x.shape)).encode() + content.raw
