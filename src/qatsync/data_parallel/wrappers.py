"""Seeing through the wrappers that run a model without being part of it."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from qatsync._torch_private import compiled_original
from qatsync.data_parallel import DataParallel


def layers(model: nn.Module) -> list[nn.Module]:
    """Any DDP, DataParallel and torch.compile wrappers, outermost first, and then the model."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, DataParallel | nn.DataParallel | DistributedDataParallel):
        return [model, *layers(model.module)]
    inner = None if isinstance(model, torch.jit.ScriptModule) else compiled_original(model)
    return [model] if inner is None else [model, *layers(inner)]


def unwrap(model: nn.Module) -> nn.Module:
    return layers(model)[-1]
