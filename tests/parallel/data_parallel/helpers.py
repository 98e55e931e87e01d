import copy
import warnings
from contextlib import contextmanager

import torch
from torch import nn

import qatsync
from qatsync.data_parallel import structure


class Net(nn.Module):
    """A model whose forward is ``function(self, ...)``."""

    def __init__(self, function, buffers=None, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)
        for name, value in (buffers or {}).items():
            self.register_buffer(name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)


def same(actual, expected):
    """The same structure, types and values."""
    assert type(actual) is type(expected)
    parts = structure.children(expected)
    if parts is not None:
        others = structure.children(actual)
        assert list(others) == list(parts)
        for key in parts:
            same(others[key], parts[key])
    elif isinstance(expected, (torch.Tensor, tuple)):
        close(actual, expected)
    else:
        assert actual == expected


def pair(model, devices, **options):
    """The model wrapped, and a copy that stays unwrapped on the CPU."""
    reference = copy.deepcopy(model)
    return qatsync.DataParallel(model.to(devices[0]), devices, **options), reference


def backward(output):
    ends = [
        tensor.sin().sum().cpu() for tensor in structure.tensors(output) if tensor.requires_grad
    ]
    if ends:
        sum(ends).backward()


def same_state(model, reference):
    close(dict(model.state_dict()), dict(reference.state_dict()))
    close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


def as_unwrapped(wrapper, reference, *args, **kwargs):
    """One call gives the reference's outputs, gradients and state."""
    output, expected = wrapper(*args, **kwargs), reference(*args, **kwargs)
    same(output, expected)
    backward(output)
    backward(expected)
    same_state(wrapper.module, reference)
    return output


@contextmanager
def warns_once(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [str(each.message) for each in caught if "qatsync" in str(each.message)]
    assert len(ours) == 1, ours
    assert text in ours[0]
