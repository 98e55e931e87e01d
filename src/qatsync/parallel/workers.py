"""The processes that train one model together."""

from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class Workers:
    """A process group, looked up on use so that it may be created after the model.

    With no group, or with ``alone``, every collective is the identity.
    """

    def __init__(self, group: "dist.ProcessGroup | None" = None, alone: bool = False) -> None:
        self.group = group
        self.alone = alone

    @property
    def active(self) -> bool:
        return not self.alone and dist.is_available() and dist.is_initialized()

    @property
    def size(self) -> int:
        return dist.get_world_size(self.group) if self.active else 1

    def max_(self, tensor: Tensor) -> Tensor:
        if self.active:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return tensor

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.active:
            dist.all_reduce(tensor, dist.ReduceOp.SUM, self.group)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every worker's ``value``, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def __deepcopy__(self, memo: dict[int, Any]) -> "Workers":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A group cannot leave its process.
        return Workers, (None, self.alone)
