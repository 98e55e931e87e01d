"""Comparing a tensor of the whole run with the same tensor of each chunk's run."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from qatsync._trees import Path, is_numeric_array
from qatsync.checking.runs import Run
from qatsync.data_parallel import structure

# A tensor of the whole run, and the same tensor of each chunk's run.
Match = tuple[Path, Tensor, list[Tensor]]
SAMPLE = "[sample]"


def _matches(whole: Any, parts: Sequence[Any], rows: Sequence[int], path: Path) -> Iterator[Match]:
    if isinstance(whole, PackedSequence) and all(isinstance(p, PackedSequence) for p in parts):
        whole, *parts = (pad_packed_sequence(each, True)[0] for each in (whole, *parts))
    if all(map(is_numeric_array, (whole, *parts))):
        whole, *parts = (torch.tensor(array.copy()) for array in (whole, *parts))
    if isinstance(whole, Tensor):
        if all(isinstance(part, Tensor) and part.dim() == whole.dim() for part in parts):
            yield path, whole, list(parts)
        return
    lists = all(isinstance(each, (list, tuple)) for each in (whole, *parts))
    if lists and len(whole) == sum(rows) and list(map(len, parts)) == list(rows):
        # One item for each sample: its tensors are compared as if they had one row.
        items = [item for part in parts for item in part]
        for one, other in zip(structure.tensors(whole), structure.tensors(items), strict=False):
            yield (*path, SAMPLE), one[None], [other[None]]
        return
    for key, value in (structure.children(whole) or {}).items():
        others = [(structure.children(part) or {}).get(key) for part in parts]
        yield from _matches(value, others, rows, (*path, key))


def output_matches(whole: Run, chunks: Sequence[Run]) -> Iterator[Match]:
    rows = [len(run.rows) for run in chunks]
    return _matches(whole.output, [run.output for run in chunks], rows, ("output",))


def _summing_axes(whole: Tensor, parts: Sequence[Tensor]) -> list[int]:
    if len(parts) == 1:
        return [0]
    return [a for a, n in enumerate(whole.shape) if n and n == sum(p.shape[a] for p in parts)]


def row_axes(whole: Tensor, parts: Sequence[Tensor], rows: Sequence[int]) -> list[int]:
    """The batch axes with exactly one entry for each row."""
    return [a for a in _summing_axes(whole, parts) if [p.shape[a] for p in parts] == list(rows)]


def batch_axes(whole: Tensor, parts: Sequence[Tensor], rows: Sequence[int]) -> list[int]:
    return row_axes(whole, parts, rows) or _summing_axes(whole, parts)


def differ(whole: Tensor, parts: Sequence[Tensor], axis: int) -> bool:
    """Beyond rounding, and beyond a thousandth of what sets the rows apart."""
    exact = not (whole.is_floating_point() or whole.is_complex())
    epsilon = 0.0 if exact else max(torch.finfo(whole.dtype).eps, 1e-7)
    whole, *parts = (_finite(tensor) for tensor in (whole, *parts))
    if whole.numel() == 0:
        return False
    spread = (whole - whole.mean(axis, keepdim=True)).abs().max()
    slack = 0.0 if exact else float(1e-3 * spread + min(30 * epsilon, 0.05) * whole.abs().max())
    start = 0
    for part in parts:
        rows = whole.narrow(axis, start, part.shape[axis])
        start += part.shape[axis]
        # A chunk may be padded less than the batch.
        common = tuple(slice(min(sizes)) for sizes in zip(rows.shape, part.shape, strict=True))
        if bool(((rows[common] - part[common]).abs() > slack).any()):
            return True
    return False


def blocks(whole: Tensor, parts: Sequence[Tensor], axis: int, rows: Sequence[int]) -> int | None:
    """How often the axis runs through the rows, or None if the values differ on any reading.

    Once as a rule, and T times if it was flattened from (T, N).
    """
    if not differ(whole, parts, axis):
        return 1
    each = whole.shape[axis] // sum(rows)
    if [part.shape[axis] for part in parts] != [each * n for n in rows]:
        return None
    for count in (n for n in range(2, each + 1) if each % n == 0):
        folded, *others = (t.to_dense().unflatten(axis, (count, -1)) for t in (whole, *parts))
        if not differ(folded, others, axis + 1):
            return count
    return None


def _finite(tensor: Tensor) -> Tensor:
    wide = tensor.to_dense().cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)
    # Masked logits would set the scale for all the others.
    return torch.where(wide.abs() < 1e8, wide, 0)
