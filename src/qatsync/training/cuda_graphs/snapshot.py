"""Everything outside the GPU that a forward can depend on, and whether any of it has changed.

A graph repeats the choices that Python made during its capture, on the addresses of that time.
"""

import argparse
import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from operator import attrgetter
from types import (
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch
from torch import Tensor, nn

from qatsync import _torch_private as private
from qatsync._trees import ATOMS, is_array
from qatsync.data_parallel.watch import Watch
from qatsync.runtime.method import Method
from qatsync.runtime.state import Root, State, is_root
from qatsync.training.cuda_graphs.audit import CodeSeen, is_library
from qatsync.training.cuda_graphs.call import is_plain

_MISSING: Any = object()
_DEPTH = 6  # how many steps from a module or a global to follow
_LARGEST_ARRAY = 4096  # of those whose values are compared, in bytes
# The libraries' classes whose instances hold the user's values.
_HOLDERS = (
    *(SimpleNamespace, argparse.Namespace, threading.local, torch.distributions.Distribution),
    *(torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
)
_requires_grad = attrgetter("requires_grad")


class Snapshot:
    """Of modules it takes every attribute; of other objects, those that ``code`` names."""

    def __init__(self, model: nn.Module, code: CodeSeen, device: torch.device) -> None:
        self.device, self._names = device, code.attributes
        self.modules: dict[nn.Module, str] = {}
        self.tensors: list[Tensor] = []  # those on the device, which graphs read in place
        self.iterators: list[str] = []  # names only: nothing shows whether they have moved
        self._labels: dict[int, str] = {}  # of all that was visited, by id
        self._containers: list[Any] = []
        self._namespaces: set[int] = set()
        self._probes: list[tuple[str, Callable[[], Any], Any]] = []
        self._visit(model, "", _DEPTH)
        self._probe("the hooks of all modules", private.has_global_hooks)
        for (_, name), namespace in code.globals.items():
            self._add_entry(namespace, name, name, _DEPTH)
        self.roots: list[Root] = [module for module in self.modules if is_root(module)]
        self._watch = Watch(self._containers, self._namespaces)
        # While these live, no other tensor can come to have one of their addresses.
        self._memory = [tensor.detach() for tensor in self.tensors]
        self._addresses = list(map(Tensor.data_ptr, self.tensors))

    def change(self) -> str | None:
        """The name of something that is not as it was."""
        if positions := self._watch.changed():
            for position in positions:
                now, before = self._containers[position], self._watch.before[position]
                if (key := _changed_key(now, before)) is not None:
                    return _join(self._labels[id(now)], key)
            self._watch = Watch(self._containers, self._namespaces)
        if (addresses := list(map(Tensor.data_ptr, self.tensors))) != self._addresses:
            moved = zip(self.tensors, addresses, self._addresses, strict=True)
            return next(self._labels[id(tensor)] for tensor, now, old in moved if now != old)
        return next((name for name, read, old in self._probes if not _same(read(), old)), None)

    def switches(self) -> tuple[Any, ...]:
        """What a loop may flip in every step, so that each setting deserves its own graphs."""
        in_float = tuple(root._qatsync.quantizer is None for root in self.roots)
        return in_float, tuple(map(id, filter(_requires_grad, self.tensors)))

    @contextmanager
    def swapped(self, old: list[Tensor], new: list[Tensor]) -> Iterator[None]:
        """Put each of ``new`` wherever the model holds its counterpart in ``old``."""
        by_id = dict(zip(map(id, old), new, strict=True))
        undo = []
        for held in self._containers:
            for key, value in [] if isinstance(held, set) else _items(held):
                # A recurrent layer knows its weights by weak references too.
                target = value() if isinstance(value, weakref.ref) else value
                if (other := by_id.get(id(target))) is not None:
                    held[key] = other if target is value else weakref.ref(other)
                    undo.append((held, key, value))
        try:
            yield
        finally:
            for held, key, value in undo:
                held[key] = value

    def _visit(self, value: Any, label: str, depth: int) -> None:
        if type(value) in ATOMS and not isinstance(value, type):
            return
        if id(value) in self._labels or (depth < 0 and not isinstance(value, Tensor)):
            return
        self._labels[id(value)] = label
        if isinstance(value, nn.Module):
            self._add_module(value, label)
        elif isinstance(value, Tensor):
            self._add_tensor(value, label)
        elif isinstance(value, dict | list | set | deque | tuple):
            self._add_container(value, label, depth)
        elif isinstance(value, FunctionType | MethodType | functools.partial):
            self._add_function(value, label, depth)
        elif isinstance(value, ContextVar):
            self._follow(label, functools.partial(value.get, _MISSING), depth - 1)
        elif (read := _reader_of_hidden_state(value)) is not None:
            self._probe(label, read)
        elif isinstance(value, Iterator):
            self.iterators.append(label)
        else:
            self._add_object(value, label, depth)

    def _add_module(self, module: nn.Module, label: str) -> None:
        self.modules[module] = label
        attributes = vars(module)
        self._labels[id(attributes)] = label
        self._containers.append(attributes)
        self._namespaces.add(id(attributes))
        for key in private.MODULE_TABLES:
            self._visit(attributes[key], label, _DEPTH)
        for key, value in attributes.items():
            if not label and key.endswith("_hooks"):
                continue  # the model's own run outside its forward
            if key not in self._names and isinstance(value, Iterator):
                continue
            if isinstance(value, Tensor) or not key.startswith("_qatsync"):
                self._visit(value, _join(label, key), _DEPTH)
        self._visit(type(module), type(module).__name__, _DEPTH)

    def _add_tensor(self, tensor: Tensor, label: str) -> None:
        if is_plain(tensor) and tensor.device == self.device:
            self.tensors.append(tensor)
        elif is_plain(tensor) and tensor.is_cpu and tensor.numel() == 1:
            self._probe(label, tensor.item)  # a kernel takes it by value
        else:
            self._probe(label, functools.partial(private.tensor_version, tensor))

    def _add_container(self, container: Any, label: str, depth: int) -> None:
        if not isinstance(container, tuple):
            self._containers.append(container)
        for key, value in _items(container):
            if type(value) not in ATOMS:
                self._visit(value, _join(label, key), depth - 1)

    def _add_function(self, function: Any, label: str, depth: int) -> None:
        if isinstance(function, Method):
            bound = function.args[4:]  # the forward that prepare found on the instance
        elif isinstance(function, functools.partial):
            bound = function.func, *function.args, *function.keywords.values()
        elif isinstance(function, MethodType):
            bound = function.__func__, function.__self__
        elif is_library(function.__globals__.get("__name__")):
            bound = (getattr(function, "__wrapped__", None),)
        else:
            bound = function.__defaults__ or ()
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            for name, cell in cells:
                self._follow(name, functools.partial(_content, cell), depth - 1)
        for value in bound:
            self._visit(value, label, depth - 1)

    def _add_object(self, value: Any, label: str, depth: int) -> None:
        kind = value if isinstance(value, type) else type(value)
        home = value.__name__ if isinstance(value, ModuleType) else kind.__module__
        if is_library(home) and not isinstance(value, _HOLDERS):
            return
        attributes = getattr(value, "__dict__", {})
        for name in sorted(self._names.intersection(attributes)):
            self._add_entry(attributes, name, _join(label, name), depth - 1)
        self._probe(label, _counter_of(self._names, attributes))  # one may join, for a default
        for name in sorted(self._names.intersection(_slots_of(value))):
            read = functools.partial(getattr, value, name, _MISSING)
            self._follow(_join(label, name), read, depth - 1)
        for base in kind.__mro__:
            self._visit(base, base.__name__, depth)

    def _add_entry(self, namespace: Mapping[str, Any], key: str, label: str, depth: int) -> None:
        self._follow(label, functools.partial(namespace.get, key, _MISSING), depth)

    def _follow(self, label: str, read: Callable[[], Any], depth: int) -> None:
        self._visit(self._probe(label, read), label, depth)

    def _probe(self, label: str, read: Callable[[], Any]) -> Any:
        self._probes.append((label, read, value := read()))
        return value


def _reader_of_hidden_state(value: Any) -> Callable[[], Any] | None:
    """For generators of random numbers and small arrays, which change without a trace."""
    if isinstance(value, torch.Generator) and value.device.type == "cpu":
        return lambda: bytes(value.get_state().tolist())
    if type(value).__module__.startswith("numpy.random"):
        source = getattr(value, "bit_generator", value)
        return lambda: repr(source.get_state() if hasattr(source, "get_state") else source.state)
    return (
        value.tobytes
        if is_array(value) and getattr(value, "nbytes", 1e9) <= _LARGEST_ARRAY
        else None
    )


def _counter_of(names: set[str], attributes: Mapping[str, Any]) -> Callable[[], int]:
    """How many of ``names`` are among ``attributes``. It counts again when their number changes."""
    count = functools.lru_cache(1)(lambda _: len(names.intersection(attributes)))
    return lambda: count(len(attributes))


def _slots_of(value: Any) -> list[str]:
    members = (vars(base).items() for base in type(value).__mro__ if "__slots__" in vars(base))
    return [name for each in members for name, slot in each if type(slot) is MemberDescriptorType]


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return _MISSING


def _items(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _changed_key(now: Any, before: Any) -> str | None:
    """A key whose value differs, or "" where the order or the length does."""
    if not isinstance(now, dict):
        return None if len(now) == len(before) and all(map(_same, now, before)) else ""
    for key in {**before, **now}:
        old, new = before.get(key, _MISSING), now.get(key, _MISSING)
        is_bookkeeping = str(key).startswith("_qatsync_") and not isinstance(new, Tensor)
        if not (is_bookkeeping or _same(new, old)):
            return str(key)
    return None if [k for k in now if k in before] == [k for k in before if k in now] else ""


def _same(new: Any, old: Any) -> bool:
    if new is old or type(new) is not type(old):
        return new is old
    if type(new) is State:  # a block such as ``disabled`` leaves an equal one behind
        frozen = attrgetter("frozen_ranges", "frozen_batch_norm")
        return new.plan is old.plan and frozen(new) == frozen(old)
    if isinstance(new, tuple):
        return len(new) == len(old) and all(map(_same, new, old))
    return type(new) in ATOMS and new == old


def _join(label: str, key: Any) -> str:
    return f"{label}.{key}".strip(".")
