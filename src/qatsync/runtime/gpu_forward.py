"""One training forward in eager mode on a GPU, where Python takes longer than the kernels.

What holds for all of its layers is looked up once, and what they can share is done once.
"""

import weakref
from typing import Any, Self

import torch
from torch import Tensor

from qatsync import _torch_private as private
from qatsync.backends import dispatch
from qatsync.formats.reference import Clamp
from qatsync.ops.sites import ActivationSite
from qatsync.runtime.lookahead import Lookahead, Schedule
from qatsync.runtime.quantizer import Quantizer
from qatsync.runtime.state import Root
from qatsync.runtime.statistics_backup import Buffers, StatisticsBackup

# What each model's last forward did. Neither part refers to a module.
_last: weakref.WeakKeyDictionary[Root, tuple[Schedule, list[Buffers]]] = weakref.WeakKeyDictionary()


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
        return cls(root) if suits and is_ordinary() and not private.in_backward() else None

    def __init__(self, root: Root) -> None:
        state, ranges = root._qatsync, root.qatsync_ranges
        schedule, norms = _last.get(root, (None, []))
        self._root, self._device_type = root, ranges.device.type
        self.weights, self.statistics = Lookahead(root, schedule), StatisticsBackup(norms, ranges)
        self.has_own_statistics = not (state.workers.together or state.frozen_batch_norm)
        pending = None if state.frozen_ranges else root._qatsync_pending
        self._sites = dispatch.SitesOnGpu(ranges, pending)

    def quantize(
        self, site: ActivationSite, x: Tensor, clamp: Clamp | None, in_place: bool
    ) -> Tensor | None:
        """None leaves it to the quantizer."""
        if private.in_functorch_transform() or private.in_dual_level():
            return None
        return self._sites.activation(x, site.row, site.format, clamp, in_place)

    def autocast_dtype(self) -> torch.dtype | None:
        kind = self._device_type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def close(self) -> None:
        self.statistics.restore()
        self.weights.close()
        _last[self._root] = self.weights.next_schedule(), self.statistics.asked
