"""Copying a module's attributes so that they refer to a replica instead of the original."""

import copy
import inspect
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from operator import is_
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from qatsync._torch_private import MODULE_TABLES, forward_hook_tables
from qatsync._trees import ATOMS, is_record

CONTAINERS = (dict, list, set, deque)
MISSING: Any = object()


class Pair(NamedTuple):
    """A container of the original, and a replica's copy of it."""

    source: Any
    copy: Any
    prefix: str  # of its items' names
    owner: str  # the module through which it was reached


class Rebinder:
    """Copies containers and redirects callables. Any other object is shared by all replicas.

    ``known`` maps the id of an original object to its stand-in, and is only read. ``owned`` names
    the containers that are attributes of a module, by id.
    """

    def __init__(
        self,
        known: dict[int, Any],
        owned: dict[int, str] | None = None,
        copy_tensor: Callable[[Tensor, str], Tensor] = lambda tensor, name: tensor,
    ) -> None:
        self._known, self._owned, self._copy_tensor = known, owned or {}, copy_tensor
        self.owner = ""
        self.made: dict[int, Any] = {}
        self.origin: dict[int, Any] = {}  # the way back; it also keeps the ids in use
        self.pairs: list[Pair] = []
        self.shared: dict[str, Any] = {}

    def fill(self, module: nn.Module, replica: nn.Module, name: str) -> None:
        self.owner, prefix = name, f"{name}." if name else ""
        source, target = vars(module), vars(replica)
        target.clear()
        target.update(source)
        self.pairs.append(Pair(source, target, prefix, name))
        for table in forward_hook_tables(module):
            for hook in table.values():
                stores = {f"{k} of a hook on {name or 'the model'}": v for k, v in _stores(hook)}
                self.shared |= {k: v for k, v in stores.items() if id(v) not in self._owned}
        for key, value in source.items():
            if type(value) not in ATOMS:
                # Parameters, buffers and children go by the names of attributes.
                target[key] = self.copy(value, name if key in MODULE_TABLES else prefix + key)

    def copy(self, value: Any, name: str) -> Any:
        found = self._find(value)
        if found is not MISSING:
            return found
        if isinstance(value, CONTAINERS):
            return self._copy_container(value, f"{name}." if name else "")
        if isinstance(value, Tensor):
            return self._keep(value, self._copy_tensor(value, name))
        if isinstance(value, tuple):
            keys = getattr(value, "_fields", range(len(value)))
            items = [self.copy(v, f"{name}.{k}") for k, v in zip(keys, value, strict=True)]
            return self._keep(value, _sequence_like(value, items))
        bound = self.bind(value)
        if bound is value and is_record(value) and isinstance(vars(value), dict):
            self.shared[name] = value
        return bound

    def _copy_container(self, value: Any, prefix: str) -> Any:
        plain = not value and type(value) in (OrderedDict, dict, set)  # most are unused hook tables
        result = self._keep(value, type(value)() if plain else copy.copy(value))
        self.pairs.append(Pair(value, result, prefix, self.owner))
        if plain or isinstance(value, set):
            return result
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) not in ATOMS:
                result[key] = self.copy(item, f"{prefix}{key}")
        return result

    def bind(self, value: Any) -> Any:
        """Redirect what a callable refers to. A hook's own list of results stays shared."""
        found = self._find(value)
        if found is not MISSING:
            return found
        if id(value) in self._owned:
            return self.copy(value, self._owned[id(value)])
        if isinstance(value, tuple) or _is_module_list(value):
            return self._keep(value, _sequence_like(value, [self.bind(item) for item in value]))
        if isinstance(value, weakref.ref):
            target = self.bind(value())
            return value if target is value() else self._keep(value, type(value)(target))
        if isinstance(value, MethodType):
            owner = self.bind(value.__self__)
            same = owner is value.__self__
            return value if same else self._keep(value, MethodType(value.__func__, owner))
        if isinstance(value, (partial, FunctionType)):
            self._keep(value, value)  # it may refer to itself
            bind = self._bind_partial if isinstance(value, partial) else self._bind_function
            return self._keep(value, bind(value))
        return value

    def _bind_partial(self, value: Any) -> Any:
        func, args = self.bind(value.func), self.bind(value.args)
        keywords = {key: self.bind(item) for key, item in value.keywords.items()}
        same_keywords = all(map(is_, keywords.values(), value.keywords.values()))
        if func is value.func and args is value.args and same_keywords:
            return value
        # A subclass's constructor may take anything, so go round it.
        result: Any = partial.__new__(type(value), func)
        attributes = {key: self.bind(item) for key, item in vars(value).items()}
        partial.__setstate__(result, (func, args, keywords, attributes))  # type: ignore[attr-defined]
        return result

    def _bind_function(self, value: Any) -> Any:
        closure = value.__closure__ or ()
        cells = tuple(self._bind_cell(cell) for cell in closure)
        defaults = self.bind(value.__defaults__)
        if defaults is value.__defaults__ and all(map(is_, cells, closure)):
            return value
        result = FunctionType(value.__code__, value.__globals__, value.__name__, defaults, cells)
        result.__kwdefaults__ = value.__kwdefaults__
        vars(result).update({key: self.bind(item) for key, item in vars(value).items()})
        return result

    def _bind_cell(self, cell: CellType) -> CellType:
        try:
            content = cell.cell_contents
        except ValueError:  # not assigned yet
            return cell
        bound = self.bind(content)
        return cell if bound is content else CellType(bound)

    def _find(self, value: Any) -> Any:
        if type(value) in ATOMS:
            return value
        found = self.made.get(id(value), MISSING)
        return self._known.get(id(value), MISSING) if found is MISSING else found

    def _keep(self, value: Any, result: Any) -> Any:
        self.made[id(value)] = result
        self.origin[id(result)] = value
        return result


def _stores(hook: Any) -> Iterator[tuple[str, Any]]:
    """The dicts and objects outside the model in which a hook may keep what it sees."""
    named: dict[str, Any] = {}
    if isinstance(hook, partial):
        named = {f"argument {i}": value for i, value in enumerate(hook.args)} | hook.keywords
        hook = hook.func
    if isinstance(hook, MethodType):
        named["self"] = hook.__self__
    if isinstance(hook, (FunctionType, MethodType)):
        with suppress(TypeError, ValueError):  # a cell is still empty
            scope = inspect.getclosurevars(hook)
            named |= {**scope.globals, **scope.nonlocals}
    return ((k, v) for k, v in named.items() if isinstance(v, dict) or is_record(v))


def _is_module_list(value: Any) -> bool:
    return type(value) is list and bool(value) and all(isinstance(v, nn.Module) for v in value)


def _sequence_like(value: Any, items: list[Any]) -> Any:
    if all(map(is_, items, value)):
        return value
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
