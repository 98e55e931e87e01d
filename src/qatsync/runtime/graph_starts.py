"""Where torch.compile may start a graph: at a module's method, and not in qatsync's helpers.

Once Dynamo has given up on a function, it compiles each function that this calls on its own. Ours
would then take themselves for traced, though their caller runs eagerly. And a graph of a mode's
handler is reused for another op, since Dynamo does not tell all of torch's functions apart.
None of this keeps a function from being traced as part of its caller's graph.
"""

import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from qatsync import _torch_private as private

_PACKAGES = (
    "qatsync.data_parallel",
    "qatsync.interception",
    "qatsync.runtime",
    "qatsync.training",
    private.__name__,
)
# These call the model's own code, which is to be compiled.
_PASSING_ON = (
    "qatsync.runtime.methods",
    "qatsync.runtime.adapter_forward",
    "qatsync.interception.modes",
)


def start_no_graphs_in_helpers() -> None:
    """A module's method is a copy of its function, and so stays open to the compiler."""
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGES):
            for code in _codes(module, name):
                if code.co_filename == module.__file__:  # a decorator's code serves others too
                    private.start_no_graph(code, nor_in_callees=name not in _PASSING_ON)


def _codes(owner: Any, module: str) -> Iterator[CodeType]:
    for value in vars(owner).values():
        if getattr(value, "__module__", None) != module:
            continue
        if isinstance(value, type):
            yield from _codes(value, module)
        elif code := getattr(getattr(value, "__func__", value), "__code__", None):
            yield code
