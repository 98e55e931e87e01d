"""Modules without state that other models use too, as with a class's ``default_act = nn.SiLU()``.

Preparing changes a module's instance, so the model gets its own copy of each such module.
"""

import copy
import gc
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from qatsync import _torch_private as private
from qatsync.capture.survey import module_info
from qatsync.interception.forwards import can_wrap
from qatsync.runtime.method import Method
from qatsync.runtime.state import is_prepared


@contextmanager
def unshared(model: nn.Module) -> Iterator[None]:
    """Put the copies in for good, unless the block raises."""
    copies = {module: _own_copy(module) for module in _shared(model)}
    places = [
        (children, name, child)
        for children in map(_children, model.modules())
        for name, child in children.items()
        if child in copies
    ]
    for children, name, child in places:
        children[name] = copies[child]
    try:
        yield
    except BaseException:
        for children, name, child in places:
            children[name] = child
        raise


def _children(module: nn.Module) -> dict[str, Any]:
    return private.module_tables(module)[2] if can_wrap(module) else {}


def _own_copy(module: nn.Module) -> nn.Module:
    """Its hooks stay those of the original, whose handles so keep working."""
    twin = copy.copy(module)
    attributes = vars(twin)
    for name in [name for name, value in attributes.items() if isinstance(value, Method)]:
        del attributes[name]
    children = {
        name: None if child is None else _own_copy(child)
        for name, child in _children(module).items()
    }
    attributes[private.MODULE_TABLES[2]] = children
    return twin


def _shared(model: nn.Module) -> list[nn.Module]:
    suspects = {id(module): module for module in _held_elsewhere(model)}
    if not suspects:
        return []
    own = {id(each) for each in (*model.modules(), *model.parameters())}
    held = {id(m) for holder in gc.get_objects() for m in _lent_by(holder, suspects, own)}
    return [module for key, module in suspects.items() if key in held or is_prepared(module)]


def _held_elsewhere(model: nn.Module) -> list[nn.Module]:
    """By reference counts, which mostly saves the tenth of a second to visit all objects."""
    uses = Counter(child for module in model.modules() for child in _children(module).values())
    uses[nn.Identity()] = 0  # shows how many references the counting itself makes
    extra = [sys.getrefcount(module) - count for module, count in list(uses.items())]
    return [
        module
        for module, count in zip(uses, extra, strict=True)
        if count > extra[-1]
        and module is not None
        and can_wrap(module)
        and not module_info(module).has_state
    ]


def _lent_by(holder: Any, suspects: dict[int, nn.Module], own: set[int]) -> Iterable[Any]:
    """What a class, a function's defaults, a Python module or another model holds."""
    kind = type(holder)
    if kind is FunctionType:
        return *(holder.__defaults__ or ()), *(holder.__kwdefaults__ or {}).values()
    if issubclass(kind, type):
        return vars(holder).values()
    if kind is ModuleType:
        # A script may keep a dropout to change its rate, or a probe to read what it stored.
        return [value for value in vars(holder).values() if _is_stock_function(value)]
    if issubclass(kind, nn.Module) and id(holder) not in own:
        children = list(vars(holder).get(private.MODULE_TABLES[2], {}).values())
        # A wrapper around some of this model's layers is no other model.
        if any(id(child) in suspects for child in children) and own.isdisjoint(
            map(id, holder.parameters())
        ):
            return children
    return ()


def _is_stock_function(value: Any) -> bool:
    return getattr(type(value), "__module__", None) == nn.ReLU.__module__
