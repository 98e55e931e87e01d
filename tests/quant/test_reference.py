import math

import pytest
import torch

from qatsync.formats import reference
from qatsync.formats.integer import Integer
from qatsync.formats.scaled import ActivationFormat, WeightFormat

UINT8, INT8 = ActivationFormat(Integer(0, 255)), ActivationFormat(Integer(-128, 127))


def by_onnx_runtime(x, scale, zero_point, axis=0):
    """QuantizeLinear's codes, and DequantizeLinear's values for them."""
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    kind = "int8" if zero_point.dtype == torch.int8 else "uint8"
    shape = f"[{len(scale)}]" if scale.dim() else ""
    axes = ",".join("?" * x.dim())
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21]>
        g (float[{axes}] x, float{shape} s, {kind}{shape} z) => ({kind}[{axes}] q, float[{axes}] y)
        {{
            q = QuantizeLinear <axis = {axis}> (x, s, z)
            y = DequantizeLinear <axis = {axis}> (q, s, z)
        }}""")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(model.SerializeToString(), options)
    feed = {"x": x.numpy(), "s": scale.numpy(), "z": zero_point.numpy()}
    return [torch.from_numpy(output) for output in session.run(None, feed)]


@pytest.mark.parametrize("grid", [UINT8, INT8], ids=["uint8", "int8"])
@pytest.mark.parametrize("seed", range(20))
def test_activations_match_quantize_linear(seed, grid):
    torch.manual_seed(seed)
    size = 10 ** torch.empty(()).uniform_(-8, 8)
    span = (torch.randn(2) * size).sort().values
    scale, zero_point, _ = reference.scale_and_zero_point(span, grid)
    ties = (torch.arange(-300, 300) + 0.5) * scale
    x = torch.cat([3 * size * torch.randn(2000), ties, span, torch.zeros(1)])
    kind = torch.int8 if grid.symmetric else torch.uint8
    _, expected = by_onnx_runtime(x, scale, zero_point.to(kind))
    assert torch.equal(reference.fake_quantize(x, span, grid), expected)


@pytest.mark.parametrize("qmax", [7, 64, 127])
@pytest.mark.parametrize("axis", [0, 1])
def test_weights_match_quantize_linear(axis, qmax):
    weight = torch.randn(9, 7, 3) * 10 ** torch.randn(9, 7, 1)
    grid = WeightFormat(Integer(-qmax, qmax), axis)
    codes, scale = reference.quantize_weight(weight, grid)
    zeros = torch.zeros(scale.numel(), dtype=torch.int8)
    expected_codes, expected = by_onnx_runtime(weight, scale.flatten(), zeros, axis)
    assert torch.equal(codes, expected_codes.float())
    assert torch.equal(reference.fake_quantize_weight(weight, grid), expected)
    assert (codes.abs().amax([1 - axis, 2]) == qmax).all()


def test_ties_go_to_even_codes():
    x = torch.tensor([0.5, 1.5, 2.5, -0.5, -1.5])
    rounded = reference.fake_quantize(x, torch.tensor([-127.0, 127.0]), INT8)
    assert rounded.tolist() == [0, 2, 2, 0, -2]


@pytest.mark.parametrize(
    "grid",
    [UINT8, INT8, ActivationFormat(Integer(0, 15)), ActivationFormat(Integer(0, 65535))],
    ids=str,
)
@pytest.mark.parametrize("span", [(-1.3, 7.7), (2.0, 5.0), (-5.0, -2.0), (3.0, 3.0)])
def test_zero_is_exact_and_the_error_is_half_a_step(span, grid):
    x, span = torch.linspace(*span, 1001, dtype=torch.float64), torch.tensor(span).double()
    scale, _, _ = reference.scale_and_zero_point(span, grid)
    rounded = reference.fake_quantize(x, span, grid)
    assert (rounded - x).abs().max() <= scale * 0.5001
    assert torch.equal(reference.fake_quantize(rounded, span, grid), rounded)
    assert reference.fake_quantize(x.new_zeros(1), span, grid) == 0


@pytest.mark.parametrize("span", [(0.0, 0.0), (0.0, 1e-44), (-3e38, 3e38)])
def test_a_range_with_no_usable_scale_passes_values_and_gradients(span):
    x = torch.randn(9, requires_grad=True)
    y = reference.fake_quantize(x, torch.tensor(span), UINT8)
    y.sum().backward()
    assert torch.equal(y, x)
    assert torch.equal(x.grad, torch.ones(9))


def test_non_finite_values_pass_and_are_not_observed():
    x = torch.tensor([math.nan, math.inf, -math.inf, -2.0, 1e38])
    y = reference.fake_quantize(x, torch.tensor([0.0, 255e-6]), UINT8)
    torch.testing.assert_close(y, torch.tensor([*x[:3], 0, 255e-6]), equal_nan=True)
    assert reference.extremes(x).tolist() == [2, x[4]]
    assert (
        reference.extremes(x[:3]).tolist() == reference.extremes(x[:0]).tolist() == [-math.inf] * 2
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_rounded_in_float32(dtype):
    x, span = torch.randn(1000).to(dtype), torch.tensor([-1.0, 2.0])
    expected = reference.fake_quantize(x.float(), span, UINT8).to(dtype)
    assert torch.equal(reference.fake_quantize(x, span, UINT8), expected)


def test_gradients_match_torchs_own_fake_quantization():
    x, span = (3 * torch.randn(1000)).requires_grad_(), torch.tensor([-2.0, 5.96875])
    ours = reference.fake_quantize(x, span, UINT8)
    theirs = torch.fake_quantize_per_tensor_affine(x, 1 / 32, 64, 0, 255)
    assert torch.equal(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (ours, theirs)))


@pytest.mark.parametrize("axis", [0, 1])
def test_each_group_has_its_own_scale(axis):
    weight = torch.randn(3, 4, 16) * 10 ** torch.arange(4.0)[:, None]
    scale = weight.abs().amax(2, keepdim=True) / 7
    expected, weight = ((weight / scale).round() * scale).flatten(1), weight.flatten(1)
    actual = reference.fake_quantize_weight(
        weight.movedim(0, axis), WeightFormat(Integer(-7, 7), axis, 16)
    )
    torch.testing.assert_close(actual.movedim(axis, 0), expected)


@pytest.mark.parametrize("size", [0.0, 1e-44, 1e-30, 1e38])
def test_extreme_weights_have_a_positive_finite_scale(size):
    codes, scale = reference.quantize_weight(
        torch.full((2, 3), size), WeightFormat(Integer(-127, 127), 0)
    )
    assert (scale > 0).all()
    assert (codes * scale).isfinite().all()
    assert codes.abs().max() <= 127


def test_statistics_skip_only_the_channels_that_are_not_finite():
    mean, var = torch.zeros(3), torch.ones(3)
    batch = torch.tensor([[2.0, math.nan, 2.0], [3.0, 3.0, math.inf]])
    reference.move_statistics(mean, var, batch, 0.5)
    assert (mean.tolist(), var.tolist()) == ([1, 0, 0], [2, 1, 1])


def test_full_range_groups_turn_the_extra_code_to_their_largest_weight():
    weight = torch.zeros(4, 16)
    weight[:3, :2] = torch.tensor([[-8.0, 3.0], [16.0, -6.0], [7.0, -7.0]])
    codes, scale = reference.quantize_weight(weight, WeightFormat(Integer(-8, 7), 0, 16))
    assert scale.flatten()[:3].tolist() == [1, -2, 1]
    assert codes[:, 0, :2].tolist() == [[-8, 3], [-8, 3], [7, -7], [0, 0]]


@pytest.mark.parametrize("qmax", [1, 3, 7])
def test_full_range_groups_clip_nothing_and_round_better(qmax):
    weight, errors = torch.randn(256, 64), []
    for full_range in (False, True):
        grid = WeightFormat(Integer(-qmax - full_range, qmax), 0, 32)
        codes, scale = reference.quantize_weight(weight, grid)
        assert (codes.min(), codes.max()) == (grid.number.qmin, qmax)
        error = codes * scale - weight.view(256, 2, 32)
        assert (error.abs() <= 0.5001 * scale.abs()).all()
        errors.append(error.square().mean())
    assert errors[1] < 0.85 * errors[0]
