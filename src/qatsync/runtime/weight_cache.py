"""Rounding each weight once, inside ``qatsync.cached``.

Nothing is kept outside such a block, since a write through ``.data`` leaves no trace.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from qatsync import _torch_private as private
from qatsync.distributed.shards import has_shards
from qatsync.runtime.autocast import modes_for

T = TypeVar("T")


class _Entry(NamedTuple):
    stamp: Hashable
    value: Any
    others: Sequence[Tensor]  # while these live, no other tensor can have one of their addresses


class WeightCache:
    """An entry goes with its parameter, as one that is offloaded does after each forward."""

    def __init__(self) -> None:
        self._entries = WeakIdKeyDictionary()
        # For cached_calls.py: the model's state, its forwards since, and what runs each module.
        self.state: object = None
        self.forwards = 0
        self.calls: dict[nn.Module, Callable[..., Any] | None] = {}

    def clear(self) -> None:
        self.calls = {}
        for entries in self._entries.values():
            entries.clear()  # the hooks on their tensors refer back to them

    def get(self, key: str, weight: Tensor, others: list[Any], compute: Callable[[], T]) -> T:
        """``compute()``, which depends on ``weight`` and ``others``, unless its result is known."""
        parameter = private.base_of(weight)
        if type(parameter) is not nn.Parameter:  # forward has computed it
            return compute()
        entries = self._entries.get(parameter)
        if entries is None:
            entries = self._entries[parameter] = {}
        place = key, weight.storage_offset()
        has_grad = torch.is_grad_enabled()
        if has_grad and (private.top_saved_tensors_hooks() or private.in_backward()):
            entries.pop(place, None)
            return compute()  # a checkpoint must save the same tensors both times
        modes = modes_for(weight), torch.is_inference_mode_enabled()
        stamp = modes, [_state(each) for each in (weight, *others)]
        entry = entries.get(place)
        if entry is None or entry.stamp != stamp:
            entry = entries[place] = _Entry(stamp, compute(), others)  # type: ignore[arg-type]
            if has_grad:
                _forget_after_backward(entries, place, [weight, *others])
        return entry.value


def _state(x: Any) -> Hashable:
    if not isinstance(x, Tensor):
        return x
    return x.data_ptr(), private.tensor_version(x), x.shape, x.stride(), x.requires_grad


def _forget_after_backward(entries: dict[Any, _Entry], place: Any, given: list[Any]) -> None:
    """A backward frees what autograd has saved of the rounding."""

    def forget(_: Tensor) -> None:
        entries.pop(place, None)

    for result in private.tree_leaves(entries[place].value):
        if result is not None and result.requires_grad and all(result is not x for x in given):
            result.register_hook(forget)


_caches: ContextVar[Mapping[nn.Module, WeightCache] | None] = ContextVar("caches", default=None)


def cache_of(root: nn.Module) -> WeightCache | None:
    if torch.compiler.is_compiling() or (caches := _caches.get()) is None:
        return None
    return None if private.in_functorch_transform() else caches.get(root)


def forget_rounded(root: nn.Module) -> None:
    """For writes that move no version: through ``.data``, fused, or to inference tensors."""
    if (cache := cache_of(root)) is not None:
        cache.clear()


@contextmanager
def caching(roots: Sequence[nn.Module]) -> Iterator[None]:
    """Sharded models are left out: no worker may have room for all of their weights."""
    whole = [root for root in roots if not (private.is_fsdp_managed(root) or has_shards(root))]
    outer = _caches.get() or {}
    own = {root: WeightCache() for root in whole if root not in outer}
    caches = {**outer, **own}
    token = _caches.set(caches)
    try:
        yield
    finally:
        _caches.reset(token)
        for cache in own.values():
            cache.clear()
        caches.clear()  # a task that began in the block still has the variable's value
