"""Looking at a prepared model again, and turning it back into a float one."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch import nn

from qatsync.capture.graph import module_of
from qatsync.ops import adapters
from qatsync.planning.matching import changed_modules, matching_rows
from qatsync.planning.placement import make_plan
from qatsync.planning.plan import Plan
from qatsync.runtime import hugging_face, patching, replanning
from qatsync.runtime.notices import some
from qatsync.runtime.state import MARK, Root, check_idle, is_prepared, only_root, roots
from qatsync.training import agreement, hooks
from qatsync.training.prepare import Model, capture_and_plan, check_model
from qatsync.training.shared_modules import unshared

# A kept range is doubted if the example exceeds it, and the earlier example, by this factor.
_FAR_OUTSIDE = 2.0


def refresh(model: nn.Module, example: Any, *, more_examples: Iterable[Any] = ()) -> list[str]:
    """Plan again after the model's layers have changed: fused, merged, pruned or replaced.

    A site that still sees the same tensor keeps its range, whatever it is called now. The others
    get the example's, and are returned and named in a warning, since they need calibrating. So are
    sites whose kept range the example far exceeds. The recipe, the target and what is frozen stay.
    If this raises, the model is as it was.

    All workers must call it. Make optimizers and wrappers afterwards, as after ``prepare``.

    Args:
        example: As for ``prepare``.
        more_examples: Inputs that take other branches of the model.
    """
    root = only_root(model, "refresh each with its example")
    check_idle(root, "refresh a model")
    with adapters.set_aside(root, root._qatsync.plan.target.holds_graph):
        return _refresh(root, example, more_examples)


def _refresh(root: Root, example: Any, more_examples: Iterable[Any]) -> list[str]:
    state, old = root._qatsync, root._qatsync.plan
    replaced = {name for name, module in root.named_modules() if patching.REPLACED in vars(module)}
    moved = _moved_modules(root)
    with patching.unpatched(root), unshared(root):
        check_model(root, more_examples)
        agreement.check_same_model(root, old.recipe, old.target, state.workers)
        examples = [example, *more_examples]
        plan = capture_and_plan(
            root, examples, old.recipe, old.target.for_model(root), state.workers
        )
    pinned = _still_pinned(old, plan, replaced | moved)
    if pinned or old.factors:
        shapes = {(site.name, site.shape) for site in plan.weights}
        factored = [s.name for s in old.weights if s.factors and (s.name, s.shape) in shapes]
        plan = make_plan(plan.graph, plan.recipe, plan.target, pinned, factored)
    rows = matching_rows(old, plan, replaced, moved)
    uncalibrated = replanning.take_plan(root, plan, rows)
    outgrown = _outgrown(root, old, rows)
    patching.patch(root)
    _warn(root, uncalibrated, outgrown, [e.name for e in old.pinned if e.name not in pinned])
    return uncalibrated + outgrown


def _moved_modules(root: Root) -> set[str]:
    """Those that have the name which another module of the plan had."""
    planned = root._qatsync.plan.modules.keys()
    return {
        name
        for name, module in root.named_modules()
        if is_prepared(module) and name in planned
        if (before := vars(module)[MARK].args[2].name) != name and before in planned
    }


def _outgrown(root: Root, old: Plan, rows: dict[int, int]) -> list[str]:
    """Structure cannot tell a fused norm from a dropped one, or see new values in old weights."""
    if root._qatsync_provisional or root.qatsync_ranges.is_meta:
        return []
    plan, ranges = root._qatsync.plan, root.qatsync_ranges.tolist()
    return [
        site.name
        for site in plan.sites
        if site.row in rows
        if max(map(abs, plan.spans[site.row]))
        > _FAR_OUTSIDE * max(map(abs, (*ranges[site.row], *old.spans[rows[site.row]])))
    ]


def _still_pinned(old: Plan, new: Plan, replaced: set[str]) -> list[str]:
    """A layer that has lost its batch norm has most likely taken it into its weight."""
    changed = changed_modules(old.graph, new.graph, replaced)
    altered = {
        op.weight.name
        for key, op in old.ops.items()
        if op.weight
        and (module_of(key.path) in changed or (op.fold and not new.ops.get(key, op).fold))
    }
    return [name for name in replanning.still_pinned(old, new) if name not in altered]


def _warn(root: Root, uncalibrated: list[str], outgrown: list[str], unpinned: list[str]) -> None:
    if uncalibrated:
        warnings.warn(
            f"qatsync: {len(uncalibrated)} of {len(root._qatsync.plan.sites)} sites see other "
            f"tensors than before, and have only the example's ranges: {some(uncalibrated)}. Run "
            "some batches inside `with qatsync.calibrate(model):`.",
            stacklevel=4,
        )
    if outgrown:
        warnings.warn(
            f"qatsync: the example lies far outside the ranges that {some(outgrown)} kept. Unless "
            "it is unlike your data, they see other values than before: run some batches inside "
            "`with qatsync.calibrate(model):`.",
            stacklevel=4,
        )
    if unpinned:
        warnings.warn(
            f"qatsync: the weights of {some(unpinned)} have changed, so their scales are no longer "
            "pinned, and they are rounded afresh",
            stacklevel=4,
        )


def unprepare(model: Model) -> Model:
    """Make ``model`` the plain float model again, in place, with its present weights.

    Nothing of qatsync stays in it. Batch norm is live and local again. To train on, make a new
    optimizer, and wrap the model anew.
    """
    found = roots(model)
    for root in found:
        check_idle(root, "unprepare a model")
    for root in found:
        patching.unpatch(root)
        hooks.forget(root)
        _remove_state(root)
    return model.apply(hugging_face.hub_kernels_on)


def _remove_state(root: Root) -> None:
    for handle in root._qatsync_handles:
        handle.remove()
    rules = {k: v for k, v in root._merge_rules.items() if not k.startswith("_qatsync")}
    del root._merge_rules, root._syncs_batch_norm
    if rules != getattr(root, "_merge_rules", {}):
        root._merge_rules = rules
    tensors = *root.named_parameters(recurse=False), *root.named_buffers(recurse=False)
    for name in [*dict(tensors), *vars(root)]:
        if name.lstrip("_").startswith("qatsync"):
            delattr(root, name)
