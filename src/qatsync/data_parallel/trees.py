"""Taking nested arguments and outputs apart, and putting them together again."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from qatsync._containers import ATOMS, is_record, parts_of, tensors_within, with_parts

Path = tuple[Any, ...]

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


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    parts = children(node)
    if parts is None:
        yield path, node
    else:
        for key, part in parts.items():
            yield from leaves(part, (*path, key))


def tensors(node: Any) -> list[Tensor]:
    found = (leaf.data if isinstance(leaf, PackedSequence) else leaf for _, leaf in leaves(node))
    return [leaf for leaf in found if isinstance(leaf, Tensor)]


def map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    """Apply a function to every leaf. A structure in which nothing changes is not copied."""
    parts = children(node)
    if parts is None:
        return function(node)
    mapped = {key: map_leaves(function, part) for key, part in parts.items()}
    return node if all(mapped[key] is parts[key] for key in parts) else with_parts(node, mapped)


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


def label(path: Path) -> str:
    return ".".join(map(str, path))
