"""Running someone's model without drawing from their random numbers."""

import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def random_state_kept(
    devices: Iterable[torch.device], modules: Iterable[nn.Module]
) -> Iterator[None]:
    """That of torch on these devices, of Python, of NumPy, and of the modules' own generators."""
    accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
    numpy = sys.modules.get("numpy")
    attributes = (value for module in modules for value in vars(module).values())
    generators = [(g, g.get_state()) for g in attributes if isinstance(g, torch.Generator)]
    python_state, numpy_state = random.getstate(), numpy and numpy.random.get_state()
    try:
        kind = accelerators[0].type if accelerators else "cuda"
        with torch.random.fork_rng(accelerators, device_type=kind):
            yield
    finally:
        random.setstate(python_state)
        for generator, state in generators:
            generator.set_state(state)
        if numpy:
            numpy.random.set_state(numpy_state)
