"""The methods that a module had before qatsync put its own on the instance."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from qatsync import _torch_private as private
from qatsync.interception import sync_norm


def can_wrap(module: nn.Module) -> bool:
    """Containers such as ModuleList count, since modules can be replaced in them."""
    return not isinstance(module, torch.jit.ScriptModule)


def original(module: nn.Module, name: str, shadowed: Any) -> Callable[..., Any]:
    """``shadowed`` is the instance attribute that was replaced, if there was one."""
    method = getattr(type(module), name) if shadowed is None else None
    is_sync = name == "forward" and isinstance(module, nn.SyncBatchNorm)
    # The interceptor does the syncing, where SyncBatchNorm's own would bypass it and refuse a CPU.
    if method is nn.SyncBatchNorm.forward:
        method, is_sync = private.BatchNorm.forward, False
    bound = shadowed if method is None else functools.partial(method, module)
    return sync_norm.unsynced(module, bound) if is_sync else bound
