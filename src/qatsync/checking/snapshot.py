"""The attributes and buffers of a model at one moment."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from qatsync._containers import ATOMS
from qatsync._torch_private import module_tables
from qatsync.data_parallel import trees
from qatsync.data_parallel.gather import agree

_BOOKKEEPING = frozenset(vars(nn.Module()))


class Value(NamedTuple):
    is_buffer: bool
    objects: list[Any]  # the leaves themselves
    contents: list[Any]  # the same, with copies of the tensors


Snapshot = dict[tuple[str, str], Value]  # by module and attribute


def snapshot(model: nn.Module) -> Snapshot:
    found = {}
    for name, module in model.named_modules():
        buffers = module_tables(module)[1]
        for key, value in {**vars(module), **buffers}.items():
            if key not in _BOOKKEEPING:
                objects = list(_leaves(value, depth=4))
                found[name, key] = Value(key in buffers, objects, list(map(_content, objects)))
    return found


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    parts = dict(enumerate(value)) if isinstance(value, (set, deque)) else trees.children(value)
    if parts is None:
        yield value
    elif depth:
        for part in parts.values():
            yield from _leaves(part, depth - 1)


def _content(leaf: Any) -> Any:
    if isinstance(leaf, nn.Parameter) or nn.parameter.is_lazy(leaf):
        return None
    if isinstance(leaf, Tensor):
        return leaf.detach().clone()
    return leaf if type(leaf) in ATOMS else type(leaf)


def same_contents(one: Value | None, other: Value | None) -> bool:
    if one is None or other is None or len(one.contents) != len(other.contents):
        return one is other
    pairs = zip(one.contents, other.contents, strict=True)
    return all(type(a) is type(b) and agree([a, b]) for a, b in pairs)


def replaced(before: Value | None, after: Value) -> bool:
    """Whether it holds other tensors now, even if their values are the same."""
    old = [id(leaf) for leaf in before.objects if isinstance(leaf, Tensor)] if before else []
    return old != [id(leaf) for leaf in after.objects if isinstance(leaf, Tensor)]
