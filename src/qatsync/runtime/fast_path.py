"""A shortcut for torch's commonest layers, whose forward is one known op.

An eager step is bound by Python, and reaching the interceptor through torch's dispatch costs as
much as all that it then does. So these layers hand their op to the frame themselves.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qatsync import _torch_private as private
from qatsync.ops.table import OPS
from qatsync.runtime import stand_in
from qatsync.runtime.frame import Frame

Call = tuple[Any, ...] | None  # the function and its arguments, or None if forward does more


def _conv(m: Any, x: Tensor) -> Call:
    if m.padding_mode != "zeros":
        return None
    return F.conv2d, x, m.weight, m.bias, m.stride, m.padding, m.dilation, m.groups


def _norm(m: Any, x: Tensor) -> Call:
    if stand_in.dim(x) != 4 or (mean := m.running_mean) is None:
        return None
    if not m.training:
        return F.batch_norm, x, mean, m.running_var, m.weight, m.bias, False, 0.0, m.eps
    count = m.num_batches_tracked
    if count is None or m.momentum is None or not m.track_running_stats or private.in_backward():
        return None
    count.add_(1)
    return F.batch_norm, x, mean, m.running_var, m.weight, m.bias, True, m.momentum, m.eps


_CALLS: dict[type, Callable[[Any, Tensor], Call]] = {
    nn.Conv2d: _conv,
    nn.BatchNorm2d: _norm,
    nn.Linear: lambda m, x: (F.linear, x, m.weight, m.bias),
    nn.ReLU: lambda m, x: (F.relu, x, m.inplace),
    nn.ReLU6: lambda m, x: (F.hardtanh, x, m.min_val, m.max_val, m.inplace),
    nn.SiLU: lambda m, x: (F.silu, x, m.inplace),
}
_FORWARDS = {cls: cls.forward for cls in _CALLS}  # type: ignore[attr-defined]


def _can_count(frame: Frame) -> bool:
    """Whether ``_norm`` may raise num_batches_tracked: only if this path then runs the op."""
    return not frame.module.training or (F.batch_norm in OPS and not frame.state.frozen_batch_norm)


def run(frame: Frame, x: Any) -> Tensor | None:
    """The module's output, or None if it is no such layer or another torch mode is active."""
    cls = type(frame.module)
    if torch.compiler.is_compiling() or cls.forward is not _FORWARDS.get(cls):
        return None
    if private.mode_count() != 1 or not isinstance(x, Tensor):
        return None
    if cls is nn.BatchNorm2d and not _can_count(frame):
        return None
    caller = private.pop_mode()
    try:
        call = _CALLS[cls](frame.module, x)
        return None if call is None else frame.run_only_op(call[0], call[1:])
    finally:
        private.push_mode(caller)
