"""Putting qatsync's methods on a model's modules, keeping them there, and taking them off."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from qatsync import _torch_private as private
from qatsync.capture.preserve import WANTED_MODE
from qatsync.interception.forwards import can_wrap
from qatsync.ops import adapters
from qatsync.planning.plan import ModulePlan, Scope
from qatsync.runtime import (
    adapter_forward,
    changes,
    compiled_blocks,
    graph_modules,
    hugging_face,
    methods,
    repeated_blocks,
)
from qatsync.runtime.block_window import MEMBER
from qatsync.runtime.freezing import hold_norm
from qatsync.runtime.method import Method, methods_of
from qatsync.runtime.notices import warn_once
from qatsync.runtime.state import MARK, NEW, Root, is_prepared, is_root
from qatsync.runtime.tables import follow_ranges

# On a module that has taken the place of one with other weights, until the model is refreshed.
REPLACED = "_qatsync_replaced"


def patch(root: Root) -> None:
    plans = root._qatsync.plan.modules
    for name, module in root.named_modules():
        _wrap(module, root, plans[name])
    _override(root, root, plans[""], private.CONVERT_METHOD, methods.convert)
    _override(root, root, plans[""], private.REPLICATE_METHOD, _replicate)
    if hugging_face.is_pretrained(root):
        for function in hugging_face.save_pretrained, hugging_face.get_output_embeddings:
            _override(root, root, plans[""], function.__name__, function)


def follow_plan(root: Root) -> None:
    """After the model has been given another plan for the same graph."""
    plans = root._qatsync.plan.modules
    for method in methods_of(root):
        method.bind(root, plans.get(method.args[2].name, method.args[2]))


def unpatch(root: Root) -> None:
    for method in methods_of(root):
        module, _, _, name, shadowed = method.args
        attributes = vars(module)
        method.become(shadowed or functools.partial(getattr(type(module), name), module), ())
        for key in [key for key, value in attributes.items() if value is method]:
            attributes[key] = method.func
            if key == MARK or (key == name and shadowed is None):
                del attributes[key]
        if isinstance(module, private.BatchNorm):
            hold_norm(module, False)
            attributes.pop(private.SYNC_NORM_CHECK, None)
        attributes.pop(REPLACED, None)
        attributes.pop(MEMBER, None)
        attributes.pop(adapters.ADOPTED, None)


@contextmanager
def unpatched(root: Root) -> Iterator[None]:
    """Unpatch for good, unless the block raises."""
    found = [(method, method.func, method.args) for method in methods_of(root)]
    before = {args[0]: dict(vars(args[0])) for _, _, args in found}
    unpatch(root)
    try:
        yield
    except BaseException:
        for method, function, args in found:
            method.become(function, args)
        for module, attributes in before.items():
            vars(module).update(attributes)
        raise


def _wrap(module: nn.Module, root: Root, module_plan: ModulePlan) -> None:
    if not can_wrap(module):
        return
    names = module_plan.entry_points
    for name in names:
        if hasattr(type(module), name):
            _override(module, root, module_plan, name, methods.run)
    vars(module)[MARK] = vars(module)["forward"]
    generate = inspect.getattr_static(type(module), "generate", None)
    if inspect.isfunction(generate) and "generate" not in names:
        _override(module, root, module_plan, "generate", methods.generate)
    if module is not root and compiled_blocks.is_block(module):
        _override(module, root, module_plan, "compile", compiled_blocks.compile_block)
    if adapters.is_adapter(module):
        _override(module, root, module_plan, "merge", adapter_forward.merge_apart)
        _override(module, root, module_plan, "unmerge", adapter_forward.rewrite)
    if isinstance(module, torch.fx.GraphModule):
        _override(module, root, module_plan, "__deepcopy__", graph_modules.deep_copy)
        _override(module, root, module_plan, "__reduce_ex__", graph_modules.reduce)
    if isinstance(module, private.BatchNorm):
        _override(module, root, module_plan, "train", methods.train_norm)
        _override(module, root, module_plan, "reset_running_stats", methods.reset_norm)
        hold_norm(module, root._qatsync.frozen_batch_norm)


def _override(
    module: nn.Module, root: Root, module_plan: ModulePlan, name: str, function: Callable[..., Any]
) -> None:
    method = Method(function, module, root, module_plan, name, vars(module).get(name))
    method.bind(root, module_plan)
    vars(module)[name] = method


def adopt(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """Give frames to modules that join a prepared model, or their ops would count as the parent's.

    A layer that replaces one, as a new head or a SyncBatchNorm does, takes over its sites.
    """
    if new is None or not is_prepared(parent):
        return
    _, root, outer, *_ = vars(parent)[MARK].args
    old = private.child_module(parent, name)
    repeated_blocks.forget(parent)
    if not root._qatsync.plan.target.holds_graph:
        adapters.check(new)
    if _joins_its_weight(new):
        return _adopt_adapter(new, root)
    _take_copies(new, root)
    if adapters.holds_copies(new) and old is not None and is_prepared(old):
        _share_plans(old, new, root)
    changes.edited.add(root)
    if old is not None and is_prepared(old) and not is_prepared(new) and _alike(old, new):
        if WANTED_MODE in vars(old):
            new.training = vars(old)[WANTED_MODE]
        _wrap(new, root, vars(old)[MARK].args[2])
    if old is not None and old is not new and not _is_unloaded(old, new):
        _mark_replaced(old, new)
    for path, module in new.named_modules(prefix=f"{outer.name}.{name}".lstrip(".")):
        if not is_prepared(module):
            # A wrapper has the name of what it wraps, but must not be taken for it.
            _wrap(module, root, ModulePlan(path + NEW, Scope()))


def _joins_its_weight(new: nn.Module) -> bool:
    if not adapters.is_adapter(new) or is_prepared(new) or adapters.kept_apart(new):
        return False
    return is_prepared(adapters.inner(new))


def _adopt_adapter(layer: nn.Module, root: Root) -> None:
    """The layer inside keeps its sites, and the adapter's own modules need none."""
    plan = vars(adapters.inner(layer))[MARK].args[2]
    for each in adapters.chain(layer):
        if adapters.ADOPTED not in vars(each):
            _override(each, root, plan, "forward", adapter_forward.run)
            _override(each, root, plan, "merge", adapter_forward.merge)
            _override(each, root, plan, "unmerge", adapter_forward.rewrite)
            vars(each)[adapters.ADOPTED] = True


def _share_plans(prepared: nn.Module, holder: Any, root: Root) -> None:
    """Only one of PEFT's copies of a module was in the model when that was prepared."""
    for twin in (holder.original_module, *holder.modules_to_save.values()):
        for known, module in zip(prepared.modules(), twin.modules(), strict=False):
            if is_prepared(known) and not is_prepared(module):
                _wrap(module, root, vars(known)[MARK].args[2])


def _take_copies(new: nn.Module, root: Root) -> None:
    """A deep copy of a layer has a hidden copy of the whole model, whose ranges nothing moves."""
    modules = list(new.modules())
    if any(map(is_root, modules)):
        return
    for module in filter(is_prepared, modules):
        other = vars(module)[MARK].args[1]
        if other is not root and other._qatsync.plan is root._qatsync.plan:
            changes.abandoned.add(other)
            for method in methods_of(other):
                if method.args[0] is module:
                    method.bind(root, method.args[2])


def _alike(old: nn.Module, new: nn.Module) -> bool:
    both_norms = isinstance(old, private.BatchNorm) and isinstance(new, private.BatchNorm)
    return both_norms or (next(old.children(), None) is None and next(new.children(), None) is None)


def _is_unloaded(old: nn.Module, new: nn.Module) -> bool:
    """PEFT may have taken the adapter apart, so that it cannot even list its parameters."""
    return adapters.is_adapter(old) and adapters.inner(old) is new


def _mark_replaced(old: nn.Module, new: nn.Module) -> None:
    known = {id(parameter) for parameter in old.parameters()}
    for module in new.modules():
        if any(id(parameter) not in known for parameter in module.parameters(recurse=False)):
            vars(module)[REPLACED] = True


_merging = threading.Lock()


def _replicate(module: nn.Module, root: Root, module_plan: ModulePlan, *_: Any) -> nn.Module:
    """torch.nn.DataParallel's copy of the root, whose methods still point at the original."""
    replica: Any = private.shallow_replica(module)
    replica.forward = functools.partial(_run_replica, replica, root)
    return replica


def _run_replica(replica: Root, root: Root, /, *args: Any, **kwargs: Any) -> Any:
    replica.forward = vars(replica)[MARK]
    for module in replica.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, Method):
                vars(module)[name] = Method(value.func, module, replica, *value.args[2:])
        if isinstance(module, private.BatchNorm) and module.training:
            warn_once(
                f"{root._qatsync.plan.token} replicas",
                "torch.nn.DataParallel normalises each device's share of a batch on its own; "
                "use qatsync.DataParallel, or qatsync.freeze(model, ranges=False)",
            )
    follow_ranges(root)
    replica._qatsync_pending = root._qatsync_pending.to(replica.qatsync_ranges, copy=True)
    output = replica.forward(*args, **kwargs)
    with _merging:
        root._qatsync_pending.clamp_(min=replica._qatsync_pending.to(root._qatsync_pending))
    return output
