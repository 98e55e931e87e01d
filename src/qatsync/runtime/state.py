"""The state of a prepared model. All of it is in attributes of the root module."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeGuard

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from qatsync.distributed.workers import Workers
from qatsync.formats.recipe import Recipe
from qatsync.planning.plan import Plan, Shared
from qatsync.runtime.quantizer import Quantizer
from qatsync.runtime.tables import Tables

# On every prepared module: the method that prepare made its forward, even if others wrap it since.
MARK = "_qatsync_forward"
# After the name of a module that has joined the model since.
NEW = " (new)"


@dataclass(frozen=True)
class State(Shared):
    """It is replaced and never changed, so replicas and copies can share it."""

    plan: Plan
    workers: Workers
    given_recipe: Recipe  # what prepare got. The plan's differs once it has been tuned.
    quantizer: Quantizer | None  # None runs the float model
    frozen_ranges: bool = False
    frozen_batch_norm: bool = False

    @property
    def is_tuned(self) -> bool:
        plan = self.plan
        return bool(plan.pinned or plan.factors) or plan.recipe is not self.given_recipe


class Registration(Protocol):
    def before_forward(self) -> None:
        """Called whenever the model, or a part of it, is called from outside."""


class Root(Tables):
    """For type checkers only: the module that was given to ``prepare``."""

    _qatsync: State
    # Buffers that repeat parts of the state, for state dicts.
    qatsync_header: Tensor
    qatsync_frozen: Tensor
    _qatsync_provisional: bool  # no range has been committed; known without asking the device
    _qatsync_loads: int  # state dicts loaded since the workers last compared their models
    _qatsync_met: bool  # whether they ever have
    _qatsync_handles: tuple[RemovableHandle, ...]  # of the state-dict hooks
    _qatsync_registration: Registration
    _qatsync_graphs: Any  # only after use_cuda_graphs


def is_prepared(module: nn.Module) -> bool:
    return MARK in vars(module)


def is_root(module: nn.Module) -> TypeGuard[Root]:
    return "_qatsync" in vars(module)


def root_of(module: nn.Module) -> Root:
    """The prepared model that a prepared module is a part of."""
    return vars(module)[MARK].args[1]


def roots(model: nn.Module) -> list[Root]:
    """The prepared models in ``model``, which may be one itself or any wrapper around some."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not a {type(model).__name__}")
    if is_root(model):
        return [model]
    found: list[Root] = [module for module in model.modules() if is_root(module)]
    if not found and is_prepared(model):
        raise ValueError(
            f"this {type(model).__name__} is only a part of a prepared model, which holds its "
            "ranges. Pass the whole, or a module that holds the whole and calls this part; or "
            "else prepare this part alone."
        )
    if not found:
        raise ValueError(
            f"this {type(model).__name__} is not a prepared model and holds none: "
            "call qatsync.prepare(model, example) first, and pass the model that was prepared"
        )
    return found


def only_root(model: nn.Module, advice: str) -> Root:
    """For what takes one prepared model at a time."""
    root, *others = roots(model)
    if others:
        raise ValueError(f"this model holds several prepared ones; {advice}")
    return root


def change(root: Root, **changes: Any) -> None:
    root._qatsync = replace(root._qatsync, **changes)


@contextmanager
def computing_with(root: Root, quantizer: Quantizer | None) -> Iterator[None]:
    before = root._qatsync.quantizer
    change(root, quantizer=quantizer)
    try:
        yield
    finally:
        change(root, quantizer=before)


def check_idle(root: Root, action: str) -> None:
    """The blocks that swap the quantizer put it back, and rely on the tables until then."""
    if type(root._qatsync.quantizer) is not Quantizer:
        raise RuntimeError(f"cannot {action} inside qatsync.calibrate or qatsync.disabled")
