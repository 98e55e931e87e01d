"""Joining the replicas' values into the value for the whole batch."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from qatsync._trees import ATOMS, Path, cycle_error, is_numeric_array, is_record, label, with_parts
from qatsync.data_parallel import structure
from qatsync.data_parallel.axes import Axes, Evidence, Unmergeable
from qatsync.data_parallel.folded import Folded
from qatsync.data_parallel.split import join_packed
from qatsync.data_parallel.structure import AUTO


def combine(rule: str, values: Sequence[Any], rows: Sequence[int]) -> Any:
    """Reduce numbers, or tensors on one device. A mean weighs each by its rows."""
    if rule == "mean":
        return reduce(
            operator.add, [v * (n / sum(rows)) for v, n in zip(values, rows, strict=True)]
        )
    if rule == "sum":
        return reduce(operator.add, values)
    if isinstance(values[0], Tensor):
        return reduce(torch.minimum if rule == "min" else torch.maximum, values)
    return min(values) if rule == "min" else max(values)


def agree(values: Sequence[Any]) -> bool:
    first = values[0]
    if isinstance(first, Tensor):
        return all(_same_tensor(first, value) for value in values[1:])
    return all(_same_object(first, value) for value in values[1:])


def _same_object(first: Any, other: Any) -> bool:
    if other is first or (other == first) is True:
        return True
    # A helper object that each replica built from the same settings.
    if type(other) is not type(first) or not is_record(first) or not vars(first):
        return False
    settings = [*vars(first).values(), *vars(other).values()]
    return all(type(each) in ATOMS for each in settings) and vars(first) == vars(other)


def _same_tensor(first: Tensor, other: Tensor) -> bool:
    if first.shape != other.shape:
        return False
    a, b = first.detach().to_dense(), other.detach().to_dense().to(first.device, first.dtype)
    # Only different kinds of device may round differently.
    rounding = first.is_floating_point() and first.device.type != other.device.type
    slack = torch.finfo(a.dtype).eps ** 0.5 if rounding else 0.0
    return a.equal(b) or torch.allclose(a, b, rtol=slack, atol=slack / 100, equal_nan=True)


@dataclass
class Gather:
    """Merges attributes. What cannot be known raises Unmergeable."""

    rows: Sequence[int]
    home: torch.device  # where the first value was computed
    device: torch.device  # where the result goes
    axes: Axes
    folded: Folded
    evidence: Evidence
    original: Callable[[Any], Any]  # the original's object, given a replica's stand-in for it
    warn: Callable[[str, str], None]
    joined: dict[str, int]  # the axis along which each tensor was joined
    _open: set[int] = field(default_factory=set)  # the structures around the present value

    def merge(self, values: Sequence[Any], spec: Any, path: Path) -> Any:
        first = values[0]
        if spec is None or spec == "first":
            return self.first(first)
        if isinstance(first, Tensor):
            return self._tensors(values, spec, path)
        if any(type(value) is not type(first) for value in values) and not _numbers(values):
            kinds = ", ".join(type(value).__name__ for value in values)
            raise Unmergeable(f"the replicas' types for {label(path)} differ: {kinds}")
        if isinstance(first, PackedSequence):
            return join_packed(values, self.device)
        if is_numeric_array(first) and first.ndim:
            merged = self._tensors([torch.tensor(value) for value in values], spec, path)
            return merged.cpu().numpy()
        parts = structure.children(first)
        if parts is None:
            return self._leaves(values, spec, path)
        source = self.original(first)
        if source is not first:
            return source
        if id(first) in self._open:
            raise cycle_error(first, path)
        self._open.add(id(first))
        try:
            return self._structures(values, parts, spec, path)
        finally:
            self._open.remove(id(first))

    def first(self, value: Any) -> Any:
        source = self.original(value)
        if source is not value:
            return source
        return structure.map_leaves(lambda leaf: self._place(self.original(leaf)), value)

    def _place(self, leaf: Any) -> Any:
        moves = isinstance(leaf, Tensor) and leaf.device == self.home
        return leaf.to(self.device) if moves else leaf

    def _structures(self, values: Sequence[Any], parts: Any, spec: Any, path: Path) -> Any:
        first = values[0]
        if type(first) in (list, tuple) and self._by_sample(values, spec, path):
            return type(first)(structure.move(item, self.device) for item in chain(*values))
        others: list[Any] = [structure.children(value) or {} for value in values[1:]]
        if any(other.keys() != parts.keys() for other in others):
            sizes = " and ".join(str(list(each)) for each in (parts, *others))
            raise Unmergeable(f"the replicas' {label(path)} have different parts: {sizes}")
        if isinstance(spec, dict) and (unknown := spec.keys() - parts.keys() - _fields(first)):
            raise ValueError(f"{label(path)} has no {sorted(unknown)}, only {list(parts)}")
        merged = {
            key: self.merge([part, *[other[key] for other in others]], own, (*path, key))
            for (key, part), own in zip(
                parts.items(), structure.part_specs(spec, parts, path), strict=True
            )
        }
        return with_parts(first, merged)

    def _by_sample(self, values: Sequence[Any], spec: Any, path: Path) -> bool:
        lengths = list(map(len, values))
        if type(spec) is int and min(lengths) != max(lengths):
            return True
        if isinstance(spec, (dict, list, tuple)):
            return False
        if type(values[0]) is tuple and lengths != list(self.rows):
            return False
        return self.axes.find(path, values, self.rows, self.evidence) is not None

    def _leaves(self, values: Sequence[Any], spec: Any, path: Path) -> Any:
        if _numbers(values) and spec in ("mean", "sum", "min", "max"):
            return combine(spec, values, self.rows)
        counts = all(type(value) is int for value in values)
        if counts and self.axes.find(path, values, self.rows, self.evidence) is not None:
            self.joined[label(path)] = 0
            return sum(values)
        values = [self.original(value) for value in values]
        return values[0] if agree(values) else self.disagreeing(values, path)

    def _tensors(self, values: Sequence[Any], spec: Any, path: Path) -> Any:
        if spec == AUTO:
            values = self.folded.unsqueeze(path, values, self.rows, self.evidence)
        first = values[0]
        if not all(isinstance(v, Tensor) and v.dim() == first.dim() for v in values):
            raise Unmergeable(f"{label(path)} is not a tensor of one rank in every replica")
        if isinstance(spec, (dict, list, tuple)):
            raise ValueError(f"dims with parts were given for {label(path)}, a tensor")
        if type(spec) is int:
            return self.cat(values, spec, path)
        if spec != AUTO:
            if any(value.shape != first.shape for value in values):
                raise Unmergeable(f"{label(path)} has no {spec}: {_shapes(values)}")
            return combine(spec, self._together(values), self.rows)
        if isinstance(first, torch.nn.Parameter) and agree(values):
            return self.first(first)
        return self._along_batch(values, path)

    def _along_batch(self, values: Sequence[Tensor], path: Path) -> Any:
        first = values[0]
        axis = self.axes.find(path, values, self.rows, self.evidence) if first.dim() else None
        key = self.evidence.context, path, first.dim()
        if axis is None:
            # Its size may depend on the data, as after selecting rows with a mask. Later calls may
            # then select the same number from every chunk.
            uneven = [a for a, n in enumerate(first.shape) if any(v.shape[a] != n for v in values)]
            if uneven:
                self.axes.ragged[key] = uneven[0]
            elif key not in self.axes.ragged:
                return self.without_axis(values, path)
            return self.cat(values, self.axes.ragged[key], path)
        each = first.shape[axis] // self.rows[0]
        if key in self.axes.ragged or each < 2 or first.numel() == 0:
            return self.cat(values, axis, path)
        blocks = self.folded.blocks(path, axis, each, self.evidence)
        if blocks == 1:
            return self.cat(values, axis, path)
        parts = [value.unflatten(axis, (blocks, -1)) for value in self._together(values)]
        return torch.cat(parts, axis + 1).flatten(axis, axis + 1)

    def cat(self, values: Sequence[Tensor], axis: int, path: Path) -> Tensor:
        parts = self._together(values)
        if parts[0].dim() == 0:
            return torch.stack(parts)
        try:
            result = torch.cat(parts, axis)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError) as error:
            raise Unmergeable(
                f"{label(path)} cannot be joined along axis {axis}: {_shapes(values)}"
            ) from error
        self.joined[label(path)] = axis
        return result

    def _together(self, values: Sequence[Tensor]) -> list[Tensor]:
        # What forward put on the CPU, such as lengths, stays there.
        device = self.device if values[0].device == self.home else values[0].device
        return [value.to(device, values[0].dtype) for value in values]

    def without_axis(self, values: Sequence[Tensor], path: Path) -> Any:
        return self.first(values[0]) if agree(values) else self.disagreeing(values, path)

    def disagreeing(self, values: Sequence[Any], path: Path) -> Any:
        raise Unmergeable(f"{label(path)} has no batch axis and differs between replicas")


class GatherOutput(Gather):
    """Where the answer cannot be known, gives what torch.nn.DataParallel does, and says so."""

    def without_axis(self, values: Sequence[Tensor], path: Path) -> Any:
        name = label(path)
        if values[0].numel() != 1:
            if agree(values):
                return self.first(values[0])
            self.warn(
                name,
                f"{name} has no batch axis and differs between replicas, so their values are "
                'concatenated. Say "mean", "sum", an axis or None for it in out_dims.',
            )
        elif self.rows[0] != self.rows[-1]:
            self.warn(
                name,
                f"{name} is one number for each chunk, and the chunks have {list(self.rows)} rows, "
                'so a plain mean is not the mean of the batch. Say "mean" or "sum" in out_dims.',
            )
        return self.cat(values, self.axes.dim if values[0].dim() > self.axes.dim else 0, path)

    def disagreeing(self, values: Sequence[Any], path: Path) -> Any:
        name = label(path)
        self.warn(
            name,
            f"{name} differs between replicas, and the first one's is returned. Say "
            '"mean", "sum" or None for it in out_dims.',
        )
        return values[0]


def _numbers(values: Sequence[Any]) -> bool:
    return all(isinstance(value, (int, float)) for value in values)


def _fields(node: Any) -> set[str]:
    """A ModelOutput leaves out the fields that are None, as its loss is without labels."""
    return set(getattr(type(node), "__dataclass_fields__", ()))


def _shapes(values: Sequence[Tensor]) -> str:
    return "the replicas' shapes are " + ", ".join(str(tuple(value.shape)) for value in values)
