"""Making torch's ``Join`` cover batch norm and the commit, as it does DDP's own collectives."""

import weakref
from functools import partial
from typing import Any

from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel

from qatsync import _torch_private as private
from qatsync.distributed import relay
from qatsync.training import agreement
from qatsync.training.ddp_steps import Steps


def cover(ddp: DistributedDataParallel, steps: Steps) -> None:
    vars(ddp)["join_hook"] = _HookMaker(ddp, steps)


class _HookMaker:
    """Stands for one wrapper's ``join_hook``. A strong reference would keep its buckets alive."""

    def __init__(self, ddp: DistributedDataParallel, steps: Steps) -> None:
        self._ddp, self._steps = weakref.ref(ddp), steps

    def __call__(self, **options: Any) -> JoinHook:
        ddp = self._ddp()
        assert ddp is not None
        return _Hook(ddp, self._steps, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _HookMaker, (self._ddp(), self._steps)


class _Hook(JoinHook):
    def __init__(self, ddp: DistributedDataParallel, steps: Steps, **options: Any) -> None:
        self._inner, self._roots = type(ddp).join_hook(ddp, **options), steps.roots
        self._workers = workers = steps.roots[0]._qatsync.workers
        steps.begin()  # a worker may have no batch at all
        steps.buckets.release()
        if not options.get("divide_by_initial_world_size", True):
            steps.buckets.has_data = partial(relay.has_data, workers)
        else:
            steps.buckets.has_data = None
        # Join tells the wrapper whether it is enabled only after it has asked for this hook.
        relay.begin(workers, needed=lambda: private.join_shadows(ddp))

    def main_hook(self) -> None:
        if (route := relay.current(self._workers)) is None:
            raise RuntimeError("qatsync: this Join has been used; create a new one for each loop")
        route.stand_by()
        self._inner.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        relay.end(self._workers)
        self._inner.post_hook(is_last_joiner)
        for root in self._roots:
            buffers = agreement.state_buffers(root)
            agreement.copy_from_leader(buffers, is_last_joiner, self._workers)
