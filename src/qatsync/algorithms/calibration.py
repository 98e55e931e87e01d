"""Setting ranges from data, without training."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qatsync._trees import all_tensors, tensors_in
from qatsync.algorithms import histogram
from qatsync.algorithms.diagnosis import lost_accuracy
from qatsync.algorithms.samples import first_calls
from qatsync.backends import dispatch, in_parts
from qatsync.capture.preserve import modes_kept
from qatsync.distributed import shards
from qatsync.formats import ranges, reference
from qatsync.formats.reference import Clamp, Norm
from qatsync.ops.sites import ActivationSite, WeightSite
from qatsync.runtime import meta
from qatsync.runtime.changes import check_layers
from qatsync.runtime.notices import some
from qatsync.runtime.quantizer import Context, Quantizer, stored_scales
from qatsync.runtime.state import Root, computing_with, roots
from qatsync.runtime.tables import Tables
from qatsync.training import agreement
from qatsync.training.blocks import block

METHODS = ("minmax", "percentile", "mse")
# Attributes of the root, and not of the watcher, so that DataParallel merges its replicas' copies.
_RULES = {"_qatsync_seen": "max", "_qatsync_counts": "sum", "_qatsync_best_clips": "max"}


class Calibration(Quantizer):
    """The float model, which records whatever would be quantized over a range."""

    quantizes = False

    def enter(self, root: Tables, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # The last row is for the model's inputs, since biases make sites non-zero whatever comes.
        # The compiler cannot follow a walk through attributes.
        walk = tensors_in if torch.compiler.is_compiling() else all_tensors
        for value in walk((args, kwargs)):
            if not value.is_complex():
                dispatch.observe(_as_dense_float(shards.local(value)), root._qatsync_seen, -1)

    def activation(
        self,
        context: Context,
        site: ActivationSite,
        x: Tensor,
        clamp: Clamp | None = None,
        in_place: bool = False,
    ) -> Tensor:
        x, counts = reference.clamped(x, clamp, in_place), context.root._qatsync_counts
        if site.format.dynamic_dims:
            return x
        dispatch.observe(x, context.root._qatsync_seen, site.row)
        if counts.shape[1] == histogram.BINS:
            within = x.clamp(*site.limits).where(x.isfinite(), x)
            counts[site.row] += histogram.count(within).to(counts.device)
        return x

    def weight(
        self,
        context: Context,
        site: WeightSite,
        weight: Tensor,
        bias: Tensor | None,
        norm: Norm | None,
    ) -> tuple[Tensor, Tensor | None]:
        if (
            site.clips
            and not site.pinned
            and weight.numel()
            and stored_scales(context, site, weight)
        ):
            best = context.root._qatsync_best_clips[site.clips.start : site.clips.stop]
            if not best.any():
                best.copy_(in_parts.best_clip(weight, site.format))
        return weight, bias


def _as_dense_float(x: Tensor) -> Tensor:
    if x.is_nested or x.layout != torch.strided:
        x = (x.coalesce() if x.is_sparse else x).values()
    return x if x.is_floating_point() else x.float()


@block
def calibrate(
    model: nn.Module, method: str = "minmax", *, percentile: float = 99.99
) -> Iterator[None]:
    """Replace the ranges by those of the forwards that all workers run inside this block.

    Use it as ``with qatsync.calibrate(model):``, and call the model on real data inside.
    It runs in float, in eval mode and without gradients. If the block raises, nothing changes.
    Learned weight scales start again from those with the least squared error. Then a few samples
    of the first batch run again, with a warning if a range ruins the model.

    Args:
        method: ``"minmax"`` takes the extremes. ``"percentile"`` leaves out the rarest values at
            each end. ``"mse"`` takes the range with the least squared rounding and clamping error.
        percentile: How much ``"percentile"`` keeps at each end.
    """
    if not isinstance(method, str):
        raise TypeError(
            f"method must be a name, not a {type(method).__name__}; calibrate takes no data, so "
            "call the model on it inside the block"
        )
    if method not in METHODS:
        raise ValueError(f"unknown method {method!r}; the methods are {', '.join(METHODS)}")
    if not 50 < percentile <= 100:
        raise ValueError(f"percentile must be above 50 and at most 100, not {percentile}")
    if method != "percentile" and percentile != 99.99:
        warnings.warn(
            f"qatsync: percentile={percentile} has no effect with the method {method!r}; "
            "add method='percentile'",
            stacklevel=4,
        )
    found = roots(model)
    with ExitStack() as stack:
        stack.callback(shards.reshard, model)
        for root in found:
            check_layers(root)
            agreement.check_shards_are_synced(root)
            stack.enter_context(_collecting(root, with_counts=method != "minmax"))
        with modes_kept(model), torch.no_grad(), first_calls(model) as calls:
            model.eval()
            yield
        for root in found:
            _check_workers_agree(root, method, percentile)
        # Before Python 3.12, a comprehension is one more frame between a warning and the caller.
        results = list(map(partial(_chosen_ranges, method=method, percentile=percentile), found))
        for root in found:
            _take_clips(root)
    for root, (new, seen) in zip(found, results, strict=True):
        _replace_ranges(root, new, seen)
    for root, call in calls.items():
        for note in lost_accuracy(root, call, real_data=True):
            warnings.warn(f"qatsync: {note}", stacklevel=4)


@contextmanager
def calibrating(root: Root, method: str) -> Iterator[None]:
    """The core of ``calibrate``, for a caller that sets the modes and has made the checks."""
    with _collecting(root, with_counts=method != "minmax"):
        yield
        new, seen = _chosen_ranges(root, method, 100.0)
        _take_clips(root)
    _replace_ranges(root, new, seen)


def extremes_so_far(root: Root) -> Tensor:
    """Inside calibration, on all workers: the table that ``"minmax"`` would leave."""
    observed = root._qatsync.workers.max_(root._qatsync_seen.clone())
    new, seen = ranges.spans(observed[:-1], root._qatsync_limits)
    return torch.where(seen[:, None], new, root.qatsync_ranges)


def _replace_ranges(root: Root, new: Tensor, seen: Tensor) -> None:
    root.qatsync_updates.masked_fill_(seen, 0)
    ranges.commit(root.qatsync_ranges, root.qatsync_updates, new, seen, root._qatsync_momenta)
    root._qatsync_pending.fill_(ranges.NOTHING)
    root._qatsync_provisional = False


@contextmanager
def _collecting(root: Root, with_counts: bool) -> Iterator[None]:
    if "_qatsync_seen" in vars(root):
        raise RuntimeError("this model is already inside qatsync.calibrate")
    meta.follow_weights(root)
    table, rules = root.qatsync_ranges, root._merge_rules
    root._qatsync_seen = table.new_full((len(table) + 1, 2), ranges.NOTHING)
    bins = histogram.BINS if with_counts else 1
    root._qatsync_counts = table.new_zeros(len(table), bins, dtype=torch.int64)
    clips = root._qatsync.plan.clips
    root._qatsync_best_clips = table.new_zeros(clips[-1].stop if clips else 1)
    root._merge_rules = {**rules, **_RULES}
    try:
        with computing_with(root, Calibration()):
            yield
    finally:
        root._merge_rules = rules
        del root._qatsync_seen, root._qatsync_counts, root._qatsync_best_clips


def _check_workers_agree(root: Root, method: str, percentile: float) -> None:
    agreement.sync_ranks_once(root)
    facts = [f"the method {method!r}", f"the percentile {float(percentile)}"]
    advice = "Give calibrate the same arguments on all of them."
    agreement.check_same(facts, "calibrating", root, root._qatsync.workers, advice)
    if difference := agreement.unlike_weights(root):
        warnings.warn(
            f"qatsync: the workers calibrated different weights ({difference}), so the ranges fit "
            "none of them. Give all the same seed or checkpoint, or wrap the model in "
            "DistributedDataParallel first, and calibrate again.",
            stacklevel=5,
        )


def _take_clips(root: Root) -> None:
    if root._qatsync.plan.clips:
        best = root._qatsync.workers.max_(root._qatsync_best_clips.to(root.qatsync_clips))
        root.qatsync_clips.copy_(torch.where(best > 0, best, root.qatsync_clips))


def _chosen_ranges(root: Root, method: str, percentile: float) -> tuple[Tensor, Tensor]:
    state = root._qatsync
    observed = state.workers.max_(root._qatsync_seen.to(root.qatsync_ranges))
    new, seen = ranges.spans(observed[:-1], root._qatsync_limits)
    _check(root, observed, seen)
    if method == "minmax":
        return new, seen
    counts = state.workers.sum_(root._qatsync_counts.to(new.device)).cpu()
    spans = new.cpu()
    for site, saw_data in zip(state.plan.sites, seen.tolist(), strict=False):
        if saw_data and method == "percentile":
            spans[site.row] = histogram.percentile_range(
                counts[site.row], spans[site.row], percentile
            )
        elif saw_data:
            spans[site.row] = histogram.mse_range(counts[site.row], spans[site.row], site.format)
    return spans.to(new.device), seen


def _check(root: Root, observed: Tensor, seen: Tensor) -> None:
    sites = root._qatsync.plan.sites
    if observed.max() == ranges.NOTHING or (sites and not seen.any()):
        raise RuntimeError(
            "calibration saw no data, so the ranges are unchanged: call the model on some batches "
            "of finite values inside `with qatsync.calibrate(model):`"
        )
    if observed[-1].max() == 0 or (sites and observed[:-1].max() == 0):
        raise RuntimeError(
            "calibration saw only zeros, so the ranges are unchanged: calibrate on real data"
        )
    if missed := [site.name for site, saw in zip(sites, seen.tolist(), strict=False) if not saw]:
        warnings.warn(
            f"qatsync: calibration never reached {len(missed)} of {len(sites)} sites, which keep "
            f"their ranges: {some(missed)}",
            stacklevel=6,
        )
