"""SyncBatchNorm as a plain batch norm, which the interceptor syncs, on any device."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from qatsync import _torch_private as private


def is_stock(norm: nn.Module) -> bool:
    """Whether a module is a batch norm whose forward is torch's own."""
    return type(norm).forward in (private.BatchNorm.forward, nn.SyncBatchNorm.forward)


def unsynced(norm: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """``forward``, which someone else wrote and which may call SyncBatchNorm's."""
    if norm.training and dist.is_available() and dist.is_initialized():
        return functools.partial(_with_detour, norm, forward)
    return forward


def _with_detour(norm: nn.Module, forward: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    detour = _Detour(norm)
    setattr(norm, private.SYNC_NORM_CHECK, detour.begin)
    try:
        with detour:
            return forward(*args, **kw)
    finally:
        detour.end()
        # torch.compile cannot delete the attribute.
        setattr(norm, private.SYNC_NORM_CHECK, _no_detour)


def _no_detour(_: Tensor) -> None:
    pass


class _Detour(TorchFunctionMode):
    """``super().forward`` cannot be replaced on an instance, but a check that it begins with can.

    From that check on the module is in eval mode, in which it goes straight to ``F.batch_norm``.
    That call is then answered with the plain batch norm's forward, in training mode again.
    """

    def __init__(self, norm: Any) -> None:
        self.norm, self.begun = norm, False

    def begin(self, _: Tensor) -> None:
        self.begun = self.norm.training
        self.norm.training = False

    def end(self) -> None:
        if self.begun:
            self.begun, self.norm.training = False, True

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is not F.batch_norm or not self.begun:
            return func(*args, **(kwargs or {}))
        self.end()
        return private.BatchNorm.forward(self.norm, args[0])
