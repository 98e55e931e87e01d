"""Launching a kernel cheaply. An eager training step is bound by launches, not by the GPU."""

from typing import Any

import torch
from torch import Tensor

_compiled: dict[tuple[Any, ...], Any] = {}


def launch(
    kernel: Any, programs: int, args: tuple[Any, ...], constants: tuple[Any, ...], warps: int = 4
) -> None:
    """Run ``kernel(*args, *constants)`` on the device of ``args[0]``.

    Triton works out on every call which build fits the arguments. This asks it once for each
    combination of what builds differ in: types, and whether numbers and addresses are round.
    """
    device = args[0].get_device()
    if device < 0:  # Triton's interpreter
        kernel[(programs,)](*args, *constants)
        return
    if device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, programs, args, constants, warps)
    traits: list[Any] = [id(kernel), device, constants, warps]
    values = []
    for arg in args:
        if isinstance(arg, Tensor):
            traits.append(arg.dtype)
            arg = arg.data_ptr()
            traits.append(arg % 16 == 0)
        elif isinstance(arg, int):
            traits.append((arg == 1, arg % 16 == 0, arg < 2**31))
        else:
            traits.append(arg is None)
        values.append(arg)
    key = tuple(traits)
    if key in _compiled:
        _compiled[key][(programs, 1, 1)](*values, *constants)
    else:
        _compiled[key] = kernel[(programs,)](*args, *constants, num_warps=warps)
