"""CUDA graphs on the CPU: a list of ATen ops that replays on the very same memory.

As on a GPU, a capture has no effect, reading a value fails it, and a replay runs no Python of the
model's. So everything but ``cuda_graphs/device.py`` is tested without a GPU.
"""

import contextlib
import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from qatsync._torch_private import active_modes
from qatsync.backends import dispatch
from qatsync.formats import reference
from qatsync.training.cuda_graphs import device


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


class Graph:
    def __init__(self):
        self.ops = []

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, results in self.ops:
                for old, new in zip(
                    _tensors(results), _tensors(func(*args, **kwargs)), strict=True
                ):
                    if _address(old) != _address(new):
                        old.copy_(new)


class Capturer(TorchDispatchMode):
    def __init__(self, _device):
        super().__init__()
        self.graph, self.made = None, {}

    @contextlib.contextmanager
    def on_own_stream(self):
        self.before = {}
        try:
            with torch.random.fork_rng(), self:
                yield
        finally:
            for storage, values in self.before.values():
                storage.copy_(values)
            for tensor in self.made.values():  # a capture computes nothing
                if tensor.is_floating_point():
                    tensor.data.fill_(torch.nan)

    def begin(self):
        self.graph = Graph()

    def end(self):
        return self.graph

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        kwargs = kwargs or {}
        for tensor in _tensors((args, kwargs)):
            if _address(tensor) not in self.made and _address(tensor) not in self.before:
                storage = tensor.untyped_storage()
                self.before[_address(tensor)] = storage, storage.clone()
        given = tree_map_only(torch.Tensor, lambda tensor: tensor.data, (args, kwargs))
        results = func(*args, **kwargs)
        kept = tree_map_only(torch.Tensor, lambda tensor: tensor.data, results)
        self.made |= {_address(t): t for t in _tensors(kept) if _address(t) not in self.before}
        if "empty" not in getattr(func, "__name__", ""):  # allocating launches nothing
            self.graph.ops.append((func, *given, kept))
        return results


def install(set_attribute):
    set_attribute(device, "TYPE", "cpu")
    set_attribute(device, "is_available", lambda: True)
    set_attribute(device, "Capturer", Capturer)
    set_attribute(dispatch, "_host_takes", lambda *_: False)  # these shortcuts read values
    set_attribute(reference, "_host_can_look", lambda _: False)


def record_kernels(set_attribute):
    """Make each launch in Triton's interpreter one op of a graph."""
    from triton.runtime.interpreter import GridExecutor

    run = GridExecutor.__call__

    def launch(executor, *args):
        capturers = [mode for mode in active_modes()[1] if isinstance(mode, Capturer)]
        if not capturers:
            return run(executor, *args)
        with _disable_current_modes():
            return capturers[0].__torch_dispatch__(functools.partial(run, executor), (), args)

    set_attribute(GridExecutor, "__call__", launch)
