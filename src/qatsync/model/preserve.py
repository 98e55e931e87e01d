"""Running a model without leaving a trace in it."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from qatsync.model.methods import WANTED_MODE


@contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    """Put every module back in the mode that it has now, whatever was frozen in between."""
    modes = [(m, vars(m).get(WANTED_MODE, m.training)) for m in model.modules()]
    try:
        yield
    finally:
        for module, mode in modes:
            vars(module)[WANTED_MODE if WANTED_MODE in vars(module) else "training"] = mode


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Undo what forward does to attributes, buffers and the random state."""
    containers = [(held, held.copy()) for module in model.modules() for held in _containers(module)]
    buffers = [(buffer, buffer.detach().clone()) for buffer in model.buffers()]
    try:
        with _random_state_kept(model):
            yield
    finally:
        for held, before in containers:
            held.clear()
            (held.extend if isinstance(held, list) else held.update)(before)
        with torch.no_grad():
            for buffer, value in buffers:
                if buffer.shape != value.shape:
                    buffer.resize_(value.shape)
                if not buffer.is_inference() and not torch.equal(buffer, value):
                    buffer.copy_(value)


def _containers(module: nn.Module) -> list[Any]:
    attributes = vars(module)
    return [attributes, *(held for held in attributes.values() if type(held) in (list, dict, set))]


@contextmanager
def _random_state_kept(model: nn.Module) -> Iterator[None]:
    devices = {t.device for t in chain(model.parameters(), model.buffers())}
    accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
    numpy = sys.modules.get("numpy")
    python_state, numpy_state = random.getstate(), numpy and numpy.random.get_state()
    try:
        kind = accelerators[0].type if accelerators else "cuda"
        with torch.random.fork_rng(accelerators, device_type=kind):
            yield
    finally:
        random.setstate(python_state)
        if numpy:
            numpy.random.set_state(numpy_state)
