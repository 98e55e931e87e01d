"""Making an example fit to be split: several rows, and not all the same."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qatsync._examples import as_call
from qatsync.checking.findings import Finding
from qatsync.checking.runs import Experiment
from qatsync.data_parallel import inputs
from qatsync.data_parallel.call import Call, Signature
from qatsync.data_parallel.layouts import Layouts
from qatsync.data_parallel.split import Layout, Share


def set_up(
    model: nn.Module, example: Any, workers: int, dim: int, in_dims: Any, device: torch.device
) -> Experiment:
    signature = Signature(model, in_dims)
    call = Call(signature, *as_call(example), model.training)
    readings = inputs.readings(call.parts, dim)
    if not readings or readings[0].rows == 0:
        raise ValueError(
            f"the example holds no batch: no list, and no tensor with rows on axis {dim}"
        )
    whole = Experiment(model, call, Layout(readings[0].rows, {}), device)
    if len(readings) == 1 and readings[0].rows == 1:
        likeliest = {path: axes[0] for path, axes in readings[0].options.items()}
        layout: Layout | None = Layout(1, {p: a for p, a in likeliest.items() if a is not None})
    else:
        layout = Layouts(lambda subject, message: None).choose(readings, None, whole.works)
    if layout is None:
        require_success(whole.run_whole().error)
        raise ValueError("cannot tell where the example's batch is: say so with dim or in_dims")
    rows = range(layout.rows if layout.rows >= workers else 2 * workers)
    share = Share(sorted(row % layout.rows for row in rows), layout.rows, device)
    args, kwargs = call.part(layout, share)  # a copy
    call, layout = (
        Call(signature, tuple(args), kwargs, model.training),
        Layout(len(rows), layout.axes),
    )
    if _rows_are_equal(call, layout):
        _add_noise(call, layout)
    return replace(whole, call=call, layout=layout)


def require_success(error: Exception | None) -> None:
    if error is not None:
        message = f"the model fails on the whole example: {type(error).__name__}: {error}"
        raise ValueError(message) from error


def _split_tensors(call: Call, layout: Layout) -> Iterator[tuple[Tensor, int]]:
    for path, value, _ in call.parts:
        if isinstance(value, Tensor) and type(layout.axes.get(path)) is int:
            yield value, layout.axes[path]


def _rows_are_equal(call: Call, layout: Layout) -> bool:
    found = list(_split_tensors(call, layout))
    return bool(found) and all(bool((t == t.narrow(axis, 0, 1)).all()) for t, axis in found)


def _add_noise(call: Call, layout: Layout) -> None:
    """Equal rows hide a leak. Only the first tensor changes: the others may be masks."""
    tensor, _ = next(_split_tensors(call, layout))
    if tensor.is_floating_point():
        noise = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0))
        tensor.detach().add_(noise.to(tensor) / 2)


def equal_rows(experiment: Experiment) -> Iterator[Finding]:
    if _rows_are_equal(experiment.call, experiment.layout):
        cause = "The example's rows are all the same, which can hide a leak between them."
        yield Finding("not-checked", "", cause, "Give an example with different rows.")
