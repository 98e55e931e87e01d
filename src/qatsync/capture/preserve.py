"""Running a model without leaving a trace in it."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qatsync._random_state import random_state_kept
from qatsync._torch_private import tree_leaves
from qatsync.capture.without_values import Hollow

# On a frozen batch norm, which stays in eval mode: the mode that it was last asked for.
WANTED_MODE = "_qatsync_wanted_mode"


@contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    """Put every module back in the mode that it has now, whatever was frozen in between."""
    modes = [(m, vars(m).get(WANTED_MODE, m.training)) for m in model.modules()]
    try:
        yield
    finally:
        model.train(modes[0][1])  # some layers do work in it, such as merging an adapter
        for module, mode in modes:
            vars(module)[WANTED_MODE if WANTED_MODE in vars(module) else "training"] = mode


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Undo what forward does to attributes, buffers and the random state."""
    containers = [(held, held.copy()) for module in model.modules() for held in _containers(module)]
    buffers = [(t, t.detach().clone()) for t in own_tensors(model) if _has_values(t)]
    devices = {t.device for t in chain(model.parameters(), model.buffers())}
    try:
        with random_state_kept(devices, model.modules()):
            yield
    finally:
        for held, before in containers:
            held.clear()
            (held.extend if isinstance(held, list) else held.update)(before)
        put_back(buffers)


@torch.no_grad()
def put_back(copies: list[tuple[Tensor, Tensor]]) -> None:
    """Give each tensor its copy's values. One that has them keeps its version, for autograd."""
    for tensor, values in copies:
        if not tensor.is_inference() and not torch.equal(tensor, values):
            if tensor.shape != values.shape:
                tensor.resize_(values.shape)
            tensor.copy_(values)


def _has_values(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta and type(tensor) is not Hollow


def own_tensors(model: nn.Module) -> list[Tensor]:
    """The buffers, and the tensors that are plain attributes."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    return [*model.buffers(), *(value for value in attributes if isinstance(value, Tensor))]


def _containers(module: nn.Module) -> list[Any]:
    """Hooks too: a forward that installs some notes that in an attribute, which is undone."""
    attributes, kinds = vars(module), (list, dict, set, OrderedDict)
    return [attributes, *(held for held in attributes.values() if type(held) in kinds)]


@contextmanager
def parameters_kept(model: nn.Module) -> Iterator[None]:
    """Undo writes to parameters, as codebooks and data-dependent initialisation make them."""
    parameters = [(p, p.data) for p in model.parameters() if _has_values(p)]
    backups = _Backups([data for _, data in parameters])
    try:
        with backups:
            yield
    finally:
        for data, before in backups.made:
            data.copy_(before)
        for parameter, data in parameters:
            if not parameter.is_set_to(data):
                parameter.data = data


class _Backups(TorchFunctionMode):
    """Copies a tensor just before it is written to, since copying all would double the model."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.made: list[tuple[Tensor, Tensor]] = []
        self.unwritten: dict[int, list[Tensor]] = {}
        for tensor in tensors:
            self.unwritten.setdefault(_storage(tensor), []).append(tensor)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for target in _written_by(func, args, kwargs):
            if isinstance(target, Tensor):
                self.made += [(t, t.clone()) for t in self.unwritten.pop(_storage(target), [])]
        return func(*args, **kwargs)


def _written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    name = getattr(func, "__name__", "")
    if kwargs.get("max_norm") is not None:  # embeddings renormalise the rows that they read
        return list(args[1:2])
    if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
        return tree_leaves([*args, *kwargs.values()][:1])
    return tree_leaves(kwargs["out"]) if "out" in kwargs else []


def _storage(tensor: Tensor) -> int:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    try:
        return tensor.untyped_storage().data_ptr() if is_plain else id(tensor)
    except RuntimeError:  # inside vmap
        return id(tensor)
