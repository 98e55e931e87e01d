"""Making torch's ``Join`` cover batch norm and the commit, as it does DDP's own collectives."""

import weakref
from typing import Any

from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel

from qatsync import _torch_private as private
from qatsync.distributed import relay
from qatsync.runtime.state import Root
from qatsync.training import agreement


def cover(ddp: DistributedDataParallel, roots: list[Root]) -> None:
    vars(ddp)["join_hook"] = _HookMaker(ddp, roots)


class _HookMaker:
    """Stands for one wrapper's ``join_hook``. A strong reference would keep its buckets alive."""

    def __init__(self, ddp: DistributedDataParallel, roots: list[Root]) -> None:
        self._ddp, self._roots = weakref.ref(ddp), roots

    def __call__(self, **options: Any) -> JoinHook:
        ddp = self._ddp()
        assert ddp is not None
        return _Hook(ddp, self._roots, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _HookMaker, (self._ddp(), self._roots)


class _Hook(JoinHook):
    def __init__(self, ddp: DistributedDataParallel, roots: list[Root], **options: Any) -> None:
        self._inner, self._roots = type(ddp).join_hook(ddp, **options), roots
        self._workers = roots[0]._qatsync.workers
        # Join tells the wrapper whether it is enabled only after it has asked for this hook.
        relay.begin(self._workers, needed=lambda: private.join_shadows(ddp))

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
