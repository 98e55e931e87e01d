"""Running a model once for each site and weight, with only that one quantized."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qatsync import _trees as trees
from qatsync._examples import as_call, copied
from qatsync.algorithms import histogram
from qatsync.capture.preserve import untouched
from qatsync.data_parallel.wrappers import unwrap
from qatsync.reporting.probes import Only, Survey, Tally
from qatsync.reporting.result import Report
from qatsync.reporting.row import Row
from qatsync.runtime.quantizer import Quantizer
from qatsync.runtime.state import Root, computing_with, roots
from qatsync.training.controls import summary

_BARS = 48


def report(model: nn.Module, batches: Iterable[Any]) -> Report:
    """Measure each site and weight of a prepared model, and list them worst first.

    The model runs in eval mode, on this worker alone, and is left as it was. It runs over all
    batches once for each row of the report, so a few dozen samples are the right amount.

    Args:
        batches: Inputs without labels, each in the form that ``prepare`` takes as its example.
    """
    model = unwrap(model)
    root, *others = roots(model)
    if others:
        raise ValueError("this model holds several prepared ones; report on each by itself")
    if isinstance(batches, Tensor | Mapping):
        raise TypeError("report takes a list of batches; put this one in a list")
    if not (batches := list(batches)):
        raise ValueError("report got no batches")
    with untouched(model), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        model.eval()
        exact = _first_outputs(model, root, survey := Survey(), batches)

        def error(quantizer: Quantizer) -> float:
            return _relative_error(_outputs(model, root, quantizer, batches), exact)

        tallies = {name: tally for name, tally in survey.tallies.items() if tally.values}
        rows = [_row(name, n, tallies[name], error(Only(name))) for n, name in enumerate(tallies)]
        rows.sort(key=lambda row: (-row.effect, row.snr_db))
        left = summary(root).left_in_float
        return Report(tuple(rows), error(Quantizer()), left, root._qatsync.plan)


def _first_outputs(model: nn.Module, root: Root, survey: Survey, batches: list[Any]) -> list[Any]:
    try:
        outputs = _outputs(model, root, survey, batches)
    except (TypeError, RuntimeError, AttributeError) as error:
        raise ValueError(
            f"a batch does not fit this {type(model).__name__}, which raised "
            f"{type(error).__name__}: {error}\n(Leave the labels out: `[x for x, _ in loader]`.)"
        ) from error
    if not any(tensor.nan_to_num(0, 0, 0).any() for tensors in outputs for tensor in tensors):
        raise ValueError("the model returned no finite, non-zero float to measure an error on")
    return outputs


def _outputs(
    model: nn.Module, root: Root, quantizer: Quantizer, batches: list[Any]
) -> list[list[Tensor]]:
    outputs = []
    with computing_with(root, quantizer), torch.random.fork_rng([]):
        for batch in batches:
            args, kwargs = copied(as_call(batch))
            tensors = trees.tensors(model(*args, **kwargs))
            outputs.append([tensor for tensor in tensors if tensor.is_floating_point()])
    return outputs


def _relative_error(actual: list[list[Tensor]], exact: list[list[Tensor]]) -> float:
    signal = noise = 0.0
    for got, wanted in zip(actual, exact, strict=True):
        for index, tensor in enumerate(wanted):
            # An output of another shape, as a detector may give, counts as wholly wrong.
            fits = len(got) == len(wanted) and got[index].shape == tensor.shape
            finite = tensor.isfinite()
            other = got[index][finite].double().nan_to_num(0, 0, 0) if fits else 0.0
            signal += tensor[finite].double().square().sum().item()
            noise += (tensor[finite].double() - other).square().sum().item()
    return math.sqrt(noise / signal)


def _row(name: str, position: int, tally: Tally, effect: float) -> Row:
    snr = 10 * math.log10(tally.signal / tally.noise) if tally.noise and tally.signal else math.inf
    values, counts = histogram.filled_bins(tally.counts)
    places = (values - tally.low) / ((tally.high - tally.low) or 1.0) * _BARS
    bars = torch.bincount(places.clamp(0, _BARS - 1).long(), counts, _BARS)
    return Row(
        name=name,
        position=position,
        kind=tally.kind,
        bits=tally.bits,
        range=tally.span,
        seen=(tally.low, tally.high),
        snr_db=snr,
        clipped=tally.clipped / tally.values,
        effect=effect,
        histogram=tuple(bars.long().tolist()),
    )
