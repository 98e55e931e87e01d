"""Observing under torch.compile.

A compiler splits each whole-tensor minimum and maximum in two, and the second halves, with the
update of ``pending``, make three tiny kernels for each site. Here the first halves are spelled out,
so that they fuse with the quantizer, and all second halves are done together when forward ends.
"""

import math

import torch
from torch import Tensor

from qatsync.quant.reference import memory_order

# How many parts a tensor may be split into: enough to fill a GPU, each worth a thread block.
_PARTS = (1024, 64)
_SMALLEST_PART = 512


class Sightings:
    def __init__(self) -> None:
        self.by_parts: dict[int, dict[int, tuple[Tensor, Tensor]]] = {}

    def add(self, row: int, x: Tensor) -> None:
        if x.numel() == 0:
            return
        parts = _parts(x.numel())
        x = x.detach().permute(memory_order(x)).reshape(parts, -1)
        finite = x.abs() < math.inf
        low, high = (torch.where(finite, side, -math.inf).amax(1) for side in (-x, x))
        rows = self.by_parts.setdefault(parts, {})
        if row in rows:
            low, high = torch.maximum(low, rows[row][0]), torch.maximum(high, rows[row][1])
        rows[row] = low, high

    def record(self, pending: Tensor) -> None:
        for parts, rows in self.by_parts.items():
            sides = torch.cat([side.to(pending) for pair in rows.values() for side in pair])
            index = torch.tensor(list(rows), device=pending.device)
            pending[index] = torch.maximum(pending[index], sides.view(-1, 2, parts).amax(2))


def _parts(size: int) -> int:
    from torch.fx.experimental.symbolic_shapes import statically_known_true as known

    for parts in _PARTS:
        # Asking a size that varies would compile the model again for each answer.
        if known(size % parts == 0) and known(size >= parts * _SMALLEST_PART):
            return parts
    return 1
