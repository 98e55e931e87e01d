"""Making torch's ``Join`` cover batch norm and the commit, as it does DDP's own collectives."""

import weakref
from typing import Any

from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel

from qatsync.model import agreement
from qatsync.model.state import Root
from qatsync.parallel.relay import Relay


def cover(ddp: DistributedDataParallel, roots: list[Root]) -> None:
    vars(ddp)["join_hook"] = _HookMaker(ddp, roots)


class _HookMaker:
    """Stands for one wrapper's ``join_hook``. A strong reference would keep its buckets alive."""

    def __init__(self, ddp: DistributedDataParallel, roots: list[Root]) -> None:
        self._ddp, self._roots = weakref.ref(ddp), roots

    def __call__(self, **options: Any) -> JoinHook:
        ddp = self._ddp()
        assert ddp is not None
        return _Hook(type(ddp).join_hook(ddp, **options), self._roots)

    def __reduce__(self) -> tuple[Any, ...]:
        return _HookMaker, (self._ddp(), self._roots)


class _Hook(JoinHook):
    def __init__(self, inner: JoinHook, roots: list[Root]) -> None:
        self._inner, self._roots = inner, roots
        self._relay: Relay | None = Relay(roots[0]._qatsync.workers)
        self._share_relay()

    def main_hook(self) -> None:
        if self._relay is None:
            raise RuntimeError("qatsync: this Join has been used; create a new one for each loop")
        self._relay.stand_by()
        self._inner.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        relay, self._relay = self._relay, None
        self._share_relay()
        if relay is not None:
            relay.finish()
        self._inner.post_hook(is_last_joiner)
        for root in self._roots:
            buffers = agreement.synced_buffers(root)
            agreement.copy_from_leader(buffers, is_last_joiner, root._qatsync.workers)

    def _share_relay(self) -> None:
        for root in self._roots:
            root._qatsync.workers.relay = self._relay
