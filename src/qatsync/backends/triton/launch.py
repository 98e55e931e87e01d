"""Launching a kernel cheaply. An eager training step is bound by launches, not by the GPU."""

from typing import Any

import torch
from triton.runtime import driver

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
        kind = type(arg)
        if kind is int:
            traits.append((arg == 1, arg % 16 == 0, arg < 2**31))
        elif arg is None or kind is float:
            traits.append(kind)
        else:
            dtype, arg = arg.dtype, arg.data_ptr()
            traits.append((dtype, arg % 16 == 0))
        values.append(arg)
    key = tuple(traits)
    if (build := _compiled.get(key)) is None:
        _compiled[key] = kernel[(programs,)](*args, *constants, num_warps=warps)
        return
    # As torch's own compiler launches: without the hooks of Triton's profiler.
    where = driver.active.get_current_stream(device), build.function, build.packed_metadata
    build.run(programs, 1, 1, *where, None, None, None, *values, *constants)
