"""Activations with a range for each token or sample."""

import math

import pytest
import torch

from qatsync.backends import dispatch
from qatsync.formats.fp8 import Float8E4M3
from qatsync.formats.integer import Integer
from qatsync.formats.rounded_scales import HalfSpanTokens
from qatsync.formats.scaled import ActivationFormat

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter's, on NaN
    pytest.mark.runs("tokens._fake_quantize"),
]

UINT8, INT8 = Integer(0, 255), Integer(-128, 127)


@pytest.fixture
def check(by_reference):
    """Compares the values and the gradient with the reference's, and returns them."""

    def quantize(data, number, dims, kind=ActivationFormat):
        x = data.detach().requires_grad_()
        y = dispatch.dynamic_activation(x, kind(number, dynamic_dims=dims))
        grad = torch.linspace(1, 2, y.numel()).view(y.shape).to(y)
        return y, torch.autograd.grad(y, x, grad)[0]

    def compare(*args):
        found, expected = quantize(*args), by_reference(quantize, *args)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        return found

    return compare


@pytest.mark.parametrize(
    "number", [UINT8, INT8, Integer(0, 15), Integer(0, 65535), Float8E4M3()], ids=str
)
def test_tokens(device, dtype, check, number):
    sizes = torch.logspace(-3, 2, 7)[:, None]
    check((torch.randn(3, 7, 200) * sizes + sizes).to(device, dtype), number, 1)


def test_tokens_whose_range_reaches_half_a_step_further(device, dtype, check):
    assert check(torch.randn(9, 200).to(device, dtype), INT8, 1, HalfSpanTokens)[1].all()


def test_tokens_that_are_not_contiguous(device, check):
    check(torch.randn(3, 16, 5, device=device).transpose(1, 2), UINT8, 1)


@pytest.mark.parametrize("shape", [(3, 8, 5, 7), (2, 16, 50, 50)], ids=["small", "in parts"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_images(device, check, shape, layout):
    x = torch.randn(shape, device=device).contiguous(memory_format=layout)
    x[0] *= 10
    assert check(x, UINT8, 3)[0].stride() == x.stride()
    x[1, 2, 3, 4] = math.nan
    check(x, UINT8, 3)


def test_a_token_without_a_usable_range_stays_in_float(device, check):
    x = torch.randn(6, 24, device=device)
    x[0, 3], x[1, 0], x[2], x[3, :2] = math.nan, -math.inf, 0, torch.tensor([3e38, -3e38])
    y, _ = check(x, UINT8, 1)
    assert (y[:, 5] == x[:, 5]).tolist() == [True] * 4 + [False] * 2


def test_a_rounded_zero_point_can_clip_the_largest_value(device, check):
    x = torch.tensor([[-127.5, 127.5, 0, 1, 2, 3, 4, 5]], device=device)
    assert (check(x, UINT8, 1)[1] == 0).sum() == 1
