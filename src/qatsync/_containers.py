"""The containers that models take and return. torch's pytrees take a dataclass for a leaf."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any


def parts_of(node: Any) -> dict[Any, Any] | None:
    """What a container holds, by index, key or field name, or None for anything else."""
    if isinstance(node, (list, tuple)):
        return dict(zip(field_names(node) or range(len(node)), node, strict=True))
    if isinstance(node, Mapping):
        return dict(node.items())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = [field.name for field in dataclasses.fields(node)]
        return {name: getattr(node, name) for name in names if hasattr(node, name)}
    return None


def field_names(node: Any) -> Sequence[str] | None:
    """Of a named tuple, or of one of torch's own, such as the result of ``topk``."""
    return getattr(node, "__match_args__", None) if isinstance(node, tuple) else None


def with_parts(node: Any, parts: dict[Any, Any]) -> Any:
    """A container like ``node`` that holds other parts."""
    if isinstance(node, (list, tuple)):
        values = list(parts.values())
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return type(node)(parts)  # type: ignore[call-arg]
    # A copy keeps what the constructor would need, such as a defaultdict's factory.
    result = copy.copy(node)
    for key, value in parts.items():
        if isinstance(result, MutableMapping):
            result[key] = value
        else:
            object.__setattr__(result, key, value)
    return result
