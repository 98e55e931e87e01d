"""The collectives of a training step: one all-reduce each, which also proves that it paired up.

A message starts with a tag for the place that sends it, and all messages of one model are padded
to one length. So workers that have taken different paths get an error, where a bare all-reduce
would mix two layers' numbers, hang, or crash the process.
"""

import zlib
from contextlib import suppress

import torch
import torch.distributed as dist
from torch import Tensor

from qatsync import _torch_private as private
from qatsync._graph_breaks import between_graphs
from qatsync.data_parallel.seat import current_seat
from qatsync.distributed import groups, relay
from qatsync.distributed.workers import Workers, by_key

_ADVICE = (
    "Every worker must run the same live batch norms, forward and backward, and the same optimizer "
    "steps. Give a layer an empty batch rather than skip it, or freeze batch norm."
)


def reduce(values: Tensor, op: str, place: str, workers: Workers, rows: int = 1) -> Tensor:
    """The ``"sum"`` or ``"max"`` of all workers' ``values``, in float64, without a host sync.

    Args:
        place: Where in the step this is, in words that all workers share.
        rows: How many rows of moments this model's batch norms send.
    """
    if torch.compiler.is_compiling():
        return _traced_reduce(values, op, place, workers.key, rows)
    if current_seat() is not None:
        raise RuntimeError(
            f"{place} cannot be synced over processes from inside qatsync.DataParallel. Use one "
            "process for each device, or freeze batch norm."
        )
    if (route := relay.current(workers)) is not None:
        return _relayed(values, op, place, route)
    tag, count = zlib.crc32(place.encode()) + 1, values.numel()
    length = max(count, workers.values, rows * (1 + 2 * workers.channels))
    message = values.new_full((2 + length,), tag, dtype=torch.float64)
    payload = message[2 : 2 + count].view(values.shape).copy_(values)
    if op == "max":
        message[1].neg_()
    host_checks = not _must_not_wait(message, workers)

    def paired() -> Tensor:
        return message[0] == (-message[1] if op == "max" else tag * workers.size)

    def exchange() -> None:
        with workers.explaining(place):
            group = groups.for_messages(workers.group)
            dist.all_reduce(message, dist.ReduceOp.MAX if op == "max" else dist.ReduceOp.SUM, group)
        if host_checks and not paired():
            _raise_out_of_step(place, workers, group)

    between_graphs(exchange)
    if not host_checks:
        private.assert_on_device(paired(), f"qatsync: the workers are out of step at {place}"[:200])
    return payload


def _raise_out_of_step(place: str, workers: Workers, group: "dist.ProcessGroup") -> None:
    places = [place] * group.size()
    # Another worker may have raised and gone already.
    with suppress(RuntimeError, ValueError):
        dist.all_gather_object(places, place, group)
    _check_places(dict(zip(workers.ranks, places, strict=True)))
    raise RuntimeError(f"qatsync: the workers are out of step at {place}. {_ADVICE}")


def long_sum(values: Tensor, place: str, workers: Workers, rows: int) -> Tensor:
    """The sum of more values than a message holds. An empty one proves the pairing first."""
    if (route := relay.current(workers)) is not None:
        return _relayed(values, "sum", place, route)
    reduce(values.new_empty(0), "sum", place, workers, rows)
    total = values.detach().to(torch.promote_types(values.dtype, torch.float32), copy=True)
    with workers.explaining(place):
        dist.all_reduce(total, group=groups.for_messages(workers.group))
    return total


def expect(condition: Tensor, complaint: str, workers: Workers) -> None:
    """Raise unless ``condition`` holds. With NCCL, the GPU does so and the host goes on."""
    if _must_not_wait(condition, workers):
        private.assert_on_device(condition, complaint)
    elif not condition:
        raise RuntimeError(complaint)


def _must_not_wait(tensor: Tensor, workers: Workers) -> bool:
    return not tensor.is_cpu and not groups.is_gloo(workers.group)


@torch.library.custom_op("qatsync::reduce", mutates_args=())
def _traced_reduce(values: Tensor, op: str, place: str, key: int, rows: int) -> Tensor:
    # A compiled graph expects the result at the start of its memory.
    return reduce(values, op, place, by_key[key], rows).clone()


@_traced_reduce.register_fake
def _(values: Tensor, op: str, place: str, key: int, rows: int) -> Tensor:
    return values.new_empty(values.shape, dtype=torch.float64)


def _relayed(values: Tensor, op: str, place: str, route: relay.Relay) -> Tensor:
    offers = route.exchange(place, values.detach().to("cpu", torch.float64, copy=True))
    _check_places({rank: theirs for rank, (theirs, _) in offers.items()})
    parts = torch.stack([part for _, part in offers.values()])
    return (parts.amax(0) if op == "max" else parts.sum(0)).to(values.device)


def _check_places(places: dict[int, str]) -> None:
    (first, expected), *others = places.items()
    for rank, place in others:
        if place != expected:
            raise RuntimeError(
                f"qatsync: the workers are out of step: rank {first} is at {expected}, where rank "
                f"{rank} is at {place}. {_ADVICE}"
            )
