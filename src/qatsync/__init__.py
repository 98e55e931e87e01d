"""Quantization-aware training of unmodified PyTorch models, on one worker or many."""

from qatsync.export import export, load
from qatsync.model.calibrate import calibrate
from qatsync.model.commit import discard_observations, update_ranges
from qatsync.model.controls import disabled, freeze, ranges, unfreeze
from qatsync.model.prepare import prepare
from qatsync.model.reestimate import reestimate_batch_norm
from qatsync.model.summary import summary
from qatsync.parallel.check import check
from qatsync.parallel.data_parallel import DataParallel
from qatsync.quant.distillation import distillation_loss
from qatsync.quant.formats import Activations, Weights
from qatsync.quant.recipe import Recipe
from qatsync.report import report

__all__ = [
    "Activations",
    "DataParallel",
    "Recipe",
    "Weights",
    "calibrate",
    "check",
    "disabled",
    "discard_observations",
    "distillation_loss",
    "export",
    "freeze",
    "load",
    "prepare",
    "ranges",
    "reestimate_batch_norm",
    "report",
    "summary",
    "unfreeze",
    "update_ranges",
]
