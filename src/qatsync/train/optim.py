"""Optimizers, and learning rates as a function of where the run stands."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from qatsync.train.settings import Settings
from qatsync.training.cuda_graphs import device as graph_device


def can_be_captured(settings: Settings, device: torch.device) -> bool:
    """With fp16 the optimizer stays eager and unfused, so that a GradScaler can skip its step."""
    return device.type == graph_device.TYPE and settings.amp != "fp16"


def create(model: nn.Module, settings: Settings, device: torch.device) -> Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    options: dict[str, Any] = {"lr": 0.0, "weight_decay": settings.weight_decay}
    fused = can_be_captured(settings, device)
    if fused:  # in a tensor, the rate can change under a CUDA graph
        options.update(lr=torch.zeros((), device=device), fused=True)
    if settings.opt == "adamw":
        groups: list[dict[str, Any]] = [
            {"params": [p for p in parameters if p.dim() > 1]},
            {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
        ]
        # The steps before a capture are meant to run without one.
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        return torch.optim.AdamW(groups, capturable=fused, **options)
    nesterov = settings.opt == "sgd_nesterov"
    sgd = torch.optim.SGD(parameters, momentum=settings.momentum, nesterov=nesterov, **options)
    _start_momenta(sgd)
    return sgd


def _start_momenta(optimizer: Optimizer) -> None:
    """Fused SGD fails on a parameter whose first gradient comes late, as under layer drop."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group["fused"] and group.get("momentum") else ():
            if optimizer.state[parameter].get("momentum_buffer") is None:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def restore(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Load the moments only. The options belong to this run's flags and device."""
    if not _fits(optimizer, saved.get("state")):
        raise ValueError("the checkpoint's optimizer state is damaged, or is another model's")
    optimizer.load_state_dict({**optimizer.state_dict(), "state": saved["state"]})
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if name != "step" and isinstance(value, Tensor):
                # Fused kernels need the parameter's memory format.
                state[name] = torch.empty_like(parameter).copy_(value)
    _start_momenta(optimizer)


def _fits(optimizer: Optimizer, states: Any) -> bool:
    parameters = dict(enumerate(p for group in optimizer.param_groups for p in group["params"]))
    if not isinstance(states, dict) or states.keys() - parameters.keys():
        return False
    for index, state in states.items():
        if not isinstance(state, dict):
            return False
        shape = parameters[index].shape
        shapes = {name: getattr(v, "shape", "none") for name, v in state.items() if v is not None}
        if isinstance(optimizer, torch.optim.AdamW):
            whole = {"step": (), "exp_avg": shape, "exp_avg_sq": shape}
        else:
            whole = {"momentum_buffer": shape}
        if shapes and shapes != whole:
            return False
    return True


def set_rate(optimizer: Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate


def rate(settings: Settings, phase: str, start: float, end: float) -> float:
    """The learning rate of a step that goes from ``start`` to ``end``, both in epochs."""
    if phase == "float":
        usual = 1e-3 if settings.opt == "adamw" else 1e-2
        peak = usual if settings.float_lr is None else settings.float_lr
        epochs, warmup = settings.float_epochs, settings.float_warmup_epochs
        warmup = epochs / 10 if warmup is None else warmup
    else:
        peak, epochs, warmup = settings.lr, settings.epochs, settings.lr_warmup_epochs
    if start < warmup:
        return peak * min(1.0, end / warmup)
    if phase == "qat" and settings.lr_scheduler == "step":
        return peak * settings.lr_gamma ** (start // settings.lr_step_size)
    return peak * (1 + math.cos(math.pi * (start - warmup) / (epochs - warmup))) / 2
