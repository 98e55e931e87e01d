"""This worker's place among the others, and the small agreements between them."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlparse
from urllib.request import url2pathname

import torch
import torch.distributed as dist

from qatsync.distributed.groups import linger_at_exit
from qatsync.train.settings import Settings

T = TypeVar("T")


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    store: Path | None = None  # where to meet, in place of --dist-url

    @classmethod
    def from_environment(cls, world_size: int) -> "Placement | None":
        """What torchrun or srun arranged, if either started this process."""
        env = os.environ
        if "RANK" in env and "WORLD_SIZE" in env:
            local = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
            return cls(int(env["RANK"]), int(env["WORLD_SIZE"]), *local)
        if "SLURM_PROCID" in env and world_size > 1:
            return cls(int(env["SLURM_PROCID"]), world_size, int(env.get("SLURM_LOCALID", 0)))
        return None


@dataclass(frozen=True)
class World:
    place: Placement
    device: torch.device
    # A gloo group, so that agreeing on something never waits for a GPU.
    host: dist.ProcessGroup | None = None

    @property
    def rank(self) -> int:
        return self.place.rank

    @property
    def size(self) -> int:
        return self.place.size

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def cores(self) -> int:
        """This worker's share of the machine's cores."""
        if hasattr(os, "sched_getaffinity"):
            return max(1, len(os.sched_getaffinity(0)) // self.place.local_size)
        return max(1, (os.cpu_count() or 1) // self.place.local_size)

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def _reduce(self, values: Sequence[float], op: Any) -> list[float]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, op, group=self.host)
        return tensor.tolist()

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host)
        return values

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        if self.size > 1 and tensor.numel():
            dist.broadcast(tensor, source, group=self.host)

    def on_main(self, action: Callable[[], T]) -> T:
        """Run on rank 0. Every rank gets its result, or its complaint about input or disk."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = action()
            except (ValueError, OSError) as error:
                outcome[1] = str(error)
        dist.broadcast_object_list(outcome, 0, group=self.host)
        if outcome[1] is not None:
            raise ValueError(outcome[1])
        return outcome[0]


def pick_device(name: str | None, local_rank: int) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    kind, colon, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise ValueError(f"--device must be cpu, cuda or cuda:N, got {name!r}")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    first = int(index or 0)
    if first >= gpus:
        raise ValueError(f"--device {name}: PyTorch sees {gpus} GPUs here; try --device cpu")
    return torch.device("cuda", (first + local_rank) % gpus)


@contextmanager
def joined(settings: Settings, place: Placement) -> Iterator[World]:
    device = pick_device(settings.device, place.local_rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with _group(settings, place, device) as world:
        yield world


@contextmanager
def _group(settings: Settings, place: Placement, device: torch.device) -> Iterator[World]:
    if place.size == 1:
        yield World(place, device)
        return
    timeout = timedelta(seconds=settings.dist_timeout)
    _meet(settings.dist_url, place, backend_for(device, place), timeout)
    linger_at_exit()
    host = dist.new_group(backend="gloo", timeout=timeout)
    assert isinstance(host, dist.ProcessGroup)
    world = World(place, device, host)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(world.cores)
    yield world
    # Not after an error, when shutting down could wait for collectives that never end.
    dist.destroy_process_group()


def backend_for(device: torch.device, place: Placement) -> str:
    """NCCL is missing from some builds, as on Windows, and refuses two workers on one GPU."""
    one_each = device.type == "cuda" and place.local_size <= torch.cuda.device_count()
    return "nccl" if one_each and dist.is_nccl_available() else "gloo"


def _meet(url: str, place: Placement, backend: str, timeout: timedelta) -> None:
    if place.store is not None:
        # No URL, since a path may hold a "#", a "?" or backslashes, which torch would misread.
        store = dist.FileStore(str(place.store), place.size)
        dist.init_process_group(backend, None, timeout, place.size, place.rank, store)
        return
    # torch would wait for the folder to appear, beyond any timeout.
    if url.startswith("file://") and not os.path.isdir(os.path.dirname(_file_of(url))):
        raise ValueError(f"the folder of --dist-url {url} does not exist")
    try:
        dist.init_process_group(backend, url, timeout, place.size, place.rank)
    except RuntimeError as error:
        raise ValueError(
            f"the {place.size} workers could not meet at --dist-url {url}: {error}"
        ) from error


def _file_of(url: str) -> str:
    """As torch reads it."""
    parts = urlparse(url)
    return url2pathname(parts.netloc + parts.path) if sys.platform == "win32" else parts.path
