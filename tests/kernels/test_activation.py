import math

import pytest
import torch

from qatsync.backends import dispatch
from qatsync.formats.integer import Integer
from qatsync.formats.reference import widened
from qatsync.formats.scaled import ActivationFormat

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on NaN

UINT8, INT8 = ActivationFormat(Integer(0, 255)), ActivationFormat(Integer(-128, 127))
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "permuted": lambda x: x.permute(2, 0, 3, 1),
    "strided": lambda x: x[:, ::2, 1:],
    "unaligned": lambda x: x.flatten()[1:],
    "one element": lambda x: x[0, 0, 0, 0],
}


def quantize(data, layout, span, grid, clamp=None, in_place=False):
    """The result, the gradient, the observation, and what is left in the input."""
    leaf = data.clone().requires_grad_()
    x = layout(leaf.clone())
    ranges = torch.tensor([[9.0, 9.0], span], device=data.device, dtype=widened(data).dtype)
    pending = torch.full_like(ranges, -math.inf)
    y = dispatch.activation(x, ranges, pending, 1, grid, clamp, in_place)
    y.backward(torch.linspace(1, 2, y.numel()).view(y.shape).to(y))
    return y.detach(), leaf.grad, pending, x.detach()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.runs("activation._forward", "activation._backward")
def test_layouts(device, dtype, by_reference, layout, in_place):
    data = torch.randn(3, 7, 13, 17).to(device, dtype) * 2
    args = data, LAYOUTS[layout], (-1.3, 3.1), UINT8, None, in_place
    assert_same(quantize(*args), by_reference(quantize, *args))


@pytest.mark.parametrize("clamp", [None, (0.0, math.inf), (0.0, 6.0), (-1.0, 1.0)])
@pytest.mark.parametrize(
    "grid",
    [UINT8, INT8, ActivationFormat(Integer(0, 15)), ActivationFormat(Integer(0, 65535))],
    ids=str,
)
@pytest.mark.runs("activation._forward", "activation._backward")
def test_grids_and_clamps(device, dtype, by_reference, grid, clamp):
    data = torch.randn(4096 + 16).to(device, dtype) * 4
    data[:4] = torch.tensor([0.0, 6.0, -1.0, 1.0])
    args = data, lambda x: x, (-0.7, 5.0), grid, clamp, True
    assert_same(quantize(*args), by_reference(quantize, *args))


@pytest.mark.parametrize("span", [(0.0, 0.0), (2.0, 3.0), (-3.0, -2.0), (-1e-20, 1e-20)])
@pytest.mark.runs("activation._forward", "activation._backward")
def test_odd_ranges_and_values(device, by_reference, span):
    data = torch.tensor(
        [math.nan, math.inf, -math.inf, 3e38, -3e38, 0.0, 1e-21, 2.5], device=device
    )
    args = data, lambda x: x, span, UINT8
    assert_same(quantize(*args), by_reference(quantize, *args))


@pytest.mark.runs("activation._forward", "activation._backward")
def test_ties_round_to_even(device, by_reference):
    scale = torch.tensor(3.7) / 255
    data = ((torch.arange(255) + 0.5) * scale).to(device)
    args = data, lambda x: x, (0.0, 3.7), UINT8
    assert_same(quantize(*args), by_reference(quantize, *args))


@pytest.mark.parametrize("data", [[-5.0, -2.0], [2.0, 5.0], [0.0, 0.0]])
@pytest.mark.runs("activation._forward", "activation._backward")
def test_observations_of_one_sign(device, data):
    pending = quantize(torch.tensor(data, device=device), lambda x: x, (0.0, 1.0), UINT8)[2]
    assert pending.tolist() == [[-math.inf, -math.inf], [-data[0], data[1]]]


@pytest.mark.runs("activation._forward")
def test_channels_last_is_kept_and_one_bit_is_saved(device):
    x = torch.randn(2, 8, 4, 4, device=device).contiguous(memory_format=torch.channels_last)
    ranges = torch.tensor([[-1.0, 1.0]], device=device)
    y = dispatch.activation(x.requires_grad_(), ranges, None, 0, UINT8)
    assert y.stride() == x.stride()
    assert sum(t.nbytes for t in y.grad_fn.saved_tensors if t is not None) == x.numel() // 8


@pytest.mark.runs("activation._forward", "activation._backward")
def test_second_derivative(device, by_reference):
    data = torch.randn(50, device=device)

    def penalty_gradient():
        x = data.clone().requires_grad_()
        y = dispatch.activation(x, torch.tensor([[-1.0, 1.0]], device=device), None, 0, UINT8)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    assert_same(penalty_gradient(), by_reference(penalty_gradient))


@pytest.mark.cuda
@pytest.mark.runs("activation._forward", "activation._backward")
def test_more_elements_than_int32_counts(device, by_reference):
    tail = torch.randn(5000, device=device, dtype=torch.bfloat16) * 2
    x = torch.zeros(2**31 + 1001, device=device, dtype=torch.bfloat16)
    x[-5000:] = tail
    ranges = torch.tensor([[-1.0, 3.0]], device=device)
    pending = torch.full_like(ranges, -math.inf)
    y = dispatch.activation(x.requires_grad_(), ranges, pending, 0, UINT8)
    (grad,) = torch.autograd.grad(y, x, torch.ones_like(y))
    expected = by_reference(quantize, tail, lambda x: x, (-1.0, 3.0), UINT8)
    assert_same(y[-5000:], expected[0])
    assert_same(grad[-5000:] != 0, expected[1] != 0)
    assert_same(pending[0], expected[2][1])


@pytest.mark.parametrize("clamp", [None, (0.0, 6.0)])
@pytest.mark.runs("activation._forward", "activation._backward")
def test_gradient_of_a_learned_range(device, dtype, by_reference, clamp):
    data, grad = torch.randn(2, 9001).to(device, dtype) * 4

    def gradients():
        x, log_scale_delta = (
            data.clone().requires_grad_(),
            torch.zeros((), device=device, requires_grad=True),
        )
        ranges = torch.tensor([[-1.0, 3.0]], device=device)
        y = dispatch.activation(
            x.clone(),
            ranges,
            None,
            0,
            ActivationFormat(Integer(0, 15)),
            clamp,
            True,
            log_scale_delta,
        )
        return torch.autograd.grad(y, [x, log_scale_delta], grad)

    torch.testing.assert_close(gradients(), by_reference(gradients), rtol=1e-4, atol=1e-3)


@pytest.mark.cuda
@pytest.mark.runs("activation._forward")
def test_near_ties_round_as_the_reference_does(device, by_reference):
    for high in (torch.rand(200) * 10 ** torch.linspace(-6, 6, 200)).tolist():
        ties = (torch.arange(65535, device=device) + 0.5) * (torch.tensor(high) / 65535).item()
        data = torch.cat([ties.nextafter(0 * ties), ties, ties.nextafter(2 * ties)])
        args = (
            data,
            torch.tensor([[0.0, high]], device=device),
            None,
            0,
            ActivationFormat(Integer(0, 65535)),
        )
        assert torch.equal(dispatch.activation(*args), by_reference(dispatch.activation, *args))


@pytest.mark.parametrize("clamp", [None, (0.0, math.inf), (-0.1, 0.7)])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("precision", [torch.float32, torch.float64])
def test_the_cpu_shortcut(by_reference, paths, precision, layout, clamp):
    data = torch.randn(3, 7, 13, 17, dtype=precision) * 2
    data[0, 0, 0, :4] = torch.tensor([0.0, -0.1, 0.7, 3e38], dtype=precision)
    for in_place in (False, True):
        args = data, LAYOUTS[layout], (-1.3, 3.1), UINT8, clamp, in_place
        assert_same(quantize(*args), by_reference(quantize, *args))
    assert paths == ["cpu", "cpu"]
