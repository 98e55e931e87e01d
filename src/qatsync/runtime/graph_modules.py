"""Copying and pickling a torch.fx.GraphModule, whose own ways drop what ``prepare`` put on it."""

import copy
from typing import Any

from torch.fx import GraphModule


def deep_copy(module: GraphModule, *args: Any) -> GraphModule:
    memo = args[-1]
    twin = memo[id(module)] = _blank(*_class_of(module))
    _fill(twin, copy.deepcopy(vars(module), memo))
    return twin


def reduce(module: GraphModule, *_: Any) -> tuple[Any, ...]:
    return _blank, _class_of(module), vars(module), None, None, _fill


def _class_of(module: GraphModule) -> tuple[type[GraphModule], str]:
    """Each instance has a subclass of its own, which holds its generated ``forward``."""
    shared = next(kind for kind in type(module).__mro__[1:] if "<locals>" not in kind.__qualname__)
    return shared, type(module).__name__


def _blank(kind: type[GraphModule], name: str) -> GraphModule:
    module = kind.__new__(kind)
    type(module).__name__ = name
    return module


def _fill(module: GraphModule, attributes: dict[str, Any]) -> None:
    vars(module).update(attributes)
    module.graph = module.graph  # generates forward
