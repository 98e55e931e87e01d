"""Findings about outputs: where their batch axis is, and whether rows leak into each other."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from qatsync._trees import Path, label
from qatsync.checking.compare import SAMPLE, batch_axes, blocks, differ, output_matches, row_axes
from qatsync.checking.findings import EVERY_WRAPPER, QATSYNC_DP, TORCH_DP, Finding
from qatsync.checking.runs import Experiment, Run
from qatsync.data_parallel import structure
from qatsync.data_parallel.batch_norm import float64_home


def differing(whole: Run, chunks: Sequence[Run]) -> list[Path]:
    rows = [len(run.rows) for run in chunks]
    found = []
    for path, tensor, parts in output_matches(whole, chunks):
        axes = batch_axes(tensor, parts, rows)
        # misplaced_axes reports pairs.
        if len(axes) == 1 and blocks(tensor, parts, axes[0], rows) is None:
            found.append(path)
    return found


def _shows_rows(whole: Run, chunks: Sequence[Run]) -> bool:
    """Whether a leak would show in the output. It does not in a lone loss, or in NaNs."""
    rows = [len(run.rows) for run in chunks]
    return any(
        batch_axes(tensor, parts, rows) and tensor.to_dense().isfinite().any()
        for _, tensor, parts in output_matches(whole, chunks)
    )


def misplaced_axes(whole: Run, chunks: Sequence[Run], dim: int) -> Iterator[Finding]:
    rows = [len(run.rows) for run in chunks]
    for path, tensor, parts in output_matches(whole, chunks):
        if SAMPLE in path or tensor.numel() <= 1:
            continue
        axes = batch_axes(tensor, parts, rows)
        name = f"The {label(path)}, of shape {tuple(tensor.shape)},"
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
        elif (count := blocks(tensor, parts, axes[0], rows) or 1) > 1:
            cause = f"{name} runs through the batch {count} times, but would be joined end to end."
            fix = f"Put the batch first before flattening it, or use {QATSYNC_DP}."
            yield Finding("batch-axis", "", cause, fix, (TORCH_DP,))


def split_runs(experiment: Experiment, chunks: Sequence[Sequence[int]]) -> tuple[Run, list[Run]]:
    whole = experiment.run_whole()
    return whole, [experiment.run(rows, whole) for rows in chunks]


def leaks(experiment: Experiment, whole: Run, chunks: list[Run]) -> Iterator[Finding]:
    shows_rows = _shows_rows(whole, chunks)
    if shows_rows and not differing(whole, chunks):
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
        device = float64_home(experiment.device) if float64 else experiment.device
        traced = replace(experiment, device=device, float64=float64, tracing=True)
        whole, chunks = split_runs(traced, rows)
        if not any(run.error for run in (whole, *chunks)):
            break
    if paths := differing(whole, chunks):
        first = next(_differences(whole, chunks, routes=True), ("", "its output"))
        yield _leak(f"A sample's {label(paths[0])}", *first)
    elif not shows_rows and (inner := next(_differences(whole, chunks, routes=False), None)):
        yield _leak("What is computed for a sample", *inner)
    elif not shows_rows:
        cause = (
            "No output has finite values for each row, so leaks were only looked for in what "
            "the modules pass to each other."
        )
        yield Finding("not-checked", "", cause, "Also return a per-sample tensor, such as logits.")


def _leak(subject: str, author: str, place: str) -> Finding:
    return Finding(
        "sample-leak",
        author,
        f"{subject} depends on the other samples or on its place among them. "
        f"The first difference is in {place}.",
        "Look there for a view or reshape where permute or transpose was meant, a wrong "
        "batch_first, or an operation over the batch axis. If the input's batch is on "
        "another axis, say so with dim.",
        EVERY_WRAPPER,
    )


def _is_random(experiment: Experiment) -> bool:
    first, *others = (structure.tensors(experiment.run_whole(seed).output) for seed in range(3))
    return any(
        a.shape != b.shape or differ(a[None], [b[None]], 0)
        for other in others
        for a, b in zip(first, other, strict=False)
    )


def _differences(whole: Run, chunks: Sequence[Run], routes: bool) -> Iterator[tuple[str, str]]:
    """The modules and places at which the runs differ. Taking another route may count too."""
    rows = [len(run.rows) for run in chunks]
    for event, *others in zip(whole.events, *(run.events for run in chunks), strict=False):
        if any(other[:2] != event[:2] for other in others):
            if routes:
                yield event.author, f"the path it takes to {event.place}"
            return
        for tensor, *parts in zip(event.tensors, *(e.tensors for e in others), strict=False):
            if all(part.dim() == tensor.dim() for part in parts):
                axes = row_axes(tensor, parts, rows)
                if len(axes) == 1 and differ(tensor, parts, axes[0]):
                    yield event.author, event.place
