"""Cutting a call's arguments into one part for each replica."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from qatsync._trees import Path, label, with_parts
from qatsync.data_parallel import structure

SAMPLES = "samples"


class Layout(NamedTuple):
    """How many rows a call has, and where: an axis or SAMPLES, for each part that is split."""

    rows: int
    axes: dict[Path, Any]

    def describe(self) -> str:
        return ", ".join(
            label(path) + (" by sample" if axis == SAMPLES else f" along axis {axis}")
            for path, axis in self.axes.items()
        )


class Share(NamedTuple):
    """The rows that one replica gets."""

    rows: Sequence[int]
    total: int
    device: torch.device
    # Views of one tensor have one version, so an in-place op on one would spoil the others' graphs.
    copy: bool = True


def shares(rows: int, devices: Sequence[torch.device]) -> list[Share]:
    """The chunks of ``torch.chunk``, which may be fewer than the devices."""
    size = max(-(-rows // len(devices)), 1)
    return [
        Share(range(start, min(start + size, rows)), rows, device, copy=start > 0)
        for start, device in zip(range(0, rows, size), devices, strict=False)
    ]


def take(tensor: Tensor, axis: int | None, share: Share) -> Tensor:
    """A replica's rows of a tensor, each of which may span several entries of the axis."""
    if axis is None:
        return tensor.to(share.device, copy=share.copy)
    rows, each = share.rows, tensor.shape[axis] // share.total
    if isinstance(rows, range):
        part = tensor.narrow(axis, rows.start * each, len(rows) * each)
    else:
        part = torch.cat([tensor.narrow(axis, row * each, each) for row in rows], axis)
    if axis != 0 and tensor.is_contiguous() and not part.is_contiguous():
        # cuDNN and view() need it as contiguous as it came.
        return part.contiguous().to(share.device)
    return part.to(share.device, copy=share.copy)


def cut(node: Any, axes: dict[Path, Any], share: Share, path: Path = (), axis: Any = None) -> Any:
    axis = axes.get(path, axis)
    if isinstance(node, Tensor):
        return take(node, axis, share)
    if isinstance(node, PackedSequence):
        return structure.move(node, share.device) if axis is None else _take_packed(node, share)
    if axis == SAMPLES:
        if not isinstance(node, (list, tuple)):  # a NumPy array
            return node[list(share.rows)]
        return type(node)([cut(node[row], {}, share) for row in share.rows])
    parts = structure.children(node)
    if parts is None:
        return node
    taken = {key: cut(part, axes, share, (*path, key), axis) for key, part in parts.items()}
    if type(node) is dict:
        return taken
    return node if all(taken[key] is parts[key] for key in parts) else with_parts(node, taken)


def _take_packed(packed: PackedSequence, share: Share) -> PackedSequence:
    padded, lengths = pad_packed_sequence(packed)
    return pack_padded_sequence(
        take(padded, 1, share),
        lengths[list(share.rows)],
        enforce_sorted=packed.sorted_indices is None,
    )


def join_packed(parts: Sequence[PackedSequence], device: torch.device) -> PackedSequence:
    longest = max(len(part.batch_sizes) for part in parts)
    padded = [pad_packed_sequence(part, total_length=longest) for part in parts]
    lengths = torch.cat([lengths for _, lengths in padded])
    in_order = all(part.sorted_indices is None for part in parts)
    return pack_padded_sequence(
        torch.cat([data.to(device) for data, _ in padded], 1),
        lengths,
        enforce_sorted=in_order and bool((lengths[:-1] >= lengths[1:]).all()),
    )
