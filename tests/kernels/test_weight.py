import pytest
import torch

from qatsync.backends import dispatch
from qatsync.formats.integer import Integer
from qatsync.formats.reference import Norm
from qatsync.formats.scaled import WeightFormat

GRID = WeightFormat(Integer(-64, 64), 0)
SHAPES = [(5, 3, 3, 3), (4, 1, 1, 1), (3, 1500), (2, 130, 3, 3)]


def weight_of(shape, device, dtype=torch.float32):
    weight = torch.randn(shape).to(device, dtype)
    weight[0] = 0
    return weight.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else weight


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.runs("weight._forward")
def test_rounding_is_exact(device, dtype, by_reference, shape):
    weight = weight_of(shape, device, dtype).requires_grad_()
    rounded, _ = dispatch.layer_parameters(weight, None, GRID, None)
    assert torch.equal(
        rounded, by_reference(dispatch.layer_parameters, weight, None, GRID, None)[0]
    )
    assert rounded.stride() == weight.stride()
    grad = torch.randn_like(weight)
    assert torch.equal(torch.autograd.grad(rounded, weight, grad)[0], grad)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("with_bias", "affine"), [(True, True), (False, True), (False, False)])
@pytest.mark.runs("weight._forward", "weight._backward")
def test_folding(device, by_reference, shape, with_bias, affine):
    weight = weight_of(shape, device).requires_grad_()
    bias, gamma, beta = (
        torch.randn(shape[0], device=device, requires_grad=True) if wanted else None
        for wanted in (with_bias, affine, affine)
    )
    mean, var = torch.rand(2, shape[0], device=device)
    leaves = [leaf for leaf in (weight, bias, gamma, beta) if leaf is not None]
    grads = torch.randn(shape, device=device), torch.randn(shape[0], device=device)

    def fold():
        outputs = dispatch.layer_parameters(weight, bias, GRID, Norm(mean, var, gamma, beta, 1e-3))
        total = sum((output * grad).sum() for output, grad in zip(outputs, grads, strict=True))
        return outputs, torch.autograd.grad(total, leaves)

    torch.testing.assert_close(fold(), by_reference(fold), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("shape", "size"), [((37, 96), 32), ((3, 16), 16), ((3, 4096), 2048)])
@pytest.mark.runs("groups._forward")
def test_groups_are_exact(device, dtype, by_reference, shape, size, full_range):
    grid = WeightFormat(Integer(-7 - full_range, 7), 0, size)
    weight = weight_of(shape, device, dtype)
    weight[1] = weight[1].abs() + 1
    rounded, _ = dispatch.layer_parameters(weight.requires_grad_(), None, grid, None)
    expected, _ = by_reference(dispatch.layer_parameters, weight, None, grid, None)
    assert torch.equal(rounded, expected)
    grad = torch.randn_like(weight)
    assert torch.equal(torch.autograd.grad(rounded, weight, grad)[0], grad)
