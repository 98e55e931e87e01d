"""The attributes and buffers of a model at one moment."""

from collections import deque
from typing import Any, NamedTuple

from torch import Tensor, nn

from qatsync._torch_private import module_tables
from qatsync._trees import ATOMS, flatten
from qatsync.data_parallel import structure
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
                objects = [leaf for _, leaf in flatten(value, _parts, depth=4)]
                found[name, key] = Value(key in buffers, objects, list(map(_content, objects)))
    return found


def _parts(value: Any) -> dict[Any, Any] | None:
    return dict(enumerate(value)) if isinstance(value, (set, deque)) else structure.children(value)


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
