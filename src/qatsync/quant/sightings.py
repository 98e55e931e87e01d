"""Observing under torch.compile.

A compiler splits each whole-tensor minimum and maximum in two, and the second halves, with the
update of ``pending``, make three tiny kernels for each site. Here the first halves are spelled out,
so that they fuse with the quantizer, and all second halves are done together when forward ends.
"""

import math

import torch
from torch import Tensor

from qatsync._torch_private import run_while_tracing
from qatsync.quant.reference import memory_order

# How many parts a tensor may be split into: enough to fill a GPU, each worth a thread block.
_FEWEST_PARTS, _MOST_PARTS = 256, 1024
_SMALLEST_PART = 512


class Sightings:
    def __init__(self) -> None:
        self.by_parts: dict[int, dict[int, tuple[Tensor, Tensor]]] = {}

    def add(self, row: int, x: Tensor) -> None:
        if x.numel() == 0:
            return
        x = torch.atleast_1d(x.detach().permute(memory_order(x)))
        parts = _parts(x.numel() // x.shape[-1], x.shape[-1])
        x = x.reshape(parts, -1)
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


def _parts(rows: int, width: int) -> int:
    """Only whole rows fuse with a quantizer that adds a bias along them."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    # Asking a size that varies would compile the model again for each answer.
    if not (has_static_value(rows) and has_static_value(width)):
        return 1
    return _largest_divisor(rows, min(_MOST_PARTS, rows * width // _SMALLEST_PART))


@run_while_tracing
def _largest_divisor(number: int, most: int) -> int:
    return next((n for n in range(most, _FEWEST_PARTS - 1, -1) if number % n == 0), 1)
