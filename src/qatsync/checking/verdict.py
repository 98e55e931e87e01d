"""The check itself: run a model whole and in chunks, and compare."""

import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from qatsync.checking import outputs, state
from qatsync.checking.example import equal_rows, require_success, set_up
from qatsync.checking.findings import EVERY_WRAPPER, Finding, Result
from qatsync.checking.runs import Experiment
from qatsync.data_parallel.rules import validate
from qatsync.data_parallel.split import SAMPLES, shares
from qatsync.data_parallel.structure import AUTO
from qatsync.data_parallel.wrappers import layers


def check(
    model: nn.Module, example: Any, workers: int = 2, *, dim: int | None = None, in_dims: Any = None
) -> Result:
    """Say whether a model survives having its batch split over several workers.

    Only copies of the model run, in the mode that it is in, so the model and the random state
    stay as they are.

    Args:
        model: Any model, bare or inside DDP, either DataParallel or ``torch.compile``.
        example: A tuple of arguments, a dict of keyword arguments, or else the one argument.
        workers: Into how many chunks to split it.
        dim: The batch axis of the first tensor argument. The default is the wrapper's, or 0.
        in_dims: As for ``qatsync.DataParallel``.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"check takes an nn.Module, not a {type(model).__name__}")
    if type(workers) is not int or workers < 2:
        raise ValueError(f"workers must be 2 or more, not {workers!r}")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ValueError("cannot see inside TorchScript: check the model that it was made from")
    if dim is not None and type(dim) is not int:
        raise TypeError(f"dim is an axis, not {dim!r}")
    model, dim, in_dims = _unwrap(model, dim, in_dims)
    validate(in_dims, (None, AUTO, SAMPLES), "in_dims")
    home = _home(model)
    findings = list(state.misplaced(model, home))
    if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        cause = "Some tensors are on the meta device, so the model was not run."
        skipped = Finding("not-checked", "", cause, "Load its weights first.")
        return Result([*findings, *state.shapeless(model, None), skipped])
    # They would be about the copies, many times over.
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
        experiment = set_up(model, example, workers, dim, in_dims, home)
        findings += _run(experiment, workers, dim)
    return Result(sorted(findings, key=lambda finding: not finding.breaks))


def _run(experiment: Experiment, workers: int, dim: int) -> Iterator[Finding]:
    rows = [share.rows for share in shares(experiment.layout.rows, [experiment.device] * workers)]
    whole, chunks = outputs.split_runs(experiment, rows)
    require_success(whole.error)
    yield from state.shapeless(experiment.model, whole.model)
    if failed := next((run for run in chunks if run.error is not None), None):
        yield Finding(
            "split-fails",
            failed.stack[-1] if failed.stack else "",
            f"It runs on {len(whole.rows)} rows but fails on {len(failed.rows)} of them, with "
            f"{experiment.layout.describe()}: {type(failed.error).__name__}: {failed.error}",
            "Take the batch size from the input. If the arguments were split wrongly, say how "
            "with dim or in_dims.",
            EVERY_WRAPPER,
        )
    else:
        yield from outputs.leaks(experiment, whole, chunks)
        yield from outputs.misplaced_axes(whole, chunks, dim)
        yield from state.written(experiment, whole, chunks)
        yield from state.unsynced_batch_norm(experiment.model, chunks)
        yield from equal_rows(experiment)
    if experiment.model.training:  # in eval mode, auxiliary heads are meant to be idle
        yield from state.unused_parameters(experiment)


def _unwrap(model: nn.Module, dim: int | None, in_dims: Any) -> tuple[nn.Module, int, Any]:
    *wrappers, model = layers(model)
    for settings in map(vars, wrappers):
        dim = settings.get("dim") if dim is None else dim
        in_dims = settings.get("in_dims") if in_dims is None else in_dims
    return model, dim or 0, in_dims


def _home(model: nn.Module) -> torch.device:
    """The device of most parameters."""
    devices = Counter(tensor.device for tensor in [*model.parameters()] or model.buffers())
    return devices.most_common(1)[0][0] if devices else torch.device("cpu")
