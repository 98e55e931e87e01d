"""Replaying a model's forward and backward from CUDA graphs, inside the user's own loop."""

import functools
import itertools
import warnings
from typing import Any

from torch import nn

from qatsync._torch_private import compiled_original
from qatsync.data_parallel.wrappers import layers
from qatsync.runtime.state import is_root, roots
from qatsync.training.cuda_graphs import device
from qatsync.training.cuda_graphs.call import Forward
from qatsync.training.cuda_graphs.graphs import CudaGraphs, ModelGraphs
from qatsync.training.prepare import Model


def use_cuda_graphs(model: Model, *, max_graphs: int = 4) -> Model:
    """Replay a prepared model's training steps from CUDA graphs. In place; returns the model.

    The loop stays as it is. An input shape that keeps coming is captured at its fourth call, and
    again after the model has changed. Other calls run eagerly, as do those in eval mode or without
    gradients. A model that a replay would not be true to runs eagerly, with a warning that says
    why. Without a GPU this changes nothing.

    Args:
        max_graphs: How many captured forwards to keep, each with the memory of its activations.
            Each shape takes one, and so does each further forward before a backward. 0 frees them
            and turns graphs off.
    """
    found = roots(model)
    if type(max_graphs) is not int or max_graphs < 0:
        raise ValueError(f"max_graphs must be a whole number, 0 or more, not {max_graphs!r}")
    if not device.is_available():
        return model
    wrappers = layers(model)
    for wrapper, inner in itertools.pairwise(wrappers):
        if compiled_original(wrapper) is None:
            continue
        if is_root(inner):
            _around_compiled(wrapper, max_graphs)
        elif max_graphs:
            warnings.warn(
                "qatsync: calls through this torch.compile wrapper use no CUDA graphs. Compile the "
                "prepared model itself, and put any other wrapper around that.",
                stacklevel=2,
            )
    for root in found:
        root._qatsync_graphs = ModelGraphs(root, max_graphs) if max_graphs else None
    return model


def _around_compiled(wrapper: nn.Module, max_graphs: int) -> None:
    """The compiler traces the model's own forward, so the graphs go around the compiled one."""
    forward = wrapper.forward
    if isinstance(forward, functools.partial) and forward.func is _run_compiled:
        forward = forward.args[0]
    if max_graphs:
        graphs = CudaGraphs(wrapper, max_graphs)
        forward = functools.partial(_run_compiled, forward, wrapper, graphs)
    vars(wrapper)["forward"] = forward


def _run_compiled(
    forward: Forward, wrapper: nn.Module, graphs: CudaGraphs, /, *args: Any, **kwargs: Any
) -> Any:
    return graphs.run(forward, args, kwargs) if graphs.takes(wrapper) else forward(*args, **kwargs)
