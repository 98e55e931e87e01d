"""The containers that models take and return. torch's pytrees take a dataclass for a leaf."""

import copy
import dataclasses
import enum
import types
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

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


def tensors_within(node: Any, depth: int = 4) -> list[Tensor]:
    """The tensors a few steps from any object. The limit also ends cycles."""
    if isinstance(node, Tensor):
        return [node]
    if depth == 0 or type(node) in ATOMS or isinstance(node, _NO_RECORDS):
        return []
    if not isinstance(node, (list, tuple)):
        node = list((node if isinstance(node, _STOCK_MAPPINGS) else _attributes(node)).values())
    return [tensor for part in node for tensor in tensors_within(part, depth - 1)]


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
