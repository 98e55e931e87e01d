"""Seeing through the wrappers that run a model without being part of it."""

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from qatsync._torch_private import compiled_original


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any DistributedDataParallel, DataParallel and torch.compile wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        return model
    if (inner := compiled_original(model)) is not None:
        return unwrap(inner)
    ours = type(model).__module__.startswith("qatsync.parallel")
    if ours or isinstance(model, DataParallel | DistributedDataParallel):
        return unwrap(model.get_submodule("module"))
    return model
