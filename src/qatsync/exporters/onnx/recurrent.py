"""Tracing recurrent layers and packed sequences.

torch.export unrolls a recurrent layer, which fixes the length of its input, and cannot pack at all.
"""

import inspect
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_packed_sequence
from torch.overrides import TorchFunctionMode

from qatsync import _torch_private as private


class _Cell(NamedTuple):
    op_type: str
    gates: tuple[int, ...]  # where torch has each of ONNX's
    activation: str | None = None


_CELLS = {
    torch.lstm: _Cell("LSTM", (0, 3, 1, 2)),
    torch.gru: _Cell("GRU", (1, 0, 2)),
    torch.rnn_tanh: _Cell("RNN", (0,), "Tanh"),
    torch.rnn_relu: _Cell("RNN", (0,), "Relu"),
}


class Sequences(TorchFunctionMode):
    def __init__(self) -> None:
        self._packed: list[tuple[Tensor, Tensor]] = []  # batch sizes, and the lengths behind them

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in _CELLS and isinstance(args[3], list | tuple):
            return self._run_packed(_CELLS[func], *args)
        if func in _CELLS:
            return _run_padded(_CELLS[func], *args)
        if func is private.pack_padded_op:
            return self._pack(*args)
        if func is private.pad_packed_op:
            return self._pad(*args)
        if func is Tensor.size and _is_padding():
            return 0  # it compares this with total_length, and _pad takes 0 for "the longest"
        if func is Tensor.__getitem__ and type(args[1]) is int and args[1] == 0:
            for batch_sizes, lengths in self._packed:
                if batch_sizes is args[0]:
                    return lengths.shape[0]
        return func(*args, **(kwargs or {}))

    def _lengths(self, batch_sizes: Tensor) -> Tensor:
        for known, lengths in self._packed:
            if known is batch_sizes:
                return lengths
        return (torch.arange(batch_sizes[0].item())[:, None] < batch_sizes).sum(1)

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        present = _present(lengths, x.shape[0])
        counts = present.sum(1)
        batch_sizes = counts.index_select(0, counts.nonzero().squeeze(1))
        self._packed.append((batch_sizes, lengths))
        return _rows(x, present), batch_sizes

    def _pad(
        self, data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, total: int
    ) -> tuple[Tensor, Tensor]:
        lengths = self._lengths(batch_sizes)
        steps = batch_sizes.shape[0] if type(total) is int and total == 0 else total
        present = _present(lengths, steps)
        present = present.t() if batch_first else present
        spread = _spread(data, lengths, steps, batch_first)
        return torch.where(present[(..., *[None] * (data.dim() - 1))], spread, fill), lengths

    def _run_packed(
        self, cell: _Cell, data: Tensor, batch_sizes: Tensor, state: Any, *rest: Any
    ) -> tuple[Tensor, ...]:
        lengths, steps = self._lengths(batch_sizes), batch_sizes.shape[0]
        y, *state = _run(cell, _spread(data, lengths, steps), lengths.int(), state, *rest)
        return _rows(y, _present(lengths, steps)), *state


def _is_padding() -> bool:
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code is pad_packed_sequence.__code__ for frame, _ in frames)


def _present(lengths: Tensor, steps: int) -> Tensor:
    """Whether each sequence has each step, as ``(steps, batch)``."""
    return torch.arange(steps)[:, None] < lengths


def _rows(x: Tensor, present: Tensor) -> Tensor:
    places = present.nonzero()
    return x[places[:, 0], places[:, 1]]


def _spread(data: Tensor, lengths: Tensor, steps: int, batch_first: bool = False) -> Tensor:
    """The inverse of ``_rows``, with any row where a sequence has ended."""
    present = _present(lengths, steps).long()
    counts = present.sum(1, keepdim=True)
    rows = (counts.cumsum(0) - counts + torch.arange(lengths.shape[0])) * present
    return data[rows.t() if batch_first else rows]


def _run_padded(cell: _Cell, x: Tensor, state: Any, *rest: Any) -> tuple[Tensor, ...]:
    *options, batch_first = rest
    y, *state = _run(cell, x.transpose(0, 1) if batch_first else x, None, state, *options)
    return y.transpose(0, 1) if batch_first else y, *state


def _run(
    cell: _Cell,
    x: Tensor,
    lengths: Tensor | None,
    state: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    _dropout: float,
    _training: bool,
    bidirectional: bool,
) -> list[Tensor]:
    states = [state] if isinstance(state, Tensor) else state
    directions, kinds, hidden = 1 + bidirectional, 4 if has_biases else 2, parameters[1].shape[1]
    if len(parameters) != layers * directions * kinds:
        raise NotImplementedError("ONNX has no LSTM with proj_size")
    if x.shape[-1] != parameters[0].shape[-1]:  # which also tells the tracer that it is fixed
        raise ValueError(f"the layer takes {parameters[0].shape[-1]} features, not {x.shape[-1]}")
    finals = []
    for layer in range(layers):
        own = parameters[layer * directions * kinds : (layer + 1) * directions * kinds]
        w, r, *biases = (_stacked(own[kind::kinds], cell) for kind in range(kinds))
        initial = [each[layer * directions : (layer + 1) * directions] for each in states]
        steps, batch = x.shape[:2]
        y, *final = torch.onnx.ops.symbolic_multi_out(
            cell.op_type,
            [x, w, r, torch.cat(biases, 1) if biases else None, lengths, *initial],
            _attributes(cell, hidden, directions),
            dtypes=[x.dtype] * (1 + len(states)),
            shapes=[(steps, directions, batch, hidden), *(each.shape for each in initial)],
        )
        x = torch.cat(y.unbind(1), dim=2)
        finals.append(final)
    return [x, *map(torch.cat, zip(*finals, strict=True))]


def _stacked(directions: Sequence[Tensor], cell: _Cell) -> Tensor:
    size = directions[0].shape[0] // len(cell.gates)
    rows = torch.tensor([gate * size + row for gate in cell.gates for row in range(size)])
    return torch.stack([each.index_select(0, rows) for each in directions])


def _attributes(cell: _Cell, hidden: int, directions: int) -> dict[str, Any]:
    attributes: dict[str, Any] = {"hidden_size": hidden}
    attributes["direction"] = "forward" if directions == 1 else "bidirectional"
    if cell.op_type == "GRU":
        attributes["linear_before_reset"] = 1
    if cell.activation is not None:
        attributes["activations"] = [cell.activation] * directions
    return attributes
