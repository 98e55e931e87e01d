"""Running a model once for each site and weight, with only that one quantized."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qatsync._examples import as_call
from qatsync.algorithms import histogram
from qatsync.algorithms.fixed_arithmetic import fixed_layers
from qatsync.algorithms.trials import Only, Trials, does_not_fit
from qatsync.data_parallel.wrappers import unwrap
from qatsync.reporting.probes import Survey, Tally
from qatsync.reporting.result import Report
from qatsync.reporting.row import Row
from qatsync.runtime.quantizer import Quantizer
from qatsync.runtime.state import Root, only_root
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
    root = only_root(model, "report on each by itself")
    if isinstance(batches, Tensor | Mapping):
        raise TypeError("report takes a list of batches; put this one in a list")
    if not (batches := list(batches)):
        raise ValueError("report got no batches")
    trials = _first_run(model, root, batches, survey := Survey())
    tallies = {name: tally for name, tally in survey.tallies.items() if tally.values}
    rows = [
        _row(name, position, tally, trials.error(Only([name])).size)
        for position, (name, tally) in enumerate(tallies.items())
    ]
    rows.sort(key=lambda row: (-row.effect, row.snr_db))
    error, left = trials.error(Quantizer()), summary(root).left_in_float
    fixed = tuple(fixed_layers(root))
    return Report(tuple(rows), error.size, left, root._qatsync.plan, error.where, fixed)


def _first_run(model: nn.Module, root: Root, batches: list[Any], survey: Survey) -> Trials:
    try:
        trials = Trials(model, root, list(map(as_call, batches)), survey)
    except (TypeError, RuntimeError, AttributeError) as error:
        raise does_not_fit(model, error) from error
    if not any(x.nan_to_num(0, 0, 0).any() for outputs in trials.exact for x in outputs.values()):
        raise ValueError("the model returned no finite, non-zero float to measure an error on")
    return trials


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
