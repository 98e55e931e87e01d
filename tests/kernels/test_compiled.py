"""The kernels as ops of a compiled graph, with the sums that they take over."""

import copy

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional as F

import qatsync
from qatsync.backends import compiled_kernels, dispatch, stamps
from qatsync.backends.opaque import kernels
from qatsync.backends.triton.layout import channel_tiles
from qatsync.formats.integer import Integer
from qatsync.formats.scaled import ActivationFormat
from tests.models import relative_error

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter's, on NaN
    pytest.mark.runs("activation._forward"),
]


@pytest.fixture(autouse=True)
def _exact(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()


class Block(nn.Module):
    def __init__(self, between=lambda x: x):
        super().__init__()
        self.stem, self.between = nn.Conv2d(3, 8, 1), between
        self.conv, self.norm = nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)
        self.head = nn.Conv2d(8, 3, 1)
        nn.init.normal_(self.norm.bias)

    def forward(self, x):
        x = F.relu6(self.stem(x))
        y = self.norm(self.conv(x))
        if self.training:
            self.between(y)
        y += x
        if self.training:
            self.between(y)
        return self.head(F.relu(y, inplace=True))


def prepared(device, target="onnxruntime", frozen=True, **options):
    x = torch.randn(3, 3, 5, 7, device=device).contiguous(memory_format=torch.channels_last)
    model = Block(**options).to(device, memory_format=torch.channels_last)
    qatsync.prepare(model, 0.7 * x, target=target)
    qatsync.freeze(model, ranges=False, batch_norm=frozen)
    return model, x


def assert_like_eager(model, x, **options):
    def results(model, call):
        y = call(x)
        gradients = torch.autograd.grad(y.float().square().sum(), list(model.parameters()))
        return y, torch.cat([each.flatten() for each in gradients]), model._qatsync_pending

    twin = copy.deepcopy(model)
    found = results(model, torch.compile(model, **{"fullgraph": True, **options}))
    expected = results(twin, twin)
    # Where the bias is added decides its last bit, and so now and then a code.
    errors = [relative_error(a.float(), b.float()) for a, b in zip(found, expected, strict=True)]
    assert max(errors) < (2e-3 if x.dtype == torch.float32 else 3e-2), errors


@pytest.mark.parametrize(
    "target", ["onnxruntime", pytest.param("tensorrt", marks=pytest.mark.slow)]
)
@pytest.mark.runs("folding._forward", "folding._backward", "bias_gradient._backward")
def test_biases_and_residuals_are_added_by_the_quantizer(device, target):
    graphs = []

    def keep(graph, _):
        graphs.append(graph.graph)
        return make_boxed_func(graph)

    assert_like_eager(*prepared(device, target), backend=aot_autograd(fw_compiler=keep))
    sites = [node.kwargs for node in graphs[0].nodes if "quantize_pixels" in str(node.args[:1])]
    assert sum(site["bias"] is not None for site in sites) == 2
    assert sum(site["other"] is not None for site in sites) == 1
    kept = [node.meta["val"] for node in graphs[0].output_node().args[0]]
    assert torch.bool not in [each.dtype for each in kept]
    assert sum(each.nbytes for each in kept if each.dtype == torch.uint8) <= 4 * 3 * 5 * 7


@pytest.mark.parametrize("channels", [8, 24, 144])
@pytest.mark.runs("bias_gradient._backward")
def test_a_sums_values_and_gradients(device, dtype, monkeypatch, by_reference, channels):
    size = 57 if device == "cuda" else 3
    if device == "cpu":  # the interpreter takes long for each program
        module = kernels("bias_gradient")
        monkeypatch.setattr(module, "channel_tiles", lambda n: (2, *channel_tiles(n)[1:]))
    x, other, grad = torch.randn(3, 5, size, size, channels).to(device, dtype).movedim(-1, 2)
    leaves = [each.requires_grad_() for each in (x, torch.randn(channels).to(x), other)]
    ranges, seen = torch.tensor([[[0.0, 2.0]], [[-9.0, -9.0]]], device=device)
    pending, fmt = seen.clone(), ActivationFormat(Integer(0, 255))
    total = x + leaves[1].view(-1, 1, 1) + other
    stamps.stamped(total)
    y = compiled_kernels.quantized_sum(total, *leaves, ranges, seen, 0, [0, 255, 0], [0.0, 6.0])
    expected = by_reference(dispatch.activation, total, ranges, pending, 0, fmt, (0.0, 6.0))
    assert torch.equal(y, expected)
    assert torch.equal(seen, pending)
    found, wanted = (torch.autograd.grad(each, leaves, grad) for each in (y, expected))
    torch.testing.assert_close(found[::2], wanted[::2], rtol=0, atol=0)
    torch.testing.assert_close(found[1], wanted[1], rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize(
    "between",
    [
        pytest.param(lambda y: y[:, :2].mul_(2), id="through a view", marks=pytest.mark.slow),
        pytest.param(lambda y: torch.neg_(y), id="unseen by any mode"),
    ],
)
def test_a_write_between_a_sum_and_its_quantizer_counts(device, between):
    model, x = prepared(device, "tensorrt", between=between)
    assert_like_eager(model, x, backend="aot_eager")


@pytest.mark.slow
@pytest.mark.parametrize("gated", [nn.SiLU, nn.Hardswish])
def test_a_gated_function_that_writes_to_a_sum(device, gated):
    layers = nn.Conv2d(3, 8, 1), gated(inplace=True), nn.Conv2d(8, 8, 1)
    x = torch.randn(3, 3, 5, 7, device=device).contiguous(memory_format=torch.channels_last)
    model = nn.Sequential(*layers).to(device, memory_format=torch.channels_last)
    assert_like_eager(qatsync.prepare(model, x), x, backend="aot_eager")


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.abs() * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


@pytest.mark.slow
def test_a_users_function_after_a_sum_keeps_the_graph_whole(device):
    assert_like_eager(*prepared(device, between=lambda y: Doubled.apply(y)), backend="aot_eager")


@pytest.mark.slow
def test_a_graph_break_after_a_sum(device):
    model, x = prepared(device, between=torch.compiler.disable(lambda y: y.mul_(2)))
    assert_like_eager(model, x, backend="aot_eager", fullgraph=False)


@pytest.mark.slow
def test_sizes_that_vary(device):
    assert_like_eager(*prepared(device), backend="aot_eager", dynamic=True)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("target", "frozen", "dtype"),
    [("onnxruntime", False, torch.float32), ("tensorrt", True, torch.bfloat16)],
)
def test_inductor(device, target, frozen, dtype):
    model, x = prepared(device, target, frozen)
    assert_like_eager(model.to(dtype), x.to(dtype))
