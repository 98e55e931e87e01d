"""Whether Triton can run on a GPU. Being installed is not enough.

It builds its launcher with a C compiler and Python's headers, links against the driver, and knows
only some GPUs. So an empty kernel is tried once on each device. Only that trial's errors are
caught: an error from a real kernel is a fault, and reaches the user.
"""

import threading
import warnings

import torch

from qatsync._torch_private import run_while_tracing

# The kernels' relaxed atomics need Volta, and an empty kernel would not show it.
_OLDEST_GPU = (7, 0)

_obstacles: dict[int, str | None] = {}
_lock = threading.Lock()  # DataParallel's threads all ask at once


@run_while_tracing
def triton_runs_on(device: int) -> bool:
    """``device`` is a GPU's index, or -1 for Triton's interpreter. The first "no" warns."""
    if device not in _obstacles:
        with _lock:
            if device not in _obstacles:
                _try(device)
    return _obstacles[device] is None


def _try(device: int) -> None:
    warned = any(_obstacles.values())
    _obstacles[device] = obstacle = _too_old(device) or _failure(device)
    if obstacle is not None and not warned:
        warnings.warn(
            f"qatsync: Triton cannot run here, so quantizers use plain PyTorch ops, which give the "
            f"same results more slowly. The cause: {obstacle}",
            stacklevel=2,
        )


def _too_old(device: int) -> str | None:
    if device < 0 or torch.version.hip is not None:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) >= _OLDEST_GPU:
        return None
    return f"GPU {device} has compute capability {major}.{minor}, and Triton needs 7.0."


def _failure(device: int) -> str | None:
    try:
        from qatsync.backends.triton.launch import launch_empty_kernel

        launch_empty_kernel(device)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise  # the GPU's own trouble, which says nothing of Triton
    except Exception as error:  # Triton raises anything from AssertionError to CalledProcessError
        return f"{type(error).__name__}: {error}"
    return None
