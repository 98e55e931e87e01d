import math

import pytest
import torch

from qatsync.backends import dispatch
from qatsync.formats.fp4 import Float4E2M1
from qatsync.formats.fp8 import Float8E4M3
from qatsync.formats.integer import Integer
from qatsync.formats.reference import Norm, quantize_weight
from qatsync.formats.rounded_scales import MXFP4, NVFP4, GgmlBlocks, PositiveScales
from qatsync.formats.scaled import StoredScales, WeightFormat

GRID = WeightFormat(Integer(-64, 64), 0)
LANGUAGE = {
    "Q4_0": GgmlBlocks(Integer(-8, 7), 0, 32),
    "Q8_0": GgmlBlocks(Integer(-127, 127), 0, 32),
    "w4a16": PositiveScales(Integer(-8, 7), 0, 128),
    "w8a8": PositiveScales(Integer(-128, 127), 0),
    "fp8": PositiveScales(Float8E4M3(), 0),
    "plain fp8": WeightFormat(Float8E4M3(), 0),
    "nvfp4": NVFP4(Float4E2M1(), 0, 16),
    "mxfp4": MXFP4(Float4E2M1(), 0, 32),
}
SHAPES = [(5, 3, 3, 3), (4, 1, 1, 1), (3, 1500), (2, 130, 3, 3)]


def weight_of(shape, device, dtype=torch.float32):
    weight = torch.randn(shape).to(device, dtype)
    weight[0] = 0
    return weight.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else weight


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.runs("rows._forward")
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
@pytest.mark.runs("folding._forward", "folding._backward")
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
@pytest.mark.runs("rows._forward")
def test_groups_are_exact(device, dtype, by_reference, shape, size, full_range):
    grid = WeightFormat(Integer(-7 - full_range, 7), 0, size)
    weight = weight_of(shape, device, dtype)
    weight[1] = weight[1].abs() + 1
    rounded, _ = dispatch.layer_parameters(weight.requires_grad_(), None, grid, None)
    expected, _ = by_reference(dispatch.layer_parameters, weight, None, grid, None)
    assert torch.equal(rounded, expected)
    grad = torch.randn_like(weight)
    assert torch.equal(torch.autograd.grad(rounded, weight, grad)[0], grad)


def stored_for(weight, grid, learned, pinned):
    """Scales that clip some weights."""
    channels = weight.shape[grid.axis]
    ratio = torch.linspace(0.4, 1, channels, device=weight.device)
    delta = torch.zeros_like(ratio, requires_grad=True)
    scales = 0.8 * quantize_weight(weight, grid)[1].flatten()
    return StoredScales(*((ratio, delta) if learned else (None, None)), scales if pinned else None)


@pytest.mark.parametrize(("learned", "pinned"), [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize(
    ("shape", "grid"),
    [
        ((5, 3, 3, 3), WeightFormat(Integer(-7, 7), 0)),
        ((3, 3000), WeightFormat(Integer(-127, 127), 0)),
        ((37, 96), WeightFormat(Integer(-8, 7), 0, 32)),
        ((24, 7), WeightFormat(Integer(-7, 7), 1)),
    ],
    ids=["conv", "wide", "groups", "transposed"],
)
@pytest.mark.runs("rows._forward", "rows._backward")
def test_learned_and_pinned_scales(device, dtype, by_reference, shape, grid, learned, pinned):
    weight = weight_of(shape, device, dtype).requires_grad_()
    stored, grad = stored_for(weight, grid, learned, pinned), torch.randn(shape).to(weight)

    def run():
        rounded, _ = dispatch.layer_parameters(weight, None, grid, None, stored)
        leaves = [weight, stored.log_scale_delta] if learned else [weight]
        return rounded, *torch.autograd.grad(rounded, leaves, grad)

    found, expected = run(), by_reference(run)
    torch.testing.assert_close(found[:2], expected[:2], rtol=0, atol=0)
    torch.testing.assert_close(found[2:], expected[2:], rtol=1e-4, atol=1e-4)
    assert 0 < (found[1] == 0).float().mean() < 0.5


@pytest.mark.parametrize("grid", LANGUAGE.values(), ids=LANGUAGE)
@pytest.mark.runs("rows._forward", "rows._backward")
def test_formats_of_language_models_are_exact(device, dtype, by_reference, grid):
    rows = 2048 if device == "cuda" else 8
    sizes = torch.logspace(-9, 3, rows, device=device)[:, None, None]
    experts = (weight_of((rows, 2, 256), device) * sizes).to(dtype).requires_grad_()

    def run(stored):
        rounded, _ = dispatch.layer_parameters(experts, None, grid, None, stored)
        return rounded, *torch.autograd.grad(rounded, experts, torch.ones_like(rounded))

    for stored in None, stored_for(experts, grid, learned=True, pinned=True):
        torch.testing.assert_close(run(stored), by_reference(run, stored), rtol=0, atol=0)


@pytest.mark.parametrize("twice", [False, True], ids=["gradient", "second derivative"])
@pytest.mark.runs("rows._forward", "rows._backward", "folding._forward")
def test_learned_scales_fold(device, by_reference, twice):
    weight = weight_of((5, 3, 3, 3), device).requires_grad_()
    gamma = torch.randn(5, device=device, requires_grad=True)
    stored = stored_for(weight, GRID, learned=True, pinned=False)
    norm = Norm(*torch.rand(2, 5, device=device), gamma, None, 1e-3)
    leaves = [weight, gamma, stored.log_scale_delta]

    def run():
        outputs = dispatch.layer_parameters(weight, None, GRID, norm, stored)
        loss = sum(output.square().sum() for output in outputs)
        if twice:
            loss = sum(
                g.square().sum() for g in torch.autograd.grad(loss, leaves, None, True, True)
            )
        return outputs, torch.autograd.grad(loss, leaves)

    torch.testing.assert_close(run(), by_reference(run), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on NaN
@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.runs("rows._forward")
def test_a_weight_that_is_not_finite_stays_so(device, value, learned):
    weight = weight_of((3, 40), device)
    stored = stored_for(weight, GRID, learned=True, pinned=False) if learned else None
    weight[1, 5] = value
    rounded, _ = dispatch.layer_parameters(weight, None, GRID, None, stored)
    assert rounded.isfinite().all(1).tolist() == [True, False, True]


@pytest.mark.cuda
@pytest.mark.parametrize(
    "grid", [GRID, WeightFormat(Integer(-127, 127), 0), WeightFormat(Integer(-8, 7), 0, 32)]
)
@pytest.mark.runs("rows._forward")
def test_millions_of_weights_of_every_size_are_exact(device, dtype, by_reference, grid):
    sizes = torch.logspace(-6, 3, 4096, device=device)[:, None]
    args = (torch.randn(4096, 4096, device=device) * sizes).to(dtype), None, grid, None
    expected = by_reference(dispatch.layer_parameters, *args)[0]
    assert torch.equal(dispatch.layer_parameters(*args)[0], expected)
