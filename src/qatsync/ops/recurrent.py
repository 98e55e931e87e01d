"""The weights of LSTM, GRU and RNN ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _weight_list(args: Sequence[Any]) -> int | None:
    """Where a whole-sequence op lists its weights, packed or not. Cells have no list."""
    if len(args) <= 6:
        return None
    return 3 if isinstance(args[3], list | tuple) else 2


def matrices(args: Sequence[Any]) -> list[Tensor]:
    position = _weight_list(args)
    return list(args[2:4]) if position is None else [w for w in args[position] if w.dim() == 2]


def with_weights(args: list[Any], change: Callable[[Tensor], Tensor]) -> list[Any]:
    """The op's arguments, with ``change`` applied to each weight matrix."""
    position = _weight_list(args)
    if position is None:
        return [*args[:2], change(args[2]), change(args[3]), *args[4:]]
    weights = args[position]
    if not weights[0].is_cuda or torch.compiler.is_compiling():
        changed = [change(w) if w.dim() == 2 else w for w in weights]
    else:
        # cuDNN checks the layout before autocast, which then casts the whole buffer itself.
        with torch.autocast("cuda", enabled=False):
            changed = laid_out_like([change(w) if w.dim() == 2 else w for w in weights], weights)
    return [*args[:position], changed, *args[position + 1 :]]


def laid_out_like(tensors: list[Tensor], originals: Sequence[Tensor]) -> list[Tensor]:
    """Copy ``tensors`` into one buffer laid out as the originals' is, which cuDNN needs."""
    storage = originals[0].untyped_storage()
    if any(w.untyped_storage().data_ptr() != storage.data_ptr() for w in originals):
        return tensors
    pieces, places, end = [], {}, 0
    for index in sorted(range(len(originals)), key=lambda i: int(originals[i].storage_offset())):
        start = int(originals[index].storage_offset())
        if start < end:  # tied weights
            return tensors
        if start > end:
            pieces.append(tensors[0].new_zeros(start - end))
        places[index], end = len(pieces), start + originals[index].numel()
        pieces.append(tensors[index].flatten())
    # cuDNN leaves room for biases that the layer may not have.
    pieces.append(tensors[0].new_zeros(storage.nbytes() // originals[0].element_size() - end))
    parts = torch.cat(pieces).split([len(piece) for piece in pieces])
    return [parts[places[index]].view(w.shape) for index, w in enumerate(originals)]
