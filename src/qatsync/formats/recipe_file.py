"""Recipes as JSON. People type these files, so each error names the key that it is about."""

import dataclasses
import difflib
import json
import types
import typing
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Literal

VERSION = 1
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}


def to_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: _field(f.type, getattr(value, f.name)) for f in dataclasses.fields(value)}
    return {key: to_json(v) for key, v in value.items()} if isinstance(value, Mapping) else value


def _field(kind: Any, value: Any) -> Any:
    """Python lets ``learned=1`` pass, which the file's reader would not."""
    return kind(value) if kind in _KINDS else to_json(value)


def parse(content: bytes) -> dict[str, Any]:
    """The keys of a file, without its version."""
    found = json.loads(content, object_pairs_hook=_without_repeats)
    if not isinstance(found, dict):
        raise ValueError(f"a recipe must be an object in braces, not {json.dumps(found)}")
    version = found.pop("version", VERSION)
    if type(version) is not int or version < 1:
        raise ValueError(f"'version' must be a whole number from 1, not {json.dumps(version)}")
    if version > VERSION:
        raise ValueError(
            f"'version' is {version}, and this qatsync reads up to {VERSION}; upgrade qatsync"
        )
    return found


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {repeated[0]!r} is there twice")
    return dict(pairs)


class Reader:
    """Builds dataclasses by their annotations. A string may stand for a ``named`` one."""

    def __init__(self, named: type, by_name: Callable[[str], Any]) -> None:
        self._named, self._by_name = named, by_name

    def read(self, kind: Any, value: Any, key: str = "") -> Any:
        origin, parts = typing.get_origin(kind), typing.get_args(kind)
        if origin in (types.UnionType, typing.Union):  # always with None
            return None if value is None else self.read(parts[0], value, key)
        if kind is self._named and isinstance(value, str):
            return _built(lambda: self._by_name(value), key)
        if origin is Mapping or dataclasses.is_dataclass(kind):
            if not isinstance(value, dict):
                raise ValueError(f"{key!r} must be an object in braces, not {json.dumps(value)}")
            if origin is None:
                return self._dataclass(kind, value, key)
            return {k: self.read(parts[1], v, f"{key}.{k}") for k, v in value.items()}
        kind = str if origin is Literal else kind
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise ValueError(f"{key!r} must be {_KINDS[kind]}, not {json.dumps(value)}")
        return value

    def _dataclass(self, kind: Any, given: dict[str, Any], key: str) -> Any:
        hints, values = typing.get_type_hints(kind), {}
        for name, value in given.items():
            path = f"{key}.{name}" if key else name
            if name not in hints:
                close = difflib.get_close_matches(name.strip().lower(), hints, 1)
                hint = f"did you mean {close[0]!r}?" if close else f"use {', '.join(hints)}"
                raise ValueError(f"unknown key {path!r}; {hint}")
            values[name] = self.read(hints[name], value, path)
        return _built(lambda: kind(**values), key)


def _built(build: Callable[[], Any], key: str) -> Any:
    try:
        return build()
    except ValueError as error:
        raise ValueError(f"in {key!r}, {error}" if key else str(error)) from None
