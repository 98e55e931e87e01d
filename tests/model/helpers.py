import copy
import warnings
from contextlib import contextmanager

import torch
from torch import nn

import qatsync


class Net(nn.Module):
    """A model from a function: ``Net(lambda m, x: m.a(x), a=nn.Linear(2, 2))``."""

    def __init__(self, function, /, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def conv(inputs=3, outputs=3, **options):
    return nn.Conv2d(inputs, outputs, 1, **options)


def trained_norm(channels=3, kind=nn.BatchNorm2d, **options):
    norm = kind(channels, **options)
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 1.5)
    return norm


def images(batch=4, dtype=torch.float32):
    return torch.randn(batch, 3, 6, 6, dtype=dtype)


def calibrated(model, *example, **options):
    qatsync.prepare(model, example, **options)
    with qatsync.calibrate(model):
        model(*example)
    return model


def in_float(model, *args):
    with qatsync.disabled(model):
        return model(*args)


def sites(model):
    return list(qatsync.ranges(model))


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def count_ops(name, function, *args):
    """How often a call runs an ATen op."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*args)
    return sum(event.name == f"aten::{name}" for event in profile.events())


@contextmanager
def notices():
    """Collects qatsync's warnings."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(w.message) for w in caught if str(w.message).startswith("qatsync")]
