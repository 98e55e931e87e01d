"""Imports that can fail for a reason the user can fix."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable
from functools import reduce
from types import ModuleType
from typing import Any


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra of qatsync brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed. It comes with qatsync's '{extra}' extra: "
            f'run pip install ".[{extra}]" in the qatsync checkout.',
            name=error.name,
        ) from error


def _import_factory(spec: str) -> Callable[..., Any]:
    """Resolve ``package.module:factory``, looking in the working directory as python -m does."""
    module_name, _, attribute = spec.partition(":")
    if not module_name or not attribute:
        raise ValueError(f"{spec!r} is not of the form package.module:factory")
    if module_name.startswith(".") or os.path.isfile(module_name):
        raise ValueError(f"{spec!r} names a file; write models/net.py as models.net:{attribute}")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        factory = reduce(getattr, attribute.split("."), importlib.import_module(module_name))
    except Exception as error:  # Importing runs the user's code.
        raise ValueError(f"cannot import {spec!r}: {type(error).__name__}: {error}") from error
    if not callable(factory):
        raise ValueError(f"{spec!r} is a {type(factory).__name__}, which cannot be called")
    return factory


def call_factory(spec: str, **offered: Any) -> Any:
    """Call ``package.module:factory`` with those of the offered arguments that it has."""
    factory = _import_factory(spec)
    try:
        wanted = inspect.signature(factory).parameters if offered else ()
        return factory(**{name: value for name, value in offered.items() if name in wanted})
    except Exception as error:
        raise ValueError(f"{spec}() raised {type(error).__name__}: {error}") from error
