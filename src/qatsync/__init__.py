"""Quantization-aware training of unmodified PyTorch models, on one worker or many."""

from qatsync.algorithms.calibration import calibrate
from qatsync.algorithms.distillation import distillation_loss
from qatsync.algorithms.reestimate import reestimate_batch_norm
from qatsync.algorithms.tuning import tune
from qatsync.checking import check
from qatsync.data_parallel import DataParallel
from qatsync.exporters import export, load
from qatsync.formats.recipe import Recipe
from qatsync.formats.specs import Activations, Weights
from qatsync.reporting import benchmark, report
from qatsync.runtime import graph_starts as _graph_starts
from qatsync.runtime.weights import quantized_weights
from qatsync.training.commit import discard_observations, update_ranges
from qatsync.training.controls import cached, disabled, freeze, ranges, summary, unfreeze
from qatsync.training.cuda_graphs import use_cuda_graphs
from qatsync.training.prepare import prepare
from qatsync.training.refresh import refresh, unprepare

_graph_starts.start_no_graphs_in_helpers()

__all__ = [
    "Activations",
    "DataParallel",
    "Recipe",
    "Weights",
    "benchmark",
    "cached",
    "calibrate",
    "check",
    "disabled",
    "discard_observations",
    "distillation_loss",
    "export",
    "freeze",
    "load",
    "prepare",
    "quantized_weights",
    "ranges",
    "reestimate_batch_norm",
    "refresh",
    "report",
    "summary",
    "tune",
    "unfreeze",
    "unprepare",
    "update_ranges",
    "use_cuda_graphs",
]
