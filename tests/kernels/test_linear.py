"""Large linear layers: products of codes, and weights that are rounded again in backward."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import qatsync
from qatsync import Activations, Recipe, Weights
from qatsync.backends import kernel_ops, linear_choice
from qatsync.runtime import hugging_face
from tests.models import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on NaN

DYNAMIC = Recipe(activations=Activations(dynamic=True))
ON_CODES = pytest.mark.runs("tokens._encode", "product._product", "tokens._decode")
ON_VALUES = pytest.mark.runs("rows._forward")
CASES = [
    pytest.param("int8", "onnxruntime", id="uint8", marks=ON_CODES),
    pytest.param("int8", "tensorrt", id="int8", marks=ON_CODES),
    pytest.param("w4a8", "onnxruntime", id="learned", marks=ON_CODES),
    pytest.param(DYNAMIC, "onnxruntime", id="dynamic", marks=ON_CODES),
    pytest.param("int4-weight-only", "onnxruntime", id="groups", marks=ON_VALUES),
    pytest.param("fp8", "tensorrt", id="fp8", marks=ON_VALUES),
    pytest.param(
        Recipe(Weights(4, "group", learned=True)),
        "onnxruntime",
        id="learned groups",
        marks=ON_VALUES,
    ),
]
every_case = pytest.mark.parametrize(("recipe", "target"), CASES)
# One layer's error, from rounding its operands and results to the dtype.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


@pytest.fixture(autouse=True)
def _any_size(monkeypatch):
    if torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("integer products need a Hopper GPU")
    monkeypatch.setattr(linear_choice, "SMALLEST_WEIGHT", 0)
    monkeypatch.setattr(linear_choice, "SMALLEST_PRODUCT", 0)
    torch.compiler.reset()


def layer(device, recipe="int8", target="onnxruntime", dtype=torch.float32, shape=None):
    """No size fills a tile, and some inputs and weights are clipped."""
    tokens, width, channels = shape or (67 if device == "cuda" else 5, 160, 144)
    model = nn.Sequential(nn.Linear(width, channels)).to(device, dtype)
    x = (torch.randn(2, tokens, width) + 0.5).to(device, dtype)
    qatsync.prepare(model, 0.6 * x, recipe, target=target)
    if hasattr(model, "qatsync_clips"):
        model.qatsync_clips.fill_(0.8)
    return model, x


def results(model, x, run=None, twice=False):
    """The output, and the gradients of the input and of each parameter."""
    x = x.detach().requires_grad_()
    leaves = [x, *(p for p in model.parameters() if p.requires_grad)]
    y = (run or model)(x)
    loss = y.float().square().sum() / 100
    if twice:
        loss = sum(g.square().sum() for g in torch.autograd.grad(loss, leaves, create_graph=True))
    return [y, *torch.autograd.grad(loss, leaves)]


def assert_near(found, expected, tolerance):
    assert [each.dtype for each in found] == [each.dtype for each in expected]
    errors = [relative_error(a.float(), b.float()) for a, b in zip(found, expected, strict=True)]
    assert all(error < tolerance for error in errors), errors


def saved_bytes(model, x):
    """What backward keeps beside the parameters."""
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().size()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = model(x.detach().requires_grad_())
    assert output.requires_grad
    return sum(sizes.values()) - sum(sizes.get(p.data_ptr(), 0) for p in model.parameters())


@every_case
def test_matches_the_reference(device, dtype, by_reference, recipe, target):
    model, x = layer(device, recipe, target, dtype)
    twin = copy.deepcopy(model)
    found, expected = results(model, x), by_reference(results, twin, x)
    assert_near(found, expected, TOLERANCE[dtype])
    assert torch.equal(model._qatsync_pending, twin._qatsync_pending)
    if dtype is torch.float32:
        assert torch.equal(found[1] == 0, expected[1] == 0)


@ON_CODES
@pytest.mark.parametrize("recipe", ["int8", "w4a8"])
def test_autocast(device, by_reference, recipe):
    model, x = layer(device, recipe)
    run = torch.autocast(device, torch.float16)(model.__call__)
    assert_near(results(model, x, run), by_reference(results, model, x, run), 5e-3)


@every_case
def test_backward_keeps_no_rounded_weight(device, by_reference, recipe, target):
    model, x = layer(device, recipe, target, shape=(2, 128, 64))
    size = model[0].weight.nbytes
    assert saved_bytes(model, x) < size / 10
    assert by_reference(saved_bytes, model, x) > size
    results(model, x)


@pytest.mark.runs("product._product")
def test_backward_keeps_a_byte_and_a_bit_for_each_input(device):
    model, x = layer(device, shape=(4, 1024, 16))
    assert 1.125 <= saved_bytes(model, x) / x.numel() < 1.16


@every_case
def test_second_derivatives(device, by_reference, recipe, target):
    model, x = layer(device, recipe, target, shape=(5, 32, 16))
    args = model, x, None, True
    assert_near(results(*args), by_reference(results, *args), 1e-4)


@pytest.mark.parametrize("recipe", ["int8", "int4-weight-only"])
@ON_VALUES
def test_a_frozen_weight_keeps_no_input(device, by_reference, recipe):
    model, x = layer(device, recipe, shape=(32, 256, 16))
    model[0].weight.requires_grad_(False)
    assert saved_bytes(model, x) < x.numel() / 2
    assert_near(results(model, x), by_reference(results, model, x), 1e-5)


@every_case
def test_checkpointing_and_writing_to_the_output(device, recipe, target):
    model, x = layer(device, recipe, target, shape=(5, 32, 16))
    expected = results(model, x, lambda x: 2 * model(x))
    found = results(model, x, lambda x: checkpoint(model, x, use_reentrant=False).mul_(2))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.runs("product._product", "rows._backward")
def test_a_commit_between_forward_and_backward_changes_no_gradient(device):
    model, x = layer(device, "w4a8", shape=(5, 32, 16))

    def run(x):
        y = model(x)
        model.qatsync_clips.mul_(0.5)
        qatsync.update_ranges(model)
        return y

    expected = results(copy.deepcopy(model), x)
    torch.testing.assert_close(results(model, x, run), expected, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", ["int8", DYNAMIC], ids=["static", "dynamic"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@ON_CODES
def test_what_is_not_finite_reaches_the_loss_and_no_range(device, by_reference, recipe, value):
    model, x = layer(device, recipe, shape=(5, 32, 16))
    twin = copy.deepcopy(model)
    x[0, 1, 2], x[1, 3] = value, value
    for each in (model, twin):
        each[0].weight.data[4, 5] = value
    found, expected = results(model, x), by_reference(results, twin, x)
    assert torch.equal(found[0].isfinite(), expected[0].isfinite())
    assert not found[2].isfinite().all()
    assert torch.equal(model._qatsync_pending, twin._qatsync_pending)


@ON_CODES
def test_a_site_that_has_seen_only_zeros_takes_each_tokens_range(device, by_reference):
    model, x = layer(device)
    model.qatsync_ranges.zero_()
    assert_near(results(model, x), by_reference(results, model, x), 0.02)


@pytest.mark.runs("activation._forward")
def test_eval_mode_and_odd_calls_take_the_usual_way(device, paths):
    model, x = layer(device, shape=(5, 32, 16))
    model.eval()(x)
    odd, narrow = layer(device, shape=(5, 24, 16))
    odd(narrow)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model.train()(narrow)
    with pytest.raises(RuntimeError, match="dtype"):
        model(x.half())
    assert "product._product" not in paths


@pytest.mark.parametrize(
    ("recipe", "target", "backend"),
    [
        pytest.param("w4a8", "onnxruntime", "aot_eager", marks=ON_CODES),
        pytest.param("int4-weight-only", "onnxruntime", "aot_eager", marks=ON_VALUES),
        *(pytest.param(*c.values, "inductor", marks=[*c.marks, pytest.mark.slow]) for c in CASES),
    ],
)
def test_a_compiled_graph_runs_the_kernels(device, paths, recipe, target, backend):
    model, x = layer(device, recipe, target, shape=(4, 128, 64))
    twin = copy.deepcopy(model)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    expected = results(twin, x)
    paths.clear()
    assert_near(results(model, x, compiled), expected, 1e-5)
    assert paths.count("rows._forward") == 2
    assert torch.equal(model._qatsync_pending, twin._qatsync_pending)
    assert saved_bytes(compiled, x) < model[0].weight.nbytes / 2


class Again(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(32, 32), nn.Linear(32, 16)

    def forward(self, x):
        for _ in range(len(x)):
            x = 2 * self.a(x)
        return self.b(x[1:])


def _with_more_tokens(model, x):
    return x.repeat(1, 3, 1)


def _with_a_transposed_weight(model, x):
    model[0].weight.data = model[0].weight.data.T.contiguous().T
    return x


def _with_a_narrower_weight(model, x):
    model[0].weight = nn.Parameter(model[0].weight.detach()[:, :96].clone())
    return x[..., :96]


def _with_one_bias_for_all(model, x):
    model[0].bias = nn.Parameter(model[0].bias.detach()[:1].clone())
    return x


def _without_tokens(model, x):
    return x[:, :0]


@ON_CODES
@pytest.mark.parametrize(
    "changed",
    [
        _with_more_tokens,
        _with_a_transposed_weight,
        _with_a_narrower_weight,
        _with_one_bias_for_all,
        _without_tokens,
    ],
)
def test_a_layer_that_has_run_chooses_its_way_as_a_new_one_would(
    device, paths, monkeypatch, changed
):
    model, x = layer(device)
    monkeypatch.setattr(linear_choice, "SMALLEST_PRODUCT", 2 * x.numel() * len(model[0].weight))
    first = x if changed is _with_more_tokens else x.repeat(1, 4, 1)
    results(model, first)
    x, taken, found = changed(model, first), [], []
    for each in model, copy.deepcopy(model):
        start = len(paths)
        found.append(results(each, x))
        taken.append(paths[start:])
    assert taken[0] == taken[1]
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.runs("tokens._encode")
def test_a_compiled_graph_observes_what_eager_mode_does(device):
    """Its sites see unlike numbers of tokens, run more often than planned, and get a NaN."""
    x = torch.randn(4, 32, device=device)
    model = qatsync.prepare(Again().to(device), x[:2], more_examples=[x[:3]])
    twin, x[1] = copy.deepcopy(model), math.nan
    torch.compile(model, backend="aot_eager", fullgraph=True)(x)
    twin(x)
    assert twin._qatsync_pending.isfinite().all()
    assert torch.equal(model._qatsync_pending, twin._qatsync_pending)


@ON_CODES
def test_a_fused_loss_gets_the_quantized_input_of_the_head(device):
    model, x = layer(device, shape=(5, 32, 16))
    plan = model._qatsync.plan.modules["0"]
    frame = hugging_face._HeadFrame(model[0], "0", model, model._qatsync, plan.scope.train, None)
    call = frame.stop_at_product(x, model[0].weight)
    expected = nn.functional.linear(call.input, next(qatsync.quantized_weights(model)).dequantize())
    assert_near([results(model, x)[0]], [expected + model[0].bias], 1e-5)


class Three(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(32, 16) for _ in range(3))
        self.between = between

    def forward(self, x):
        x = x + 1
        return self.q(x).detach() * self.between(self, x) + self.v(x)


@pytest.mark.parametrize(
    ("between", "launches"),
    [
        (lambda model, x: model.k(x), 1),
        (lambda model, x: model.k(x.mul_(0.5)), 2),
        (lambda model, x: torch.no_grad()(model.k)(x), 3),
        (lambda model, x: checkpoint(model.k, x, use_reentrant=False), 3),
    ],
    ids=["same", "written to", "no gradient", "checkpoint"],
)
@pytest.mark.parametrize("recipe", ["int8", DYNAMIC], ids=["static", "dynamic"])
@ON_CODES
def test_layers_that_read_one_tensor_share_its_codes(
    device, paths, by_reference, recipe, between, launches
):
    x = torch.randn(5, 32, device=device, requires_grad=True)
    model = qatsync.prepare(Three(between).to(device), 0.8 * x.detach(), recipe)
    paths.clear()
    y, expected = model(x), by_reference(model, x)
    assert paths.count("tokens._encode") == launches
    found = y, *torch.autograd.grad(y.square().sum(), x)
    expected = expected, *by_reference(lambda: torch.autograd.grad(model(x).square().sum(), x))
    assert_near(found, expected, 1e-5)


@pytest.mark.runs("product._product")
def test_the_ops_keep_their_promises_to_the_compiler(device):
    x, weight, grad = torch.randn(3, 32, 32, device=device)
    grid, ratio = [32, -7, 7, 0], torch.full((32,), 0.8, device=device)
    ranges, uint8 = torch.tensor([[-1.0, 1.0]] * 2, device=device), [0, 255, 0]
    image, seen = x.view(2, 8, 8, 8).permute(0, 3, 1, 2), torch.zeros_like(ranges)
    codes, table, _ = kernel_ops.encode(x, None, 0, uint8)
    scales = kernel_ops.round_weight(weight, ratio, None, grid, x.dtype)[1]
    norm = weight, None, ratio, ratio, ratio, ratio
    bits = torch.randint(256, (128,), dtype=torch.uint8, device=device)
    calls = {
        "encode": (x.t(), ranges, 0, uint8),
        "decode": (codes, table, torch.float16),
        "extremes_of": ([table, table + 1],),
        "round_weight": (weight, ratio, None, grid, torch.float16),
        "weight_gradients": (grad.t(), weight, scales, grid),
        "times_rounded": (grad, weight, scales, grid),
        "integer_linear": (codes, table, weight, None, ratio, None, grid, True, x.dtype, True),
        "fold": (*norm, 1e-3, 7, torch.float16),
        "fold_gradients": (*norm, grad.t(), ratio, 1e-3, 7),
        "quantize_pixels": (image, ratio[:8], image, ranges, seen, 1, uint8, [0.0, 6.0], 0),
        "mask_and_sum": (image, image, bits),
        "mask_twice_and_sum": (image.clone(), image, bits, bits),
        "gate_codes": (image, ratio[:8], None, ranges, seen, [0, 1, 1], [0, 255]),
        "gate_codes_backward": (image, image.abs().byte(), bits, ratio.repeat(16), True),
        "gate": (image[:, ::2], ranges, seen, [0, 1], [0, 255]),
        "gate_backward": (image[:, :4], image[:, ::2], ranges.flatten(), [0, 255]),
    }
    for name, args in calls.items():
        packet = getattr(torch.ops.qatsync, name)
        op = getattr(packet, packet.overloads()[0])
        torch.library.opcheck(op, args, test_utils=["test_schema", "test_faketensor"])


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(1577, 768, 3072), (700, 8192, 2048), (3, 32768, 16)])
@pytest.mark.parametrize("target", ["onnxruntime-vnni", "tensorrt"])
@ON_CODES
def test_large_products(device, by_reference, shape, target):
    model, x = layer(device, "int8", target, shape=shape)
    assert_near(results(model, x), by_reference(results, model, x), 2e-5)
