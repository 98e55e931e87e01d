"""One training forward in eager mode on a GPU, where Python takes longer than the kernels.

What holds for all of its layers is looked up once, and what they can share is done once.
"""

import weakref
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from qatsync import _torch_private as private
from qatsync.backends import dispatch
from qatsync.backends.opaque import kernels
from qatsync.formats.reference import Clamp
from qatsync.ops.sites import ActivationSite
from qatsync.runtime import autocast
from qatsync.runtime.lookahead import Lookahead, Schedule
from qatsync.runtime.quantizer import Quantizer
from qatsync.runtime.state import Root
from qatsync.runtime.statistics_backup import Buffers, StatisticsBackup
from qatsync.runtime.weight_cache import cache_of

_DATA_ACCESS = frozenset({Tensor.data.__get__, Tensor.data.__set__})  # type: ignore[attr-defined]

# Every op is watched in the first forwards, and then in one of so many. See unwatched.py.
_WATCHED_FIRST, _WATCHED_ONE_IN = 3, 17


class _Memory(NamedTuple):
    """What a forward leaves for the next. None of it refers to a module."""

    schedule: Schedule | None
    norms: list[Buffers]
    launchers: dict[Any, Any]
    ways: dict[int, Any]  # of the linear layers, by the id of their plans
    forwards: int


_last: weakref.WeakKeyDictionary[Root, _Memory] = weakref.WeakKeyDictionary()


def keeps_saved_tensors(pack: Any) -> Any:
    """Marks a hook on saved tensors that, unlike a checkpoint's, never has them computed again."""
    pack.keeps_saved_tensors = True
    return pack


def is_ordinary() -> bool:
    """Whether gradients are on, and no checkpoint or transform is at work."""
    hooks = private.top_saved_tensors_hooks()
    return (
        torch.is_grad_enabled()
        and (hooks is None or hasattr(hooks[0], "keeps_saved_tensors"))
        and private.forward_grad_enabled()  # it is off inside a reentrant checkpoint
        and not (private.in_functorch_transform() or private.in_dual_level())
    )


class GpuForward:
    @classmethod
    def of(cls, root: Root) -> Self | None:
        """None unless this call of the model is such a forward."""
        ranges = root.qatsync_ranges
        trains = root.training and type(root._qatsync.quantizer) is Quantizer
        suits = trains and ranges.dtype == torch.float32 and dispatch.suits_kernels(ranges)
        if not suits or cache_of(root) is not None:  # a cache would not see statistics move
            return None
        return cls(root) if is_ordinary() and not private.in_backward() else None

    def __init__(self, root: Root) -> None:
        state, ranges = root._qatsync, root.qatsync_ranges
        memory = _last.get(root) or _Memory(None, [], {}, {}, 0)
        schedule, norms, launchers, self.ways, self._number = memory
        self._root, self._device_type = root, ranges.device.type
        self.weights, self.statistics = Lookahead(root, schedule), StatisticsBackup(norms, ranges)
        self.has_own_statistics = not (state.workers.together or state.frozen_batch_norm)
        self.counts: list[Tensor] = []  # of the norms that have run and are yet to count that
        # Norms are folded across modules, and weights rounded ahead must see each write.
        needs_every_op = state.plan.has_norms or schedule is None or bool(schedule.batches)
        is_due = self._number < _WATCHED_FIRST or self._number % _WATCHED_ONE_IN == 0
        self.met_a_norm = False  # perhaps one that the plan lacks, which is synced all the same
        self.watches = needs_every_op or is_due
        pending = None if state.frozen_ranges else root._qatsync_pending
        self.sites = kernels("eager_sites").EagerSites(ranges, pending, launchers)

    def quantize(
        self, site: ActivationSite, x: Tensor, clamp: Clamp | None, in_place: bool
    ) -> Tensor | None:
        """None leaves it to the quantizer."""
        if private.in_functorch_transform() or private.in_dual_level():
            return None
        return self.sites.activation(x, site.row, site.format, clamp, in_place)

    def before_other_op(self, func: Any) -> None:
        """For an op that has no plan, and so may do anything."""
        if self.counts:
            self._count_batches()
        if func in _DATA_ACCESS:
            self.weights.close()  # a write through .data would leave no other trace

    def _count_batches(self) -> None:
        counts, self.counts = self.counts, []
        private.add_to_each(counts, 1)

    def autocast_dtype(self) -> torch.dtype | None:
        return autocast.dtype_on(self._device_type)

    def close(self) -> None:
        if self.counts:
            self._count_batches()
        self.statistics.restore()
        self.weights.close()
        schedule = self.weights.next_schedule()
        number = 0 if self.met_a_norm else self._number + 1
        norms, launchers = self.statistics.asked, self.sites.launchers
        _last[self._root] = _Memory(schedule, norms, launchers, self.ways, number)
