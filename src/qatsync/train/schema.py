"""Checking stored values against the annotations of the dataclass that they are to fill."""

import dataclasses
import reprlib
import types
from typing import Any, Literal, get_args, get_origin, get_type_hints


def check(value: Any, kind: Any, where: str, strict: bool = True) -> None:
    """Raise a ValueError that names the entry. ``strict`` asks for exactly a dataclass's fields.

    A field whose metadata says ``optional`` came after the format did, and may be missing.
    """
    if not dataclasses.is_dataclass(kind):
        if not _fits(value, kind):
            raise ValueError(f"{where} cannot be {reprlib.repr(value)}")
        return
    check(value, dict[str, Any], where)
    kinds = get_type_hints(kind)
    for field in dataclasses.fields(kind):
        if field.name in value:
            check(value[field.name], kinds[field.name], f"{where}.{field.name}")
        elif strict and not field.metadata.get("optional"):
            raise ValueError(f"{where} has no {field.name!r}")
    if strict and (unknown := value.keys() - kinds.keys()):
        raise ValueError(f"{where} has an unknown entry {min(unknown)!r}")


def _fits(value: Any, kind: Any) -> bool:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is types.UnionType:
        return any(_fits(value, part) for part in parts)
    if origin is Literal:
        return isinstance(value, str) and value in parts
    if origin is list:
        return isinstance(value, list) and all(_fits(item, parts[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(
            _fits(key, parts[0]) and _fits(item, parts[1]) for key, item in value.items()
        )
    return kind is Any or type(value) is kind or (kind is float and type(value) is int)
