"""The nested values that models take and return: finding their tensors, and replacing them.

torch's pytrees take a dataclass or a custom mapping for a leaf, so there is a walk of our own.
Its callers differ only in what they open, which a ``Parts`` function says.
"""

import copy
import dataclasses
import enum
import sys
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from operator import is_not
from typing import Any

import torch
from torch import Tensor, nn

from qatsync._torch_private import tree_leaves, tree_map

Path = tuple[Any, ...]  # the indices, keys and field names that lead to a value
Parts = Callable[[Any], dict[Any, Any] | None]  # what a node holds, or None for a leaf

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, type, torch.dtype, torch.device}
)
_NO_RECORDS = (nn.Module, Tensor, type, enum.Enum, types.ModuleType, types.FunctionType)
_STOCK_MAPPINGS = (dict, OrderedDict, defaultdict, types.MappingProxyType)


def parts_of(node: Any) -> dict[Any, Any] | None:
    """What a container holds, by index, key or field name, or None for anything else."""
    if isinstance(node, (list, tuple)):
        return dict(zip(field_names(node) or range(len(node)), node, strict=True))
    if isinstance(node, Mapping):
        return dict(node.items())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = [field.name for field in dataclasses.fields(node)]
        fields = {name: getattr(node, name) for name in names if hasattr(node, name)}
        # What __post_init__ derives from the fields, such as a mask, is data as much as they are.
        return fields | {k: v for k, v in _attributes(node).items() if not k.startswith("__")}
    return None


def field_names(node: Any) -> Sequence[str] | None:
    """Of a named tuple, or of one of torch's own, such as the result of ``topk``."""
    return getattr(node, "__match_args__", None) if isinstance(node, tuple) else None


def is_record(node: Any) -> bool:
    """Whether this is a plain object that keeps data in its attributes."""
    return not isinstance(node, _NO_RECORDS) and hasattr(node, "__dict__")


def is_array(node: Any) -> bool:
    """NumPy's, or one like it. An attribute dict may answer to any name, so this asks the class."""
    return hasattr(type(node), "__array_interface__")


def is_numeric_array(node: Any) -> bool:
    return is_array(node) and node.dtype.kind in "biufc"


def walk(
    tree: Any,
    visit: Callable[[Path, Any], Any],
    parts: Parts = parts_of,
    *,
    depth: int | None = None,
    copy: bool = False,
) -> Any:
    """The tree with ``visit(path, leaf)`` in place of each leaf. ``tree`` stays as it is.

    A container in which nothing changes is kept, unless ``copy`` is set. What lies more than
    ``depth`` levels down is passed over. Without a depth, a cycle is an error.
    """
    return _step(tree, (), (), visit, parts, depth, copy)


def _step(
    node: Any,
    path: Path,
    above: tuple[int, ...],
    visit: Callable[[Path, Any], Any],
    parts: Parts,
    depth: int | None,
    copy: bool,
) -> Any:
    if (old := parts(node)) is None:
        return visit(path, node)
    if len(path) == depth:
        return node
    if depth is None and id(node) in above:
        raise cycle_error(node, path)
    above, new = (*above, id(node)), {}
    for key, part in old.items():
        new[key] = _step(part, (*path, key), above, visit, parts, depth, copy)
    changed = copy or any(map(is_not, new.values(), old.values()))
    return with_parts(node, new) if changed else node


def cycle_error(node: Any, path: Path) -> ValueError:
    return ValueError(
        f"{label(path)} refers back to a {type(node).__name__} that contains it, and a container "
        "that refers to itself cannot be taken apart. Leave that reference out."
    )


def label(path: Path) -> str:
    return ".".join(map(str, path))


def flatten(tree: Any, parts: Parts = parts_of, depth: int | None = None) -> list[tuple[Path, Any]]:
    """Every leaf with its path, in the order of the walk."""
    found = []

    def collect(path: Path, leaf: Any) -> Any:
        found.append((path, leaf))
        return leaf

    walk(tree, collect, parts, depth=depth)
    return found


def leaves(tree: Any) -> list[tuple[str, Any]]:
    """Everything that is no container, with the keys that lead to it joined by dots."""
    return [(label(path), leaf) for path, leaf in flatten(tree)]


def tensors(tree: Any, parts: Parts = parts_of, depth: int | None = None) -> list[Tensor]:
    return [leaf for _, leaf in flatten(tree, parts, depth) if isinstance(leaf, Tensor)]


def map_tensors(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """New containers around other tensors, visited in the order of ``leaves``."""
    return walk(tree, lambda _, leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, copy=True)


def tensors_within(node: Any, depth: int = 4) -> list[Tensor]:
    """The tensors a few steps from any object, through its attributes too."""
    if isinstance(node, Tensor):
        return [node]
    return [] if type(node) in ATOMS else tensors(node, _stored_in, depth)


def _stored_in(node: Any) -> dict[Any, Any] | None:
    """Runs none of a custom mapping's code, which may load or compute its items."""
    if type(node) in ATOMS or isinstance(node, _NO_RECORDS):
        return None
    if not isinstance(node, (list, tuple)):
        node = (node if isinstance(node, _STOCK_MAPPINGS) else _attributes(node)).values()
    return {index: part for index, part in enumerate(node) if type(part) not in ATOMS}


def holds_data(node: Any) -> bool:
    """Whether a tensor or an array can be reached from any object, however far."""
    arrays = getattr(sys.modules.get("numpy"), "ndarray", ())
    seen = {}  # holds the objects too, so that no id comes again

    def unseen_parts(node: Any) -> dict[Any, Any] | None:
        if isinstance(node, (Tensor, arrays)) or id(node) in seen or callable(node):
            return None
        seen[id(node)] = node
        return parts_of(node) or getattr(node, "__dict__", None) or None

    return any(isinstance(leaf, (Tensor, arrays)) for _, leaf in flatten(node, unseen_parts))


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors that torch itself would see, as in an op's arguments. It can be compiled."""
    return [leaf for leaf in _as_pytree(tree_leaves, tree) if isinstance(leaf, Tensor)]


def all_tensors(tree: Any) -> list[Tensor]:
    """The tensors in a model's inputs or outputs, which may be made of any classes."""
    found = _as_pytree(tree_leaves, tree)
    return [tensor for leaf in found for tensor in tensors_within(leaf, depth=6)]


def map_pytree(change: Callable[[Any], Any], tree: Any) -> Any:
    """torch's ``tree_map``, which also opens the classes that libraries have registered."""
    return _as_pytree(lambda tree: tree_map(change, tree), tree)


def _as_pytree(function: Callable[[Any], Any], tree: Any) -> Any:
    try:
        return function(tree)
    except RecursionError as error:
        too_deep = error
    flatten(tree)  # names the cycle, if that is the cause
    raise too_deep


def with_parts(node: Any, parts: dict[Any, Any]) -> Any:
    """A container like ``node`` that holds other parts. ``node`` stays as it is."""
    if isinstance(node, (list, tuple)):
        values = list(parts.values())
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    if type(node) is defaultdict:
        return defaultdict(node.default_factory, parts)
    if type(node) in _STOCK_MAPPINGS:
        return type(node)(parts)
    if isinstance(node, Mapping):
        return _mapping_with(node, parts)
    result = _shallow_copy(node)
    for key, value in parts.items():
        object.__setattr__(result, key, value)
    return result


def _attributes(node: Any) -> dict[str, Any]:
    """``vars``, with slots."""
    state: Any = object.__getstate__(node)
    own, slots = state if isinstance(state, tuple) else (state, None)
    return {**(own or {}), **(slots or {})}


def _shallow_copy(node: Any) -> Any:
    try:
        # copy.copy recurses for ever where __getattr__ hands on to another attribute.
        result = object.__new__(type(node))
    except TypeError:  # a subclass of a built-in type
        return copy.copy(node)
    for name, value in _attributes(node).items():
        object.__setattr__(result, name, value)
    return result


def _mapping_with(node: Mapping[Any, Any], parts: dict[Any, Any]) -> Any:
    """A constructor could take anything, so this copies, and points the copy at the new parts."""
    old, result = dict(node.items()), _shallow_copy(node)
    if getattr(node, "__dict__", None) is node:
        object.__setattr__(result, "__dict__", result)
    else:
        swap = _Swap(old, parts)
        for name, value in _attributes(node).items():
            object.__setattr__(result, name, swap.within(name, value))
            if swap.met_others:
                raise _refusal(node, f"its attribute {name!r} holds tensors beside the items")
    changed = [key for key in parts if parts[key] is not old[key]]
    if isinstance(node, MutableMapping):
        for key in changed:
            result[key] = parts[key]
        if shared := [key for key in changed if node[key] is parts[key]]:
            node.update({key: old[key] for key in changed})
            raise _refusal(node, f"a copy shares {shared[0]!r} with it")
    elif kept := [key for key in changed if result[key] is not parts[key]]:
        raise _refusal(node, f"its item {kept[0]!r} cannot be replaced")
    return result


class _Swap:
    """Replaces a mapping's items in its attributes, which may store them, or repeat them."""

    def __init__(self, old: dict[Any, Any], new: dict[Any, Any]) -> None:
        self._old, self._new = old, new
        self._by_id = {id(old[key]): new[key] for key in old if type(old[key]) not in ATOMS}
        self.met_others = False

    def within(self, key: Any, value: Any) -> Any:
        if key in self._old and value is self._old[key]:
            return self._new[key]
        if id(value) in self._by_id:
            return self._by_id[id(value)]
        if type(value) in (list, tuple, *_STOCK_MAPPINGS):
            parts = parts_of(value) or {}
            return with_parts(value, {key: self.within(key, part) for key, part in parts.items()})
        self.met_others |= bool(tensors_within(value))
        return value


def _refusal(node: Any, reason: str) -> TypeError:
    return TypeError(
        f"cannot make a {type(node).__name__} with other tensors in it: {reason}. Use a dict or a "
        "dataclass."
    )
