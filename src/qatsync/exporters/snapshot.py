"""The copy of a model that export works on: on the CPU, in float32 and in eval mode."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def portable(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


class _Portable(TorchFunctionMode):
    """Converts while copying: that takes no GPU memory, and finds tensors that are no buffers."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return portable(args[0]) if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def snapshot(model: nn.Module) -> nn.Module:
    memo: dict[int, Any] = {}
    for name, parameter in model.named_parameters():
        if type(parameter).__name__ == "DTensor":
            raise ValueError(
                f"{name} is sharded. Gather the full state dict, load it into a freshly prepared "
                "model on one worker, and export that."
            )
        values = portable(parameter)
        if values.is_floating_point() and values.numel() and values.max().isnan():
            raise ValueError(f"{name} holds NaN, so there is nothing sound to export")
        memo[id(parameter)] = nn.Parameter(values, requires_grad=False)
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, torch.device):
                memo[id(value)] = torch.device("cpu")
    try:
        with _Portable():
            copied = copy.deepcopy(model, memo)
    except Exception as error:
        raise TypeError(f"export works on a copy, and copy.deepcopy failed: {error}") from error
    copied.eval()
    return copied
