"""Nested arguments and outputs: finding their tensors, and describing their layout as JSON."""

from collections import namedtuple
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from qatsync._containers import field_names, parts_of, with_parts
from qatsync._torch_private import register_tree

Plain = bool | int | float | str | None
Number = bool | int | float | torch.SymBool | torch.SymInt | torch.SymFloat


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Everything that is no container, with the keys that lead to it joined by dots."""
    if (parts := parts_of(tree)) is None:
        yield path, tree
    for key, child in (parts or {}).items():
        yield from leaves(child, f"{path}.{key}" if path else str(key))


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """The same containers around other tensors, visited in the order of ``leaves``."""
    if (parts := parts_of(tree)) is None:
        return change(tree) if isinstance(tree, Tensor) else tree
    return with_parts(tree, {key: map_tensors(change, part) for key, part in parts.items()})


def describe(tree: Any) -> dict[str, Any]:
    """The layout of an output. What is neither a tensor nor a plain value becomes ``None``."""
    if isinstance(tree, Tensor):
        return {"kind": "tensor"}
    if (parts := parts_of(tree)) is None:
        if isinstance(tree, Number):
            return {"kind": "number"}
        return {"kind": "constant", "value": tree if isinstance(tree, str) else None}
    keys = [key if isinstance(key, Plain) else str(key) for key in parts]
    return {"kind": _kind(tree), "keys": keys, "items": list(map(describe, parts.values()))}


def _kind(tree: Any) -> str:
    if isinstance(tree, PackedSequence):
        return "packed"
    if isinstance(tree, tuple):
        return "named" if field_names(tree) else "tuple"
    return "list" if isinstance(tree, list) else "dict" if type(tree) is dict else "record"


def rebuild(layout: dict[str, Any], values: Iterator[Tensor]) -> Any:
    """The inverse of ``describe``, given the tensors and numbers in order."""
    kind = layout["kind"]
    if kind == "constant":
        return layout["value"]
    if kind in ("tensor", "number"):
        return next(values) if kind == "tensor" else next(values).item()
    items = [rebuild(item, values) for item in layout["items"]]
    if kind == "packed":
        return PackedSequence(items[0], items[1].cpu(), *items[2:])
    if kind == "named":
        return namedtuple("Output", layout["keys"])(*items)
    if kind in ("tuple", "list"):
        return tuple(items) if kind == "tuple" else items
    return (dict if kind == "dict" else Record)(zip(layout["keys"], items, strict=True))


class Record(dict[Any, Any]):
    """Stands for a dataclass or a transformers output: read by key, attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the output has no {name!r}, only {list(self)}")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int):
            return list(self.values())[key]
        raise KeyError(key)


register_tree(
    Record,
    lambda record: (list(record.values()), list(record)),
    lambda values, keys: Record(zip(keys, values, strict=True)),
)
