"""Imports that can fail for a reason the user can fix."""

import importlib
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


def import_factory(spec: str) -> Callable[..., Any]:
    """Resolve ``package.module:factory``, looking in the working directory as python -m does."""
    module_name, _, attribute = spec.partition(":")
    if not module_name or not attribute:
        raise ValueError(f"{spec!r} is not of the form package.module:factory")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        factory = reduce(getattr, attribute.split("."), importlib.import_module(module_name))
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import {spec!r}: {error}") from error
    if not callable(factory):
        raise ValueError(f"{spec!r} is a {type(factory).__name__}, which cannot be called")
    return factory
