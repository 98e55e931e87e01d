"""Kernels of a compiled graph that stand for several sites: a residual's, and a SiLU's."""

import copy
import math

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import qatsync
from qatsync.backends import compiled_kernels, compiled_silu, dispatch, stamps
from qatsync.backends.opaque import kernels
from qatsync.backends.triton.layout import channel_tiles
from qatsync.formats.integer import Integer
from qatsync.formats.scaled import ActivationFormat
from tests.kernels.test_compiled import Doubled, assert_like_eager

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on NaN
slow = pytest.mark.slow
GRIDS = [[0, 255], [-127, 127]]


@pytest.fixture(autouse=True)
def _exact_and_quick(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()
    if not torch.cuda.is_available():  # the interpreter takes long for each program
        module = kernels("bias_gradient")
        monkeypatch.setattr(module, "channel_tiles", lambda n: (2, *channel_tiles(n)[1:]))


def images(count, device, dtype):
    """They fill some programs, and a part of the last. The first has values without a code."""
    size = 57 if device == "cuda" else 7
    made = (3 * torch.randn(count, 3, size, size, 24)).to(device, dtype)
    made[0, 0, 0, 0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    return made.movedim(-1, 2).unbind()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def assert_same_gradients(found, expected):
    """The third is a bias's, whose sum has another order."""
    assert_same(found[:2], expected[:2])
    torch.testing.assert_close(found[2:], expected[2:], rtol=1e-2, atol=1e-2, equal_nan=True)


@pytest.mark.parametrize(
    ("grid", "inner_span", "has_bias", "readers"),
    [
        (GRIDS[0], [-4.0, 5.0], True, 2),
        (GRIDS[1], [-4.0, 5.0], True, 1),
        (GRIDS[0], [0.0, 0.0], False, 2),
    ],
)
@pytest.mark.runs("residual._forward")
def test_a_residuals_values_and_gradients(
    device, dtype, by_reference, grid, inner_span, has_bias, readers
):
    x, other, *grads = images(2 + readers, device, dtype)
    grads[0][0, 5], other[-1, -1, -1, -1] = math.inf, math.inf
    bias = torch.randn(24).to(x) if has_bias else None
    leaves = [each.requires_grad_() for each in (x, other, bias) if each is not None]
    ranges = torch.tensor([inner_span, [0.0, 4.0]], device=device)
    before, pending, spoiled = (torch.full_like(ranges, v) for v in (-math.inf, -math.inf, 99))
    fmt, biased = ActivationFormat(Integer(*grid)), x + bias.view(-1, 1, 1) if has_bias else x
    term = by_reference(dispatch.activation, biased, ranges, pending, 0, fmt)
    total = term + other
    expected = by_reference(dispatch.activation, total, ranges, pending, 1, fmt, (0.0, 6.0))
    stamps.stamped(total)
    vars(term)[stamps._ORIGINAL] = term
    site, inner = (ranges, spoiled, 1, grid, [0.0, 6.0]), (x, bias, 0, before)
    y, twin, seen = compiled_kernels.quantized_residual(total, term, None, other, *site, *inner)
    assert_same([y, twin, seen], [expected, expected, pending])
    assert_same_gradients(
        torch.autograd.grad([y, twin][:readers], leaves, grads, retain_graph=True),
        torch.autograd.grad([expected] * readers, leaves, grads),
    )


def silus(x, other, bias, ranges, grid):
    """The output, extremes and gradients from the one kernel, and from the two of eager mode."""
    leaves = [each.requires_grad_() for each in (x, other, bias)]
    total, fmt = x + bias.view(-1, 1, 1) + other, ActivationFormat(Integer(*grid))
    seen, pending = torch.full((2, 3, 2), -math.inf, device=x.device)
    stamps.stamped(total)
    y = compiled_silu.silu_of_sum(total, x, bias, other, ranges, seen, [0, 1, 2], grid)
    rounded = dispatch.activation(total, ranges, pending, 0, fmt)
    expected = dispatch.fused_silu(rounded, ranges, pending, (1, 2), fmt, False, None)
    grad = torch.randn_like(x)
    grad[1, 7] = math.nan
    pairs = (y, seen), (expected, pending)
    return [(*pair, torch.autograd.grad(pair[0], leaves, grad)) for pair in pairs]


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("finite", [False, True])
@pytest.mark.runs("gated_codes._forward", "bias_gradient._backward", "gated._backward")
def test_a_silus_values_and_gradients(device, dtype, grid, finite):
    x, other = images(3, device, dtype)[int(finite) :][:2]
    ranges = torch.tensor([[-7.0, 9.0], [0.0, 0.9], [-0.2, 6.0]], device=device)
    if finite:  # whole programs, so that all extremes come from the tables
        x, other = (z[:2, :, :1, :1].repeat(1, 1, 8, 8) for z in (x, other))
        x, other = (z.contiguous(memory_format=torch.channels_last) / 2 for z in (x, other))
    found, expected = silus(x, other, torch.randn(24).to(x), ranges, grid)
    assert_same(found[:2], expected[:2])
    assert_same_gradients(found[2], expected[2])


@pytest.mark.runs("gated_codes._forward")
def test_a_silu_whose_input_has_no_range_yet(device):
    x, other = images(2, device, torch.float32)
    found, expected = silus(x, other, torch.randn(24).to(x), x.new_zeros(3, 2), GRIDS[0])
    assert_same(found[:2], expected[:2])
    torch.testing.assert_close(found[2][0], expected[2][0], rtol=0.02, atol=0.07, equal_nan=True)


class Net(nn.Module):
    """``events`` are called in training, with the tensor at the place that they are named for."""

    def __init__(self, **events):
        super().__init__()
        self.events = events
        self.stem, self.head = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 3, 1)
        self.convs = nn.ModuleList(nn.Conv2d(8, 8, 1, bias=False) for _ in range(2))
        self.norms = nn.ModuleList(nn.BatchNorm2d(8) for _ in range(2))
        for norm in self.norms:
            nn.init.normal_(norm.bias)

    def at(self, place, x):
        return self.events[place](x) if self.training and place in self.events else None

    def block(self, x, index):
        y = self.norms[index](self.convs[index](x))
        self.at("term", y)
        if "apart" in self.events:
            return F.relu(x + y), y
        y += x
        self.at("sum", y)
        y = F.relu(y, inplace=True)
        self.at("result", y)
        return y, None

    def forward(self, x):
        x, term = self.block(F.silu(self.stem(x), inplace=True), 0)
        if "checkpoint" in self.events:
            y = checkpoint(self.block, x, 1, use_reentrant=False)[0]
        else:
            y = self.block(x, 1)[0]
        self.at("term, later", term)
        self.at("result, later", x)
        y = self.head(y)
        return y if term is None or not self.training else torch.cat([y, term], 1)


def prepared(device, frozen=True, ranges=False, **events):
    x = torch.randn(3, 3, 5, 7, device=device).contiguous(memory_format=torch.channels_last)
    model = Net(**events).to(device, memory_format=torch.channels_last)
    qatsync.prepare(model, 0.7 * x)
    qatsync.freeze(model, ranges=ranges, batch_norm=frozen)
    return model, x


@pytest.mark.runs("residual._forward", "gated_codes._forward")
def test_each_convolution_is_followed_by_one_kernel_each_way(device):
    calls = []

    def keep(graph, _):
        graph.graph.eliminate_dead_code()
        calls.extend((f"{node.target}{node.args[:1]}", node) for node in graph.graph.nodes)
        return make_boxed_func(graph)

    assert_like_eager(*prepared(device), backend=aot_autograd(fw_compiler=keep))
    sites = [node.kwargs for name, node in calls if "qatsync.quantize_pixels" in name]
    assert [site["inner_row"] is not None for site in sites if site["other"] is not None] == [1, 1]
    assert sum("qatsync.gate" in name for name, _ in calls if "getitem" not in name) == 2
    assert not any("qatsync.mask_and_sum" in name for name, _ in calls)
    masks = [node.kwargs for name, node in calls if "qatsync.mask_twice_and_sum" in name]
    assert [mask["twin"] is not None for mask in masks] == [False, True]


def zero_through_data(y):
    y.data[:, :2] = 0


EVENTS = {
    "an unseen write": lambda y: torch.neg_(y),
    "a write through a view": lambda y: y[:, :2].mul_(2),
    "an unseen write through data": zero_through_data,
    "a user's function": lambda y: Doubled.apply(y),
}


@pytest.mark.parametrize("place", ["term", pytest.param("sum", marks=slow), "result"])
@pytest.mark.parametrize(
    "event", [name if "unseen" in name else pytest.param(name, marks=slow) for name in EVENTS]
)
@pytest.mark.runs("gated_codes._forward")
def test_something_comes_between_two_sites(device, place, event):
    assert_like_eager(*prepared(device, **{place: EVENTS[event]}), backend="aot_eager")


@slow
@pytest.mark.parametrize("place", ["term", "sum", "result"])
@pytest.mark.parametrize("event", [id, EVENTS["an unseen write"]], ids=["idle", "writing"])
@pytest.mark.runs("gated_codes._forward")
def test_a_graph_break_between_two_sites(device, place, event):
    model, x = prepared(device, **{place: torch.compiler.disable(lambda y: event(y))})
    assert_like_eager(model, x, backend="aot_eager", fullgraph=False)


@pytest.mark.parametrize("place", ["term, later", "result, later"])
@pytest.mark.skipif(torch.__version__ < "2.14", reason="such a hook ends the graph")
@pytest.mark.runs("residual._forward")
def test_a_hook_on_a_tensor_that_has_been_read_gets_the_whole_gradient(device, place):
    model, x = prepared(device, apart=True, **{place: lambda y: y.register_hook(lambda g: 3 * g)})
    assert_like_eager(model, x, backend="aot_eager")


class Hooked(nn.Module):
    """It puts a hook on one of its tensors at the end, when all of them have been read."""

    def __init__(self, place):
        super().__init__()
        self.place, self.norm = place, nn.BatchNorm2d(8)
        self.convs = nn.ModuleList(nn.Conv2d(n, 8, 1) for n in (3, 8, 8, 8, 8))

    def forward(self, x):
        x = F.relu(before_relu := self.convs[0](x))
        x = F.silu(before_silu := self.convs[1](x))
        x = F.relu(total := (term := self.convs[2](x)) + x)
        y = self.convs[4](self.norm(before_norm := self.convs[3](x)))
        if self.training and y.requires_grad:
            (before_relu, before_silu, term, total, before_norm)[self.place].register_hook(_tripled)
        return y


def _tripled(grad):
    return 3 * grad


@pytest.mark.parametrize("target", ["onnxruntime", pytest.param("tensorrt", marks=slow)])
@pytest.mark.parametrize("place", range(5))
@pytest.mark.skipif(torch.__version__ < "2.14", reason="such a hook ends the graph")
@pytest.mark.runs("activation._forward")
def test_a_late_hook_on_what_a_kernel_adds_up_itself_is_called(device, place, target):
    x = torch.randn(3, 3, 5, 7, device=device).contiguous(memory_format=torch.channels_last)
    model = Hooked(place).to(device, memory_format=torch.channels_last)
    qatsync.freeze(qatsync.prepare(model, 0.7 * x, target=target), ranges=False)
    assert_like_eager(model, x, backend="aot_eager")


class Forward(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.middle, self.stem, self.head = middle, nn.Conv2d(3, 8, 1), nn.Conv2d(8, 3, 1)
        self.conv = nn.Conv2d(8, 8, 1)

    def forward(self, x):
        return self.middle(self, F.relu(self.stem(x)))


def frozen_before_its_site(m, x):
    with torch.no_grad():
        y = m.conv(x)
    return m.head(F.relu(y)) + m.head(F.silu(m.conv(x)))


def added_without_gradients(m, x):
    y = m.conv(x)
    with torch.no_grad():
        y += x
    return m.head(F.relu(y))


def hooked_and_then_written(m, x):
    out = m.head(F.relu((y := m.conv(x)) + x))
    if y.requires_grad and torch.__version__ >= "2.14":
        y.register_hook(_tripled)
    return torch.cat([out, y.mul_(2)], 1)


@pytest.mark.parametrize(
    "middle", [frozen_before_its_site, added_without_gradients, hooked_and_then_written]
)
@pytest.mark.runs("activation._forward")
def test_gradients_take_the_way_that_they_take_in_eager_mode(device, middle):
    x = torch.randn(3, 3, 5, 7, device=device).contiguous(memory_format=torch.channels_last)
    model = Forward(middle).to(device, memory_format=torch.channels_last)
    assert_like_eager(qatsync.prepare(model, 0.7 * x), x, backend="aot_eager")


CASES = {
    "a term is returned": {"apart": True},
    "live batch norm": {"frozen": False},
    "checkpointed": {"checkpoint": True},
}


@pytest.mark.parametrize(
    "case", [name if "term" in name else pytest.param(name, marks=slow) for name in CASES]
)
@pytest.mark.runs("residual._forward", "gated_codes._forward")
def test_other_forwards(device, case):
    assert_like_eager(*prepared(device, **CASES[case]), backend="aot_eager")


@slow
@pytest.mark.runs("residual._forward", "gated_codes._forward")
def test_sizes_that_vary(device):
    assert_like_eager(*prepared(device), backend="aot_eager", dynamic=True)


@slow
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.runs("residual._forward", "gated_codes._forward")
def test_frozen_ranges_and_evaluation_observe_nothing(device, training):
    model, x = prepared(device, ranges=training)
    twin = copy.deepcopy(model.train(training))
    with torch.set_grad_enabled(training):
        y = torch.compile(model, backend="aot_eager", fullgraph=True)(x)
        torch.testing.assert_close(y, twin(x), rtol=0, atol=0.02)
    assert_same(model._qatsync_pending, twin._qatsync_pending)


@pytest.mark.cuda
@pytest.mark.parametrize("case", ["plain", "dynamic", "an unseen write", *CASES])
@pytest.mark.runs("gated_codes._forward")
def test_inductor(device, paths, case):
    events = {"term": EVENTS[case]} if case in EVENTS else CASES.get(case, {})
    assert_like_eager(*prepared(device, **events), dynamic=case == "dynamic")
    if case == "plain":  # the compiled forward ran first, whose other sites are at its two ends
        assert paths[: paths.index("folding._backward")].count("activation._forward") == 2
