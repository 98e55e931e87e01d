"""Looking at a prepared model again, and turning it back into a float one."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch import nn

from qatsync.capture.graph import module_of
from qatsync.ops import adapters
from qatsync.planning.matching import changed_modules
from qatsync.planning.placement import make_plan
from qatsync.planning.plan import Plan
from qatsync.runtime import patching, replanning
from qatsync.runtime.notices import some
from qatsync.runtime.state import Root, check_idle, roots
from qatsync.training import agreement, hooks
from qatsync.training.prepare import Model, capture_and_plan, check_model
from qatsync.training.shared_modules import unshared


def refresh(model: nn.Module, example: Any, *, more_examples: Iterable[Any] = ()) -> list[str]:
    """Plan again after the model's layers have changed: fused, merged, pruned or replaced.

    A site that still sees the same tensor keeps its range, whatever it is called now. The others
    get the example's, and are returned and named in a warning, since they need calibrating. The
    recipe, the target and what is frozen stay. If this raises, the model is as it was.

    All workers must call it. Make optimizers and wrappers afterwards, as after ``prepare``.
    """
    root, *others = roots(model)
    if others:
        raise ValueError("this model holds several prepared ones; refresh each with its example")
    check_idle(root, "refresh a model")
    with adapters.set_aside(root):
        return _refresh(root, example, more_examples)


def _refresh(root: Root, example: Any, more_examples: Iterable[Any]) -> list[str]:
    state, old = root._qatsync, root._qatsync.plan
    replaced = {name for name, module in root.named_modules() if patching.REPLACED in vars(module)}
    with patching.unpatched(root), unshared(root):
        check_model(root, more_examples)
        agreement.check_same_model(root, old.recipe, old.target, state.workers)
        examples = [example, *more_examples]
        plan = capture_and_plan(
            root, examples, old.recipe, old.target.for_model(root), state.workers
        )
    pinned = _still_pinned(old, plan, replaced)
    if pinned or old.factors:
        shapes = {(site.name, site.shape) for site in plan.weights}
        factored = [s.name for s in old.weights if s.factors and (s.name, s.shape) in shapes]
        plan = make_plan(plan.graph, plan.recipe, plan.target, pinned, factored)
    uncalibrated = replanning.take_plan(root, plan, replaced)
    patching.patch(root)
    _warn(root, uncalibrated, [each.name for each in old.pinned if each.name not in pinned])
    return uncalibrated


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


def _warn(root: Root, uncalibrated: list[str], unpinned: list[str]) -> None:
    if uncalibrated:
        warnings.warn(
            f"qatsync: {len(uncalibrated)} of {len(root._qatsync.plan.sites)} sites see other "
            f"tensors than before, and have only the example's ranges: {some(uncalibrated)}. Run "
            "some batches inside `with qatsync.calibrate(model):`.",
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
    return model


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
