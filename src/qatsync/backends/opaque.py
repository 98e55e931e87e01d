"""Two ways to keep a function from torch.compile's eyes. In eager mode both just call it."""

import functools
import importlib
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

_Function = TypeVar("_Function", bound=Callable[..., Any])
_REAL = Tensor, nn.Parameter
# The compiler's disk cache knows an op only by its name, so that has to change with its code.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_OVERLOAD = f"v{zlib.crc32(_SOURCES):08x}"
del _SOURCES


@functools.cache
def kernels(name: str) -> ModuleType:
    """Triton is slow to import, and may be missing."""
    return importlib.import_module(f"qatsync.backends.triton.{name}")


def is_traced(x: Tensor) -> bool:
    """Whether ``x`` has no values, because some stage of the compiler is at work."""
    return torch.compiler.is_compiling() or type(x) not in _REAL


def kernel_op(
    outputs: Callable[..., Any], writes: tuple[str, ...] = ()
) -> Callable[[_Function], _Function]:
    """For a launch without autograd. ``outputs`` takes the same arguments, and only allocates."""

    def register(function: _Function) -> _Function:
        # custom_op's wrappers for autograd would cost more than a launch does.
        op = _define(function, "CompositeExplicitAutograd", writes, torch.Tag.needs_exact_strides)
        torch.library.register_fake(op, outputs)

        def call(*args: Any) -> Any:
            return op(*args) if is_traced(args[0]) else function(*args)

        return cast(_Function, call)

    return register


def one_node(function: _Function) -> _Function:
    """For a function that applies an ``autograd.Function``, which is slow for Dynamo to trace.

    The later stages still see inside it. ``allow_in_graph`` would import Dynamo, for seconds.
    """
    op = _define(function, "CompositeImplicitAutograd", ())

    def call(*args: Any) -> Any:
        return op(*args) if torch.compiler.is_compiling() else function(*args)

    return cast(_Function, call)


def _define(function: Any, key: str, writes: tuple[str, ...], *tags: torch.Tag) -> Any:
    name = function.__name__.lstrip("_")
    schema = torch.library.infer_schema(function, mutates_args=writes)
    torch.library.define(f"qatsync::{name}.{_OVERLOAD}", schema, tags=tags)
    torch.library.impl(f"qatsync::{name}.{_OVERLOAD}", key, function)
    return getattr(getattr(torch.ops.qatsync, name), _OVERLOAD)
