"""Setting the ranges of activations from the tuning batches."""

import warnings

import torch
from torch import Tensor

from qatsync.algorithms.calibration import Calibration, calibrating, extremes_so_far
from qatsync.algorithms.tuning.judge import Judge
from qatsync.algorithms.tuning.runs import Runs


def calibrate(runs: Runs, observer: Calibration, method: str, title: str) -> Tensor:
    """Returns the ranges that ``"minmax"`` would have set."""
    with calibrating(runs.root, method):
        runs.over(runs.tuning, observer, title)
        return extremes_so_far(runs.root)


@torch.no_grad()
def choose_ranges(runs: Runs, judge: Judge) -> float:
    """Each range with the least squared error, unless the extremes do better. Returns the error."""
    if not runs.plan.sites:
        return judge.error()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "qatsync: calibration never reached")  # said before
        extremes = calibrate(runs, Calibration(), "mse", "choosing ranges")
    table = runs.root.qatsync_ranges
    narrowed, error = table.clone(), judge.error()
    table.copy_(extremes)
    if (other := judge.error()) >= error:
        table.copy_(narrowed)
    return min(error, other)
