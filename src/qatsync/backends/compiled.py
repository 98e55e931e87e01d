"""The sites of one forward under torch.compile, with their small ops done for all at once.

A compiler splits each whole-tensor minimum and maximum in two, and the second halves, with the
update of ``pending``, make three tiny kernels for each site. Here the first halves are spelled out,
so that they fuse with the quantizer, and all second halves are done together when forward ends.
Scales come from one table too, which keeps the graph small.
"""

import math
from typing import Any

import torch
from torch import Tensor

from qatsync._torch_private import run_while_tracing
from qatsync.backends import compiled_kernels, kernel_ops
from qatsync.backends.sums import Inner, Sums
from qatsync.formats.reference import Clamp, memory_order, steps_over
from qatsync.formats.scaled import ActivationFormat

# How many parts a tensor may be split into: enough to fill a GPU, each worth a thread block.
_MOST_PARTS = 1024
_SMALLEST_PART = 512


class CompiledSites:
    def __init__(self) -> None:
        self.by_parts: dict[int, dict[int, tuple[Tensor, Tensor]]] = {}
        self.seen: Tensor | None = None
        # Sites' rows, each with a table of ``kernel_ops.encode``.
        self.encoded: list[tuple[int, Tensor]] = []
        self.sums = Sums()
        self.tables: dict[str, list[Tensor]] = {}

    def steps(self, ranges: Tensor, row: int, fmt: ActivationFormat) -> list[Tensor]:
        """See ``reference.steps_over``."""
        if fmt.number.label not in self.tables:
            self.tables[fmt.number.label] = steps_over(ranges, fmt)
        # Unlike an index, as_strided makes the compiler store the table, and not inline it.
        return [table.as_strided((), (), row) for table in self.tables[fmt.number.label]]

    def observe(self, row: int, x: Tensor) -> None:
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

    def table_for_kernels(self, pending: Tensor | None) -> Tensor | None:
        """Where they record. It is no input of the graph, which a recomputation would need back."""
        if pending is not None and self.seen is None:
            self.seen = torch.full_like(pending, -math.inf)
        return None if pending is None else self.seen

    def quantize(
        self,
        x: Tensor,
        ranges: Tensor,
        pending: Tensor | None,
        row: int,
        grid: list[int],
        clamp: Clamp | None,
        in_place: bool,
    ) -> Tensor:
        """``dispatch.activation`` of a channels-last image, by the kernels."""
        terms, seen = self.sums.take(x), self.table_for_kernels(pending)
        inner = self.sums.take_inner(terms[0], grid)
        args: Any = x, *terms, ranges, seen, row, grid, clamp
        if terms[2] is not None:
            return self._quantize_residual(args, seen, inner, in_place)
        if in_place or clamp is not None:
            y = compiled_kernels.quantized_sum(*args)
            return compiled_kernels.overwritten(x, y) if in_place else y
        before = None if seen is None else seen.clone()
        y = compiled_kernels.quantized_sum(*args)
        self.sums.note_rounded(y, x, terms, row, grid, before)
        return y

    def _quantize_residual(
        self, args: Any, seen: Tensor | None, inner: Inner | None, in_place: bool
    ) -> Tensor:
        observes_alike = inner is not None and (inner[3] is None) == (seen is None)
        site: Any = inner if observes_alike else (None, None, None, None)
        y, twin, *tables = compiled_kernels.quantized_residual(*args, *site)
        if tables:
            self.seen = tables[0]
        y = compiled_kernels.overwritten(args[0], y) if in_place else y
        self.sums.note_twins(y, twin)
        return y

    def record(self, pending: Tensor) -> None:
        for parts, rows in self.by_parts.items():
            sides = torch.cat([side.to(pending) for pair in rows.values() for side in pair])
            _raise_rows(pending, list(rows), sides.view(-1, 2, parts).amax(2))
        for alike in _by_length(self.encoded):
            seen = kernel_ops.extremes_of([table for _, table in alike])
            index = torch.tensor([[row, row] for row, _ in alike], device=pending.device)
            pending.scatter_reduce_(0, index, seen, "amax")  # a site may have run several times
        if self.seen is not None:
            pending.clamp_(min=self.seen)


def _by_length(encoded: list[tuple[int, Tensor]]) -> list[list[tuple[int, Tensor]]]:
    """Lengths that only happen to be equal stay apart, or the graph would hold only for those."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    groups: list[list[tuple[int, Tensor]]] = []
    for row, table in encoded:
        alike = [g for g in groups if statically_known_true(g[0][1].shape[0] == table.shape[0])]
        if alike:
            alike[0].append((row, table))
        else:
            groups.append([(row, table)])
    return groups


def _raise_rows(pending: Tensor, rows: list[int], seen: Tensor) -> None:
    index = torch.tensor(rows, device=pending.device)
    pending[index] = torch.maximum(pending[index], seen)


def _parts(rows: int, width: int) -> int:
    """Only whole rows fuse with a quantizer that adds a bias along them."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    # Asking a size that varies would compile the model again for each answer.
    if not (has_static_value(rows) and has_static_value(width)):
        return 1
    return _largest_divisor(rows, min(_MOST_PARTS, rows * width // _SMALLEST_PART))


@run_while_tracing
def _largest_divisor(number: int, most: int) -> int:
    return next((n for n in range(most, most // 4, -1) if number % n == 0), 1)
