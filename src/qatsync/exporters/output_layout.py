"""The layout of a nested output as JSON, from which a loaded file rebuilds it."""

from collections import namedtuple
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from qatsync._torch_private import register_tree
from qatsync._trees import field_names, parts_of

Plain = bool | int | float | str | None
Number = bool | int | float | torch.SymBool | torch.SymInt | torch.SymFloat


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
        if name == "past_key_values" and "cache" in self:  # its name before transformers renamed it
            return self["cache"]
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
