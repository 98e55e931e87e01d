"""Attaching a plan to a model, and keeping it attached when modules are replaced or copied."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from qatsync import _torch_private as private
from qatsync.planning.plan import ModulePlan, Scope
from qatsync.runtime import graph_modules, methods, state_dict
from qatsync.runtime.methods import Method
from qatsync.runtime.notices import warn_once
from qatsync.runtime.state import MARK, Root, follow_ranges, is_prepared
from qatsync.training import commit


def can_wrap(module: nn.Module) -> bool:
    """Containers such as ModuleList count, since modules can be replaced in them."""
    return not isinstance(module, torch.jit.ScriptModule)


def install(root: Root, module_plan: Mapping[str, ModulePlan]) -> None:
    for name, module in root.named_modules():
        _wrap(module, root, module_plan[name])
    _override(root, root, module_plan[""], private.CONVERT_METHOD, methods.convert)
    _override(root, root, module_plan[""], private.REPLICATE_METHOD, _replicate)
    state_dict.attach(root)
    root._qatsync_registration = _Registration()
    root._qatsync_registration.__setstate__({"root": root})


def _wrap(module: nn.Module, root: Root, module_plan: ModulePlan) -> None:
    if not can_wrap(module):
        return
    for name in ("forward", *{**module_plan.scope.eval.entries, **module_plan.scope.train.entries}):
        if hasattr(type(module), name):
            _override(module, root, module_plan, name, methods.run)
    vars(module)[MARK] = vars(module)["forward"]
    if isinstance(module, torch.fx.GraphModule):
        _override(module, root, module_plan, "__deepcopy__", graph_modules.deep_copy)
        _override(module, root, module_plan, "__reduce_ex__", graph_modules.reduce)
    if isinstance(module, private.BatchNorm):
        _override(module, root, module_plan, "train", methods.train_norm)
        methods.hold_norm(module, root._qatsync.frozen_batch_norm)


def _override(
    module: nn.Module, root: Root, module_plan: ModulePlan, name: str, function: Callable[..., Any]
) -> None:
    vars(module)[name] = Method(function, module, root, module_plan, name, vars(module).get(name))


class _Registration:
    """Registers its model with the process-wide hooks, as does each copy when it is rebuilt."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.root = state["root"]
        commit.watch(self.root)
        _watch_replacements()


@functools.cache
def _watch_replacements() -> None:
    nn.modules.module.register_module_module_registration_hook(_adopt)


def _adopt(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """Give frames to modules that join a prepared model, or their ops would count as the parent's.

    A layer that replaces one, as a new head or a SyncBatchNorm does, takes over its sites.
    """
    if new is None or not is_prepared(parent):
        return
    _, root, outer, *_ = vars(parent)[MARK].args
    old = private.child_module(parent, name)
    if old is not None and is_prepared(old) and not is_prepared(new) and _alike(old, new):
        if methods.WANTED_MODE in vars(old):
            new.training = vars(old)[methods.WANTED_MODE]
        _wrap(new, root, vars(old)[MARK].args[2])
    for path, module in new.named_modules(prefix=f"{outer.name}.{name}".lstrip(".")):
        if not is_prepared(module):
            # A wrapper has the name of what it wraps, but must not be taken for it.
            _wrap(module, root, ModulePlan(f"{path} (new)", Scope()))


def _alike(old: nn.Module, new: nn.Module) -> bool:
    both_norms = isinstance(old, private.BatchNorm) and isinstance(new, private.BatchNorm)
    return both_norms or (next(old.children(), None) is None and next(new.children(), None) is None)


_merging = threading.Lock()


def _replicate(module: nn.Module, root: Root, module_plan: ModulePlan, *_: Any) -> nn.Module:
    """torch.nn.DataParallel's copy of the root, whose methods still point at the original."""
    replica = private.shallow_replica(module)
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
