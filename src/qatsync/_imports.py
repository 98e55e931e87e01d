"""Imports that can fail for a reason the user can fix."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from functools import reduce
from types import ModuleType
from typing import Any

# For each ``Target.exporter``: the extra that brings what it imports, and those modules.
EXPORTER_NEEDS = {
    "onnx": ("export", ("onnx", "onnx_ir", "onnxruntime", "onnxscript")),
    "executorch": ("executorch", ("executorch.exir",)),
    "compressed_tensors": ("language", ("safetensors", "transformers")),
    "gguf": ("language", ("gguf",)),
}


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra of qatsync brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(_advice(error.name or module, extra), name=error.name) from error


def missing_for(exporter: str) -> str | None:
    """What to install for this exporter, if anything. It imports nothing, so it is quick."""
    extra, modules = EXPORTER_NEEDS[exporter]
    packages = (module.partition(".")[0] for module in modules)
    return next((_advice(name, extra) for name in packages if not _is_installed(name)), None)


def _is_installed(package: str) -> bool:
    if package in sys.modules:  # find_spec raises for a module that has no spec
        return sys.modules[package] is not None
    return importlib.util.find_spec(package) is not None


def _advice(package: str, extra: str) -> str:
    advice = (
        f"{package} is not installed. It comes with qatsync's '{extra}' extra: "
        f'run pip install ".[{extra}]" in the qatsync checkout, or, if qatsync is installed from a '
        f'wheel, pip install "qatsync[{extra}]".'
    )
    if extra == "export":
        advice += (
            " With onnxruntime-gpu, which that would overwrite, use the 'export-gpu' extra; with "
            "another build of ONNX Runtime, the 'onnx' extra."
        )
    return advice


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
