"""Lasting copies of a list of tensors on other devices, refreshed a bucket at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from qatsync._torch_private import tensor_versions

BUCKET_BYTES = 64 << 20
_requires_grad = attrgetter("requires_grad")


def can_mirror(tensor: Tensor) -> bool:
    """Whether a tensor is fully described by its bytes, shape and strides."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
        and not (tensor.is_conj() or tensor.is_neg())
    )


@dataclass
class _Piece:
    """A stretch of one storage, and the same bytes on each device."""

    members: list[int]
    source: Tensor
    copies: list[Tensor]


@dataclass
class _Bucket:
    pieces: list[_Piece]
    sent: Tensor | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.sources = [piece.source for piece in self.pieces]
        self.sizes = [len(source) for source in self.sources]
        self.targets = [list(row) for row in zip(*(p.copies for p in self.pieces), strict=True)]
        self.devices = [row[0].device for row in self.targets]

    def send(self, surely_changed: bool) -> bool:
        flat = torch.cat(self.sources)
        if not surely_changed and self.sent is not None and torch.equal(flat, self.sent):
            return False
        self.sent = flat
        for device, targets in zip(self.devices, self.targets, strict=True):
            torch.split_with_sizes_copy(flat.to(device), self.sizes, out=targets)
        return True

    def altered(self) -> Iterable[int]:
        assert self.sent is not None
        for row in (self.sources, *self.targets):
            now = torch.cat(row).to(self.sent.device)
            if not torch.equal(now, self.sent):
                pairs = zip(now.split(self.sizes), self.sent.split(self.sizes), strict=True)
                for piece, pair in zip(self.pieces, pairs, strict=True):
                    if not torch.equal(*pair):
                        yield from piece.members


class Mirror:
    """``copies[d][i]`` is ``tensors[i]`` on ``devices[d]``, and sends its gradient back.

    Bytes travel together, whatever their dtype, but each copy owns its storage, so that resizing
    one cannot run into the next. Tensors that share a storage keep their places in it, which is
    what keeps an LSTM's weights flat.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        devices: Sequence[torch.device],
        bucket_bytes: int = BUCKET_BYTES,
    ) -> None:
        self.tensors = list(tensors)
        self.copies: list[list[Tensor]] = [list(tensors) for _ in devices]
        with torch.inference_mode(False), torch.enable_grad():
            pieces = [self._allocate(group, devices) for group in _by_storage(tensors)]
            self._all = [*tensors, *(copy for row in self.copies for copy in row)]
            self._places = [_view(t.untyped_storage(), t, t.storage_offset()) for t in self._all]
        self._buckets = _fill_buckets(pieces, bucket_bytes) if devices else []
        self._trainable = list(map(_requires_grad, tensors))
        self._versions: list[int] = []

    def _allocate(self, group: list[int], devices: Sequence[torch.device]) -> _Piece:
        first = self.tensors[group[0]]
        start, size = _extent(first) if len(group) == 1 else (0, first.untyped_storage().nbytes())
        word = torch.int32 if start % 4 == 0 and size % 4 == 0 else torch.uint8
        source = torch.empty(0, dtype=word, device=first.device)
        if size:
            start, size = start // word.itemsize, size // word.itemsize
            source.set_(first.untyped_storage(), start, (size,), (1,))
        piece = _Piece(group, source, [torch.empty_like(source, device=d) for d in devices])
        for row, words in zip(self.copies, piece.copies, strict=True):
            for index in group:
                tensor = self.tensors[index]
                offset = tensor.storage_offset() if len(group) > 1 else 0
                row[index] = _stand_in(tensor, _view(words.untyped_storage(), tensor, offset))
        return piece

    def fits(self) -> bool:
        """False once a tensor or a copy was resized, given other memory, frozen or unfrozen."""
        return (
            all(map(Tensor.is_set_to, self._all, self._places))
            and list(map(_requires_grad, self.tensors)) == self._trainable
        )

    def refresh(self, always: bool = False) -> int:
        """Bring the copies up to date, and return how many buckets that took."""
        versions = tensor_versions(self._all)
        # A write through .data or by a fused kernel moves no version, so only bytes prove a match.
        changed = always or versions != self._versions
        self._versions = versions
        return sum([bucket.send(changed) for bucket in self._buckets])

    def written(self, thorough: bool = False) -> set[int]:
        """The tensors written on any device since the refresh. Being thorough reads the bytes."""
        found: set[int] = set()
        count, versions = len(self.tensors), tensor_versions(self._all)
        if versions != self._versions:
            found = {i % count for i, v in enumerate(versions) if v != self._versions[i]}
        if thorough:
            unseen = {index for bucket in self._buckets for index in bucket.altered()}
            pairs = enumerate(zip(self._all, self._places, strict=True))
            unseen |= {i % count for i, (tensor, place) in pairs if not tensor.is_set_to(place)}
            if unseen:
                self._versions = []
            found |= unseen
        return found


class _Link(torch.autograd.Function):
    """Joins a copy to its original. It saves nothing, so one node serves every later backward."""

    @staticmethod
    def forward(ctx: Any, original: Tensor, copy: list[Tensor]) -> Tensor:
        ctx.device = original.device
        ctx.set_materialize_grads(False)
        return copy[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else grad.to(ctx.device), None


def _stand_in(tensor: Tensor, copy: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        copy = nn.Parameter(copy, requires_grad=False)
    vars(copy).update(vars(tensor))
    # In a list, the copy is no input of the node, so it is not made a view of itself.
    return _Link.apply(tensor, [copy]) if tensor.requires_grad else copy


def _view(storage: torch.UntypedStorage, like: Tensor, offset: Any) -> Tensor:
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, offset, like.shape, like.stride())


def _extent(tensor: Tensor) -> tuple[int, int]:
    """The first byte of a tensor in its storage, and how many bytes it spans."""
    if tensor.numel() == 0:
        return 0, 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) * tensor.itemsize, (last + 1) * tensor.itemsize


def _by_storage(tensors: Sequence[Tensor]) -> list[list[int]]:
    groups: dict[Any, list[int]] = {}
    for index, tensor in enumerate(tensors):
        storage = tensor.untyped_storage()
        key = (tensor.device, storage.data_ptr(), storage.nbytes()) if tensor.numel() else index
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def _fill_buckets(pieces: list[_Piece], limit: int) -> list[_Bucket]:
    groups: list[list[_Piece]] = []
    filling: dict[Any, tuple[list[_Piece], int]] = {}
    for piece in pieces:
        size, kind = piece.source.nbytes, (piece.source.device, piece.source.dtype)
        if size == 0:
            continue
        group, used = filling.get(kind, ([], 0))
        if not group or used + size > limit:
            group, used = [], 0
            groups.append(group)
        group.append(piece)
        filling[kind] = group, used + size
    return [_Bucket(group) for group in groups]
