"""Keeping running statistics finite, at the price of a few launches for all batch norms together.

torch's kernel moves them whatever the batch, so one overflow would spoil them for good. They are
copied before the first norm runs, and at the end each channel that is not finite is put back.
"""

from typing import Any

import torch
from torch import Tensor

from qatsync import _torch_private as private

Buffers = dict[str, Any]


class StatisticsBackup:
    """For one forward. ``expected`` has the buffers of the norms that ran in the last one."""

    def __init__(self, expected: list[Buffers], like: Tensor) -> None:
        self.asked: list[Buffers] = []
        self._expected, self._like = expected, like
        self._pairs: dict[int, tuple[Tensor, Tensor]] = {}
        self._tensors: list[Tensor] = []
        self._copy: Tensor | None = None

    def covers(self, buffers: Buffers) -> bool:
        """Whether this norm may move its statistics unchecked. Each may do so once."""
        if not self.asked:
            self._take_copy()
        self.asked.append(buffers)
        mean, var = self._pairs.pop(id(buffers), (None, None))
        return mean is buffers["running_mean"] and var is buffers["running_var"]

    def _take_copy(self) -> None:
        dtype, device = self._like.dtype, self._like.device
        for buffers in self._expected:
            mean, var = buffers.get("running_mean"), buffers.get("running_var")
            if (
                type(mean) is type(var) is Tensor
                and mean.dtype == var.dtype == dtype
                and mean.device == var.device == device
                and mean.shape == var.shape
            ):
                self._pairs[id(buffers)] = mean, var
        # Through .data, as torch's kernel moves no version: its backward has saved them.
        self._tensors = [t.data for side in zip(*self._pairs.values(), strict=True) for t in side]
        self._copy = torch.cat(self._tensors).view(2, -1) if self._tensors else None

    def restore(self) -> None:
        if self._copy is not None:
            now = torch.cat(self._tensors).view(2, -1)
            kept = torch.where(now.isfinite().all(0), now, self._copy).view(-1)
            private.copy_each(self._tensors, kept.split([t.numel() for t in self._tensors]))
