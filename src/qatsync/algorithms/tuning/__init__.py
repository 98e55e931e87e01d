"""``tune``: winning back what rounding loses, without training."""

import warnings
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import nn

from qatsync._random_state import random_state_kept
from qatsync.algorithms.diagnosis import lost_accuracy
from qatsync.algorithms.tuning.batches import split
from qatsync.algorithms.tuning.edits import Edits
from qatsync.algorithms.tuning.judge import Judge
from qatsync.algorithms.tuning.lifting import RUINOUS, Budget
from qatsync.algorithms.tuning.result import Tuning
from qatsync.algorithms.tuning.runs import Runs
from qatsync.algorithms.tuning.steps import Steps
from qatsync.capture.preserve import modes_kept
from qatsync.distributed import shards
from qatsync.runtime.changes import check_layers
from qatsync.runtime.state import Root, check_idle, only_root
from qatsync.training import agreement


def tune(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    compute_budget: float | None = None,
    size_budget: float | None = None,
    float_if_faster: bool = True,
    max_batches: int = 64,
    progress: bool = True,
) -> Tuning:
    """Make a prepared, trained model as accurate as it can be without training, in place.

    It evens out channels, rounds the weights for the inputs that they get, chooses the ranges,
    and lifts the few sites that still hurt. A fifth of the batches is held out,
    and if ``calibrate`` does better on those, the model is only calibrated.

    The weights become their rounded values, so copy a teacher first. Call this in place of
    ``calibrate``, on all workers, and before wrapping the model or making an optimizer. If it
    raises or is interrupted, the model is as it was.

    Args:
        batches: This worker's inputs, without labels, each in the form of ``prepare``'s example.
        compute_budget: The share of the quantized multiply-accumulates that may get wider
            activations or go to float. By default 0.1, or what it takes to mend a ruinous range.
        size_budget: By what share the weights may grow, with the same default.
        float_if_faster: Whether layers that the target runs slower as integers compute in float.
        max_batches: How many to take from all workers together. They are kept in memory.
        progress: Whether to show it on standard error.
    """
    root = only_root(model, "tune each with its own inputs")
    budgets = {"compute_budget": compute_budget, "size_budget": size_budget}
    _check(root, budgets, max_batches, float_if_faster)
    workers, device = root._qatsync.workers, root.qatsync_ranges.device
    devices = {device, *(each.device for each in chain(model.parameters(), model.buffers()))}
    with torch.inference_mode(False):
        tuning, held_out = split(batches, max_batches, workers, device)
        runs = Runs(model, root, tuning, progress)
        before = (edits := Edits(root)).snapshot()
        with (
            random_state_kept(devices, model.modules()),
            modes_kept(model),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
        ):
            try:
                model.eval()
                steps = Steps(runs, edits, Judge(runs, held_out), Budget(*budgets.values()))
                result = steps.run(float_if_faster)
                runs.progress.say(f"the outputs are {result.error:.1%} off the float model's")
                _warn_of_ruin(runs, result)
                return result
            except BaseException:
                runs.reshard()
                before.restore()
                raise
            finally:
                runs.progress.close()


def _warn_of_ruin(runs: Runs, result: Tuning) -> None:
    """A budget may have kept a range that ruins the model. With several workers, export tells."""
    if result.error >= RUINOUS and not runs.workers.together and not shards.has_shards(runs.root):
        for note in lost_accuracy(runs.model, runs.placed(runs.sample(0).call), real_data=True):
            warnings.warn(f"qatsync: {note}", stacklevel=3)


def _check(root: Root, budgets: dict[str, Any], max_batches: int, float_if_faster: bool) -> None:
    for name, share in budgets.items():
        if share is not None and not (isinstance(share, int | float) and share >= 0):
            raise ValueError(f"{name} must be a share from 0 on, such as 0.1, not {share!r}")
    if (budgets["compute_budget"] or 0) > 1:
        raise ValueError("compute_budget is a share, and so at most 1; for 5%, pass 0.05")
    if not isinstance(max_batches, int) or max_batches < 1:
        raise ValueError(f"max_batches must be a whole number from 1, not {max_batches!r}")
    check_idle(root, "tune a model")
    check_layers(root)
    agreement.check_shards_are_synced(root)
    if any(shards.is_sharded(p) and not shards.is_dtensor(p) for p in root.parameters()):
        raise ValueError(
            "tune cannot write to the shards of FSDP1 or ZeRO-3. Tune the model before wrapping "
            "it, or shard it with fully_shard."
        )
    agreement.sync_ranks_once(root)
    options = {**budgets, "max_batches": max_batches, "float_if_faster": float_if_faster}
    facts = [f"{name} {value}" for name, value in options.items()]
    advice = "Give tune the same options on all of them."
    agreement.check_same(facts, "tuning", root, root._qatsync.workers, advice)
    if difference := agreement.unlike_weights(root):
        raise ValueError(
            f"the workers have different weights ({difference}). Give all the same checkpoint "
            "before tune."
        )
