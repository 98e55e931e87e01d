"""The processes that train one model together."""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from qatsync import _torch_private as private
from qatsync.distributed import groups

T = TypeVar("T")

_SETTING_UP = "the set-up"
_SET_UP_ADVICE = (
    "Every worker must call prepare and calibrate; for a model that only this process has, pass "
    "alone=True to prepare."
)
_STEP_ADVICE = (
    "Every worker must run each live batch norm and each optimizer step; for unequal numbers of "
    "batches, use DistributedDataParallel.join()."
)

_serial = itertools.count()
by_key: "weakref.WeakValueDictionary[int, Workers]" = weakref.WeakValueDictionary()


class Workers:
    """A process group, looked up on use so that it may be created after the model.

    With no other process, or with ``alone``, every collective is the identity. The collectives
    here are for setting up; those of a training step are in ``messages``.

    Args:
        channels: The most that any of the model's batch norms has.
        values: The most that the model sends in any other message of a step.
    """

    def __init__(
        self,
        group: "dist.ProcessGroup | None" = None,
        alone: bool = False,
        channels: int = 0,
        values: int = 0,
    ) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ValueError(
                f"process_group must be a group that this process belongs to, not {group!r}; "
                "torch.distributed.new_group gives -100 to the processes outside a group"
            )
        self._group, self.alone = group, alone
        self.channels, self.values = channels, values
        # With tensor parallelism, the mesh of those that have the same batch as this one.
        self.tensor_mesh: Any = None
        self._lost_group = False
        self.key = next(_serial)  # stands for this object in compiled graphs
        by_key[self.key] = self

    @property
    def size(self) -> int:
        if self.alone or not dist.is_available() or not dist.is_initialized():
            return 1
        return dist.get_world_size(self._group)

    @property
    def index(self) -> int:
        """This worker's place among them."""
        return dist.get_rank(self._group)

    @property
    def copies(self) -> int:
        """How many workers see each sample."""
        return 1 if self.tensor_mesh is None else self.tensor_mesh.size()

    @property
    def together(self) -> bool:
        return self.size > 1

    @property
    def group(self) -> "dist.ProcessGroup":
        if self._lost_group:
            raise RuntimeError(
                "this model was prepared for a sub-group and then pickled, which loses the group. "
                "Prepare a new model with process_group=, and load this one's state_dict() into it."
            )
        group = self._group or dist.group.WORLD
        assert group is not None
        return group

    @property
    def ranks(self) -> list[int]:
        """The workers' ranks in the whole job."""
        return dist.get_process_group_ranks(self.group)

    def connect(self) -> None:
        """Make the group for a step's messages now, while no collective is in flight."""
        if self.together:
            with self.explaining(_SETTING_UP):
                groups.for_messages(self.group)

    def max_(self, tensor: Tensor) -> Tensor:
        return self._reduce(tensor, "MAX") if self.together else tensor

    def sum_(self, tensor: Tensor) -> Tensor:
        return self._reduce(tensor, "SUM") if self.together else tensor

    def gather(
        self, value: T, near: torch.device | None = None, place: str = _SETTING_UP
    ) -> list[T]:
        """Every worker's ``value``, in rank order. NCCL sends it from ``near`` if that is a GPU."""
        if not self.together:
            return [value]
        values: list[Any] = [None] * self.size
        on_gpu = near is not None and near.type == "cuda"
        group = self.group
        with self.explaining(place), torch.cuda.device(near) if on_gpu else nullcontext():
            dist.all_gather_object(values, value, group)
        return values

    @contextmanager
    def explaining(self, place: str, advice: str = "") -> Iterator[None]:
        """Say where a collective failed, which the backend's own error does not."""
        group = self.group
        try:
            yield
        except (RuntimeError, ValueError) as error:
            seconds = private.group_timeout(group).total_seconds()
            advice = advice or (_SET_UP_ADVICE if place == _SETTING_UP else _STEP_ADVICE)
            raise RuntimeError(
                f"qatsync: rank {dist.get_rank()} lost the other workers at {place}. One of them "
                f"has died, run out of data, or not come here within {seconds:g} s, the timeout of "
                f"the process group. {advice} The backend says: {error}"
            ) from error

    def _reduce(self, tensor: Tensor, op: str) -> Tensor:
        """A model is often still on the CPU when it is set up, where NCCL cannot reach it."""
        devices = groups.backends(self.group)
        sent = tensor if tensor.device.type in devices else tensor.to(next(iter(devices)))
        with self.explaining(_SETTING_UP):
            dist.all_reduce(sent, getattr(dist.ReduceOp, op), self.group)
        return tensor.copy_(sent)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Workers":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A group cannot leave its process. Only that of all processes can be found again.
        ours, live = self._group, dist.is_available() and dist.is_initialized()
        part = ours is not None and not (live and ours.size() == dist.get_world_size())
        state = {"_lost_group": self._lost_group or part}
        return Workers, (None, self.alone, self.channels, self.values), state
