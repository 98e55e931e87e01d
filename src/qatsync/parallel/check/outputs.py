"""Findings about outputs: where their batch axis is, and whether rows leak into each other."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from qatsync.parallel.check.findings import EVERY_WRAPPER, QATSYNC_DP, TORCH_DP, Finding
from qatsync.parallel.check.runs import Experiment, Run
from qatsync.parallel.data_parallel import trees
from qatsync.parallel.data_parallel.trees import Path

# A tensor of the whole run, and the same tensor of each chunk's run.
Match = tuple[Path, Tensor, list[Tensor]]
_SAMPLE = "[sample]"


def _matches(whole: Any, parts: Sequence[Any], rows: Sequence[int], path: Path) -> Iterator[Match]:
    if isinstance(whole, PackedSequence) and all(isinstance(p, PackedSequence) for p in parts):
        whole, *parts = (pad_packed_sequence(each, True)[0] for each in (whole, *parts))
    if isinstance(whole, Tensor):
        if all(isinstance(part, Tensor) and part.dim() == whole.dim() for part in parts):
            yield path, whole, list(parts)
        return
    lists = all(isinstance(each, (list, tuple)) for each in (whole, *parts))
    if lists and len(whole) == sum(rows) and list(map(len, parts)) == list(rows):
        # One item for each sample: its tensors are compared as if they had one row.
        items = [item for part in parts for item in part]
        for one, other in zip(trees.tensors(whole), trees.tensors(items), strict=False):
            yield (*path, _SAMPLE), one[None], [other[None]]
        return
    for key, value in (trees.children(whole) or {}).items():
        others = [(trees.children(part) or {}).get(key) for part in parts]
        yield from _matches(value, others, rows, (*path, key))


def _output_matches(whole: Run, chunks: Sequence[Run]) -> Iterator[Match]:
    rows = [len(run.rows) for run in chunks]
    return _matches(whole.output, [run.output for run in chunks], rows, ("output",))


def _batch_axes(whole: Tensor, parts: Sequence[Tensor]) -> list[int]:
    if len(parts) == 1:
        return [0]
    return [a for a, n in enumerate(whole.shape) if n and n == sum(p.shape[a] for p in parts)]


def _row_axes(whole: Tensor, parts: Sequence[Tensor], rows: Sequence[int]) -> list[int]:
    """The batch axes with exactly one entry for each row."""
    return [a for a in _batch_axes(whole, parts) if [p.shape[a] for p in parts] == list(rows)]


def _differ(whole: Tensor, parts: Sequence[Tensor], axis: int) -> bool:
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


def _finite(tensor: Tensor) -> Tensor:
    wide = tensor.to_dense().cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)
    # Masked logits would set the scale for all the others.
    return torch.where(wide.abs() < 1e8, wide, 0)


def differing(whole: Run, chunks: Sequence[Run]) -> list[Path]:
    rows = [len(run.rows) for run in chunks]
    found = []
    for path, tensor, parts in _output_matches(whole, chunks):
        axes = _row_axes(tensor, parts, rows) or _batch_axes(tensor, parts)
        if len(axes) == 1 and _differ(tensor, parts, axes[0]):  # misplaced_axes reports pairs
            found.append(path)
    return found


def misplaced_axes(whole: Run, chunks: Sequence[Run], dim: int) -> Iterator[Finding]:
    rows = [len(run.rows) for run in chunks]
    for path, tensor, parts in _output_matches(whole, chunks):
        if _SAMPLE in path or tensor.numel() <= 1:
            continue
        axes = _row_axes(tensor, parts, rows) or _batch_axes(tensor, parts)
        name = f"The {trees.label(path)}, of shape {tuple(tensor.shape)},"
        if len(axes) > 1:
            cause = f"{name} has the batch on axes {axes}, and no worker sees all the pairs."
            fix = "Return the per-sample values, and relate them after gathering."
            yield Finding("sample-leak", "", cause, fix, EVERY_WRAPPER)
        elif not axes:
            cause = f"{name} has no batch axis, but the workers' values would be concatenated."
            fix = f'Compute it outside, or give {QATSYNC_DP} None, "mean" or "sum" in out_dims.'
            yield Finding("batch-axis", "", cause, fix, (TORCH_DP,))
        elif axes != [dim % tensor.dim()]:
            cause = f"{name} has its batch on axis {axes[0]}, but would be joined along {dim}."
            fix = f"Move the batch to axis {dim} before returning it, or use {QATSYNC_DP}."
            yield Finding("batch-axis", "", cause, fix, (TORCH_DP,))


def split_runs(experiment: Experiment, chunks: Sequence[Sequence[int]]) -> tuple[Run, list[Run]]:
    whole = experiment.run_whole()
    return whole, [experiment.run(rows, whole) for rows in chunks]


def leaks(experiment: Experiment, whole: Run, chunks: list[Run]) -> Iterator[Finding]:
    if not differing(whole, chunks):
        return
    # Rule out chance, then rounding, which a quantizer or an argmax can blow up.
    if _is_random(experiment):
        experiment = replace(experiment, evaluating=True)
        mode = "its current" if not _is_random(experiment) else "any"
        cause = f"The output is random in {mode} mode, so that was not checked for leaks."
        yield Finding("not-checked", "", cause, "Check it with the randomness turned off.")
        if mode == "any":
            return
    rows = [run.rows for run in chunks]
    for float64 in (True, False):
        whole, chunks = split_runs(replace(experiment, float64=float64, tracing=True), rows)
        if not any(run.error for run in (whole, *chunks)):
            break
    if paths := differing(whole, chunks):
        author, place = _first_difference(whole, chunks)
        yield Finding(
            "sample-leak",
            author,
            f"A sample's {trees.label(paths[0])} depends on the other samples or on its place "
            f"among them. The first difference is in {place}.",
            "Look there for a view or reshape where permute or transpose was meant, a wrong "
            "batch_first, or an operation over the batch axis. If the input's batch is on "
            "another axis, say so with dim.",
            EVERY_WRAPPER,
        )


def _is_random(experiment: Experiment) -> bool:
    first, *others = (trees.tensors(experiment.run_whole(seed).output) for seed in range(3))
    return any(
        a.shape != b.shape or _differ(a[None], [b[None]], 0)
        for other in others
        for a, b in zip(first, other, strict=False)
    )


def _first_difference(whole: Run, chunks: Sequence[Run]) -> tuple[str, str]:
    rows = [len(run.rows) for run in chunks]
    for event, *others in zip(whole.events, *(run.events for run in chunks), strict=False):
        if any(other[:2] != event[:2] for other in others):
            return event.author, f"the path it takes to {event.place}"
        for tensor, *parts in zip(event.tensors, *(e.tensors for e in others), strict=False):
            if all(part.dim() == tensor.dim() for part in parts):
                axes = _row_axes(tensor, parts, rows)
                if len(axes) == 1 and _differ(tensor, parts, axes[0]):
                    return event.author, event.place
    return "", "its output"
