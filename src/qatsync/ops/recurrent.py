"""LSTM, GRU and RNN: several weights inside one op, whose activations stay in float."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from qatsync.ops.base import Function, Keywords, Rows, Runner, WeightedOp
from qatsync.ops.sites import OpPlan


@dataclass(frozen=True)
class Recurrent(WeightedOp):
    has_one_weight: ClassVar[bool] = False

    def weights(self, args: list[Any]) -> list[Tensor]:
        position = _weight_list(args)
        return args[2:4] if position is None else [w for w in args[position] if w.dim() == 2]

    def macs(self, args: list[Any], result: Any) -> int:
        return args[0].shape[:-1].numel() * sum(weight.numel() for weight in self.weights(args))

    def run(
        self, runner: Runner, plan: OpPlan, func: Function, args: list[Any], rest: Keywords
    ) -> Any:
        if (site := plan.weight) is not None and runner.quantizes():
            args = _with_weights(args, lambda weight: runner.quantize_weight(site, weight))
        return func(*args, **rest)


def _weight_list(args: Sequence[Any]) -> int | None:
    """Where a whole-sequence op lists its weights, packed or not. Cells have no list."""
    if len(args) <= 6:
        return None
    return 3 if isinstance(args[3], list | tuple) else 2


def _with_weights(args: list[Any], change: Callable[[Tensor], Tensor]) -> list[Any]:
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


ROWS: Rows = [
    (Recurrent("lstm", modules=(nn.LSTM, nn.LSTMCell)), [torch.lstm, torch.lstm_cell]),
    (Recurrent("gru", modules=(nn.GRU, nn.GRUCell)), [torch.gru, torch.gru_cell]),
    (
        Recurrent("rnn", modules=(nn.RNN, nn.RNNCell)),
        [torch.rnn_tanh, torch.rnn_relu, torch.rnn_tanh_cell, torch.rnn_relu_cell],
    ),
]
