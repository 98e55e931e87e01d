"""State that a model keeps beyond its modules' attributes: in helper objects, and in closures."""

import functools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from qatsync._trees import is_record, tensors_within
from qatsync.capture.preserve import put_back

# These keep the walk out of the data sets and loggers that a model's trainer leads to.
_DEEPEST = 5
_LONGEST = 4096
_NOT_THE_MODELS = sys.stdlib_module_names - {"__main__"} | {"qatsync", "torch"}
_MUTABLE = (list, dict, set, deque, CellType)


class HeldState:
    """A record of that state, which can be put back any number of times.

    What only a function leads to, such as the dict that a hook fills, may not be the model's. It is
    put back only if it holds tensors, since a trace would leave some there that have no values.
    """

    def __init__(self, model: nn.Module, in_use: Callable[[Tensor], Tensor]) -> None:
        self._containers: list[tuple[Any, list[Any], bool]] = []
        self._tensors: list[tuple[Tensor, Tensor]] = []
        for value, is_own in _reachable(model):
            if isinstance(value, _MUTABLE):
                self._containers.append((value, _contents(value), is_own))
            elif isinstance(value, Tensor) and not value.is_meta:
                tensor = in_use(value)
                if tensor.layout == torch.strided and not isinstance(tensor, nn.Parameter):
                    self._tensors.append((tensor, tensor.detach().clone()))

    def restore(self) -> None:
        for container, before, is_own in self._containers:
            now = _contents(container)
            changed = list(map(id, now)) != list(map(id, before))
            if changed and (is_own or tensors_within([now, before])):
                _refill(container, before)
        put_back(self._tensors)


@contextmanager
def held_state_kept(model: nn.Module) -> Iterator[None]:
    held = HeldState(model, lambda tensor: tensor)
    try:
        yield
    finally:
        held.restore()


def _reachable(model: nn.Module) -> Iterator[tuple[Any, bool]]:
    """Each object near the modules, and whether attributes alone lead to it."""
    attributes = [value for module in model.modules() for value in vars(module).values()]
    # capture.preserve looks after the modules' own tensors.
    own = (*model.parameters(), *model.buffers(), *(v for v in attributes if isinstance(v, Tensor)))
    seen = {id(tensor): tensor for tensor in own}
    waiting = deque((value, True, 1) for value in attributes)
    while waiting:
        value, is_own, depth = waiting.popleft()
        if id(value) in seen or (isinstance(value, _MUTABLE[:-1]) and len(value) > _LONGEST):
            continue
        seen[id(value)] = value
        yield value, is_own
        if depth < _DEEPEST:
            is_own &= not isinstance(value, FunctionType)
            waiting.extend((each, is_own, depth + 1) for each in _neighbours(value))


def _neighbours(value: Any) -> list[Any]:
    if isinstance(value, (*_MUTABLE, tuple)):
        return _contents(value)
    if isinstance(value, FunctionType):
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        is_users = _package(value) not in _NOT_THE_MODELS
        shared = [each for each in named if is_users and isinstance(each, (*_MUTABLE, Tensor))]
        return [*(value.__closure__ or ()), *(value.__defaults__ or ()), *shared]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if type(value) is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    is_helper = isinstance(value, SimpleNamespace) or _package(type(value)) not in _NOT_THE_MODELS
    return [vars(value)] if is_helper and is_record(value) else []


def _package(definition: Any) -> str:
    return str(definition.__module__).partition(".")[0]


def _contents(container: Any) -> list[Any]:
    """As a flat list, in which a dict's keys and values take turns."""
    if isinstance(container, CellType):
        with suppress(ValueError):  # the variable has no value yet
            return [container.cell_contents]
        return []
    if isinstance(container, dict):
        return [each for item in container.items() for each in item]
    return list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    if isinstance(container, CellType):
        container.cell_contents = contents[0] if contents else None
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)
