"""What counts as a part of an argument or output, and what in_dims or out_dims says of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from qatsync._trees import ATOMS, Path, flatten, is_record, label, parts_of, tensors_within, walk

AUTO = "auto"


def children(node: Any) -> dict[Any, Any] | None:
    """The parts of a structure by index, key or field name, or None for a leaf."""
    kind = type(node)
    if kind is tuple or kind is list:
        return dict(enumerate(node))
    if kind in ATOMS or isinstance(node, (Tensor, PackedSequence)):
        return None
    if (parts := parts_of(node)) is not None:
        return parts
    holds_data = is_record(node) and not callable(node) and tensors_within(node)
    return dict(vars(node)) if holds_data else None


def leaves(node: Any) -> list[tuple[Path, Any]]:
    return flatten(node, children)


def tensors(node: Any) -> list[Tensor]:
    if isinstance(node, Tensor):
        return [node]
    found = (v.data if isinstance(v, PackedSequence) else v for _, v in flatten(node, children))
    return [leaf for leaf in found if isinstance(leaf, Tensor)]


def map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    """Apply a function to every leaf. A structure in which nothing changes is not copied."""
    return walk(node, lambda _, leaf: function(leaf), children)


def move(node: Any, device: torch.device) -> Any:
    def one(leaf: Any) -> Any:
        movable = isinstance(leaf, (Tensor, PackedSequence))
        return leaf.to(device) if movable else leaf

    return map_leaves(one, node)


def part_specs(spec: Any, parts: dict[Any, Any], path: Path) -> list[Any]:
    """What ``in_dims`` or ``out_dims`` says of each part. One value covers them all."""
    if isinstance(spec, dict):
        return [spec.get(key, AUTO) for key in parts]
    if not isinstance(spec, (list, tuple)):
        return [spec] * len(parts)
    if len(spec) != len(parts):
        raise ValueError(f"{len(spec)} dims were given for the {len(parts)} parts of {label(path)}")
    return list(spec)
