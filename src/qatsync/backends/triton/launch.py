"""Launching a kernel cheaply. An eager training step is bound by launches, not by the GPU."""

from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.runtime import driver

from qatsync._torch_private import current_gpu

_ROCM = torch.version.hip is not None
_compiled: dict[tuple[Any, ...], Any] = {}


def launch(
    kernel: Any,
    programs: int,
    args: tuple[Any, ...],
    constants: tuple[Any, ...],
    warps: int = 4,
    stages: int = 3,
    device: int | None = None,
) -> Any:
    """Run ``kernel(*args, *constants)`` on ``device``, which by default is that of ``args[0]``.

    Triton works out on every call which build fits the arguments. This asks it once for each
    combination of their traits. On a GPU it returns what ``relauncher`` takes.
    """
    if device is None:
        device = args[0].get_device()
    if device < 0:  # Triton's interpreter
        kernel[(programs,)](*args, *constants)
        return None
    if device != current_gpu():
        with torch.cuda.device(device):
            return launch(kernel, programs, args, constants, warps, stages, device)
    traits, values = traits_and_values(args)
    key = id(kernel), device, constants, warps, stages, *traits
    if (build := _compiled.get(key)) is None:
        _compiled[key] = kernel[(programs,)](*args, *constants, num_warps=warps, num_stages=stages)
        return None
    # As torch's own compiler launches: without the hooks of Triton's profiler.
    where = driver.active.get_current_stream(device), build.function, build.packed_metadata
    build.run(programs, 1, 1, *where, None, None, None, *values, *constants)
    return build, device, constants


def relauncher(launched: Any) -> Callable[..., None] | None:
    """``function(programs, *values)``, for a caller that knows the traits to be those of before."""
    if launched is None or _ROCM:
        return None
    build, device, constants = launched
    run, stream = build.run, driver.active.get_current_stream
    rest = build.function, build.packed_metadata, None, None, None

    def relaunch(programs: int, *values: Any) -> None:
        run(programs, 1, 1, stream(device), *rest, *values, *constants)

    return relaunch


def stream_of(x: torch.Tensor) -> int:
    """The current stream of its device, for a tenth of what torch's object costs."""
    return driver.active.get_current_stream(x.get_device()) if x.is_cuda else 0


def traits_and_values(args: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
    """All that Triton specializes a build on, and the arguments with tensors as addresses."""
    traits: list[Any] = []
    values = []
    for arg in args:
        kind = type(arg)
        if kind is int:
            traits.append((arg == 1, arg % 16 == 0, -(2**31) <= arg < 2**31))
        elif arg is None or kind is float:
            traits.append(kind)
        elif kind is tuple:  # from uniform_integers
            traits.append(len(arg))
        else:
            # On ROCm, a build for storage under 2 GiB addresses it with 32 bits.
            small = _ROCM and arg.untyped_storage().size() < 2**31
            dtype, arg = arg.dtype, arg.data_ptr()
            traits.append((dtype, arg % 16 == 0, small))
        values.append(arg)
    return traits, values


def uniform_integers(values: list[int]) -> tuple[int, ...]:
    """A tuple that is one build's argument whatever its values: all become odd, and 64 bits wide.

    A kernel gets a value back as ``(x << 2) >> 3``.
    """
    return tuple([2 * value + (2**62 + 1) for value in values])


@triton.jit
def _empty(unused: int) -> None:
    pass


def launch_empty_kernel(device: int) -> None:
    """Build a kernel, and run it from the cache too. It touches no memory and waits for nothing."""
    for _ in range(2):
        launch(_empty, 1, (0,), (), device=device)
