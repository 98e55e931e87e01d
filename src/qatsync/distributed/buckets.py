"""Holding DDP's gradient buckets back until batch norm has sent its last message.

NCCL needs all ranks to launch their collectives in one order. DDP launches a bucket as soon as it
is full, and a rank that skips a branch fills it earlier, before another batch norm than the rest.
So while batch norm is live, the buckets wait for the last of them. Little overlap is lost: each
batch norm's message would have to wait for the buckets ahead of it.
"""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from qatsync._torch_private import has_python_reducer

Hook = Callable[[Any, dist.GradBucket], Future[Tensor]]


class Buckets:
    """One wrapper's communication hook. DDP takes only one, so the user's runs inside it."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = weakref.ref(ddp)  # a strong reference would keep its buckets alive
        self._users_hook: tuple[Hook, Any] | None = None
        self._installed = self._refused = False
        self._before_launch: Callable[[], Any] | None = None
        self._held: list[tuple[dist.GradBucket, Future[Tensor]]] = []
        # Set for a Join that averages over the ranks that still have data: is this one of them?
        self.has_data: Callable[[], bool] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Buckets, (self._ddp(),)  # a copy of a wrapper has no communication hook

    @property
    def _wrapper(self) -> DistributedDataParallel:
        ddp = self._ddp()
        assert ddp is not None
        return ddp

    @property
    def has_users_hook(self) -> bool:
        return self._users_hook is not None or self._refused

    def register_comm_hook(self, state: Any, hook: Hook) -> None:
        """Stands for the wrapper's method of this name."""
        if self.has_users_hook:
            raise RuntimeError("register_comm_hook can only be called once")
        if not callable(hook):
            raise TypeError("the communication hook must be callable")
        if has_python_reducer(self._wrapper):
            DistributedDataParallel.register_comm_hook(self._wrapper, state, hook)
        else:
            self._install()
        self._users_hook = hook, state

    def _install(self) -> None:
        if not self._installed:
            DistributedDataParallel.register_comm_hook(self._wrapper, self, _on_bucket)
            self._installed = True

    def hold(self, before_launch: Callable[[], Any]) -> None:
        """From now on, launch the buckets together, straight after ``before_launch()``."""
        ddp = self._wrapper
        # With this option all ranks must skip the same branches, and the last bucket may not come.
        if ddp.skip_all_reduce_unused_params or self._refused or has_python_reducer(ddp):
            return
        try:
            self._install()
            self._before_launch = before_launch
        except RuntimeError:
            self._refused = True
            if ddp.find_unused_parameters:
                warnings.warn(
                    "qatsync: this DistributedDataParallel had a communication hook before "
                    "prepare, so workers that skip different branches may deadlock on NCCL. Call "
                    "prepare before register_comm_hook.",
                    stacklevel=2,
                )

    def release(self) -> None:
        """From now on, launch each bucket when it is full."""
        self._before_launch = None

    def take(self, bucket: dist.GradBucket) -> Future[Tensor]:
        if self._before_launch is None:
            return self._launch(bucket)
        if bucket.index() == 0:
            self._held = []  # of a backward that raised
        if not bucket.is_last():
            device = bucket.buffer().device
            self._held.append((bucket, Future(devices=[] if device.type == "cpu" else [device])))
            return self._held[-1][1]
        held, self._held = self._held, []
        self._before_launch()
        launched = [self._launch(earlier) for earlier, _ in held]
        last = self._launch(bucket)
        for (_, promised), result in zip(held, launched, strict=True):
            promised.set_result(result.wait())  # on a GPU only the stream waits
        return last

    def _launch(self, bucket: dist.GradBucket) -> Future[Tensor]:
        if self._users_hook is not None:
            hook, state = self._users_hook
            return hook(state, bucket)
        group, gradients = self._wrapper.process_group, bucket.buffer()
        if self.has_data is None:
            gradients.div_(group.size())
        else:
            count = torch.full((), int(self.has_data()), device=gradients.device)
            dist.all_reduce(count, group=group)
            gradients.div_(count)
        work = dist.all_reduce(gradients, group=group, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])


def _on_bucket(buckets: Buckets, bucket: dist.GradBucket) -> Future[Tensor]:
    return buckets.take(bucket)
