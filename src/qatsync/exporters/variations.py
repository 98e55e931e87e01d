"""Inputs that are made up from the example, to check a file at other values and sizes.

A model may take an input that makes no sense, such as offsets out of order, and then neither it nor
a runtime is right. So each input is made in two ways, and a file is at fault only if it fails both.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Axis(NamedTuple):
    input: int
    dim: int

    def size(self, inputs: Sequence[Tensor]) -> int:
        return inputs[self.input].shape[self.dim]


def as_asked(asked: Any, names: list[str], example: Sequence[Tensor]) -> dict[Axis, str | None]:
    if not isinstance(asked, Mapping):
        raise TypeError(f"dynamic_axes must be a dict such as {{{names[0]!r}: [0]}}, not {asked!r}")
    axes: dict[Axis, str | None] = {}
    for name, dims in asked.items():
        if name not in names:
            raise ValueError(f"dynamic_axes names {name!r}, but the inputs are {', '.join(names)}")
        if not isinstance(dims, Collection):
            raise TypeError(f"dynamic_axes[{name!r}] must be a list or a dict, not {dims!r}")
        rank = example[names.index(name)].dim()
        for dim in dims:
            if not isinstance(dim, int) or not -rank <= dim < rank:
                raise ValueError(f"dynamic_axes: {name} has {rank} axes, so no axis {dim!r}")
            label = dims[dim] if isinstance(dims, Mapping) else None
            axes[Axis(names.index(name), dim % rank)] = label
    return axes


def describe(axes: Collection[Axis], names: Sequence[str]) -> str:
    return " and ".join(f"axis {dim} of {names[place]}" for place, dim in axes)


def with_other_values(example: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Two inputs of the example's shapes."""
    generator = torch.Generator().manual_seed(0)

    def noisy(x: Tensor) -> Tensor:
        return x + _spread(x) / 2 * torch.randn(x.shape, generator=generator)

    def damped(x: Tensor) -> Tensor:  # keeps signs and zeros
        return x * torch.empty_like(x).uniform_(0.25, 1.0, generator=generator)

    for change, shift in ((noisy, 1), (damped, -1)):
        moved = (_rolled(x, shift) for x in example)
        yield [change(x) if x.is_floating_point() and x.numel() else x for x in moved]


def with_other_statistics(example: Sequence[Tensor]) -> list[Tensor]:
    """An input of the example's shapes. Noise or another order would keep a batch's mean."""

    def moved(x: Tensor) -> Tensor:
        if x.is_floating_point():
            return x + _spread(x) if x.numel() else x
        # Smaller ids are still valid, masks stay, and no length becomes 0.
        return x if x.dtype == torch.bool or x.is_complex() else x.where(x < 2, x - x // 2)

    inputs = list(map(moved, next(with_other_values(example))))
    if all(map(torch.equal, inputs, example)):  # such as tokens that are all 0 or all 1
        inputs[0] = (inputs[0] == 0).to(inputs[0].dtype)
    return inputs


def _spread(x: Tensor) -> float:
    return x.std(correction=0).nan_to_num(0.0, 0.0, 0.0).item() or 1.0


def _rolled(x: Tensor, shift: int) -> Tensor:
    if x.dim() == 0 or (not x.is_floating_point() and _is_sorted(x)):
        return x
    return x.roll(shift, -1)


def _is_sorted(x: Tensor) -> bool:
    """As offsets, lengths, positions and padding masks are, along the last axis."""
    steps = x.long().diff()
    return bool((steps >= 0).all() or (steps <= 0).all())


def with_size(
    example: Sequence[Tensor], axes: Collection[Axis], size: int, free: Collection[Axis]
) -> Iterator[list[Tensor]]:
    """Two inputs in which ``axes`` have this size. Other ``free`` axes may have to follow."""
    sizes = _with_mask_lengths(example, dict.fromkeys(axes, size), free)
    if min(sizes.values(), default=1) > 0:
        yield _stretched(example, sizes)
        yield tiled(example, sizes)


def tiled(inputs: Sequence[Tensor], sizes: Mapping[Axis, int]) -> list[Tensor]:
    """The inputs, cut or repeated along some axes."""
    result = list(inputs)
    for (position, dim), size in sizes.items():
        x = result[position]
        result[position] = x.index_select(dim, torch.arange(size) % x.shape[dim])
    return result


def _stretched(inputs: Sequence[Tensor], sizes: Mapping[Axis, int]) -> list[Tensor]:
    """Unlike tiling, this keeps what is sorted in order, and makes no ties for ``topk``."""
    result = list(inputs)
    for (position, dim), size in sizes.items():
        x = result[position]
        places = torch.linspace(0, x.shape[dim] - 1, size).round().long()
        x = x.index_select(dim, places)
        if x.is_floating_point() and not _is_mask(inputs[position]):
            repeats = torch.arange(size) - torch.searchsorted(places, places)
            x = x * (1 - repeats / (2 * repeats.max() + 2)).view(-1, *[1] * (x.dim() - dim - 1))
        result[position] = x
    for axis, size in sizes.items():
        for position, x in enumerate(inputs):
            if axis.dim == 0 and position != axis.input and _are_offsets(x, axis.size(inputs)):
                is_end = result[position] == axis.size(inputs)
                result[position] = result[position].clamp(max=size).masked_fill(is_end, size)
    return result


def _are_offsets(x: Tensor, length: int) -> bool:
    """Whether ``x`` could say where each bag or sequence starts, in a list of this length."""
    if x.dim() != 1 or x.dtype not in (torch.int32, torch.int64) or len(x) in (0, length):
        return False
    return bool(x[0] == 0 and 0 <= x[-1] <= length) and _is_sorted(x)


def _is_mask(x: Tensor) -> bool:
    return x.numel() > 0 and bool(((x == x.min()) | (x == x.max())).all())


def _with_mask_lengths(
    example: Sequence[Tensor], sizes: dict[Axis, int], free: Collection[Axis]
) -> dict[Axis, int]:
    """A mask that covers cached and new tokens must stay as long as both together."""
    masks = {axis.input for axis in free if _is_mask(example[axis.input])}
    sizes = dict(sizes)
    for total in [axis for axis in free if axis.input in masks and axis.dim]:
        length = total.size(example)
        others = [axis for axis in free if axis.dim and axis.input != total.input]
        if any(axis.size(example) == length and axis.input not in masks for axis in others):
            continue
        pairs = itertools.combinations(others, 2)
        parts = [(a, b) for a, b in pairs if a.size(example) + b.size(example) == length]
        if moved := [pair for pair in parts if not sizes.keys().isdisjoint(pair)]:
            sizes[total] = sum(sizes.get(axis, axis.size(example)) for axis in moved[0])
        elif parts and total in sizes:
            new = parts[0][0]
            cached = [b for a, b in parts if a == new]
            sizes |= dict.fromkeys(cached, sizes[total] - new.size(example))
    return sizes
