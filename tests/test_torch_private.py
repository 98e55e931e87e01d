"""If one of these fails, a private torch API changed: fix its wrapper in _torch_private.py."""

import torch

from qatsync import _torch_private as private


def test_in_backward():
    seen = []
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: seen.append(private.in_backward()))
    x.sum().backward()
    assert seen == [True]
    assert not private.in_backward()
