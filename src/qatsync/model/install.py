"""Attaching a plan to a model, and keeping it attached when modules are replaced or copied."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from qatsync import _torch_private as private
from qatsync.model import commit, graph_modules, methods, stored
from qatsync.model.methods import Method
from qatsync.model.notices import warn_once
from qatsync.model.plan import Placed, Scope
from qatsync.model.state import MARK, Root, follow_ranges, is_prepared


def can_wrap(module: nn.Module) -> bool:
    """Containers such as ModuleList count, since modules can be replaced in them."""
    return not isinstance(module, torch.jit.ScriptModule)


def install(root: Root, placed: Mapping[str, Placed]) -> None:
    for name, module in root.named_modules():
        _wrap(module, root, placed[name])
    _override(root, root, placed[""], private.CONVERT_METHOD, methods.convert)
    _override(root, root, placed[""], private.REPLICATE_METHOD, _replicate)
    stored.attach(root)
    root._qatsync_registration = _Registration()
    root._qatsync_registration.__setstate__({"root": root})


def _wrap(module: nn.Module, root: Root, placed: Placed) -> None:
    if not can_wrap(module):
        return
    for name in ("forward", *{**placed.scope.eval.entries, **placed.scope.train.entries}):
        if hasattr(type(module), name):
            _override(module, root, placed, name, methods.run)
    vars(module)[MARK] = vars(module)["forward"]
    if isinstance(module, torch.fx.GraphModule):
        _override(module, root, placed, "__deepcopy__", graph_modules.deep_copy)
        _override(module, root, placed, "__reduce_ex__", graph_modules.reduce)
    if isinstance(module, private.BatchNorm):
        _override(module, root, placed, "train", methods.train_norm)
        methods.hold_norm(module, root._qatsync.frozen_batch_norm)


def _override(
    module: nn.Module, root: Root, placed: Placed, name: str, function: Callable[..., Any]
) -> None:
    vars(module)[name] = Method(function, module, root, placed, name, vars(module).get(name))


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
            _wrap(module, root, Placed(f"{path} (new)", Scope()))


def _alike(old: nn.Module, new: nn.Module) -> bool:
    both_norms = isinstance(old, private.BatchNorm) and isinstance(new, private.BatchNorm)
    return both_norms or (next(old.children(), None) is None and next(new.children(), None) is None)


_merging = threading.Lock()


def _replicate(module: nn.Module, root: Root, placed: Placed, *_: Any) -> nn.Module:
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
