"""Intercepting the operations whose result for one row depends on the other rows."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qatsync._torch_private import pack_padded_op, pad_packed_op
from qatsync.data_parallel.batch_norm import batch_norm
from qatsync.data_parallel.observers import fused_observer
from qatsync.data_parallel.seat import Seat, current_seat, this_thread


def _pad_packed(
    seat: Seat, data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, length: int
) -> Any:
    """Pad to the longest sequence of the batch, not of the chunk."""
    if int(batch_sizes[0]) == seat.rows and seat.can_meet():
        length = max(seat.exchange("pad_packed_sequence", lambda: length))
    return pad_packed_op(data, batch_sizes, batch_first, padding, length)


def _native_batch_norm(seat: Seat, x: Tensor, *args: Any) -> Tensor:
    weight, bias, mean, variance, training, momentum, eps, _ = args
    return batch_norm(seat, x, mean, variance, weight, bias, training, momentum, eps)


def _pack_padded(seat: Seat | None, x: Tensor, lengths: Tensor, *rest: Any) -> Any:
    """Lengths went to the replica's device with the other arguments, but belong on the CPU."""
    return pack_padded_op(x, lengths.cpu(), *rest)


_ALONE: dict[Any, Callable[..., Any]] = {pack_padded_op: _pack_padded}
_TOGETHER: dict[Any, Callable[..., Any]] = {
    **_ALONE,
    F.batch_norm: batch_norm,
    torch.batch_norm: _native_batch_norm,
    torch.fused_moving_avg_obs_fake_quant: fused_observer,
    pad_packed_op: _pad_packed,
}


class WholeBatch(TorchFunctionMode):
    """Active in one replica's thread for one call. With no seat, the replica meets nobody."""

    def __init__(self, seat: Seat | None) -> None:
        self._seat = seat
        self._handlers = _ALONE if seat is None else _TOGETHER

    def call(self, module: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        outer, this_thread.seat = current_seat(), self._seat
        try:
            with self:
                return module(*args, **kwargs)
        finally:
            this_thread.seat = outer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = self._handlers.get(func)
        if handler is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        if torch.compiler.is_compiling():
            handler = torch.compiler.disable(handler)
        return handler(self._seat, *args, **(kwargs or {}))
