import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import qatsync
from tests.models import KINDS, Residual, logits, step

pytestmark = pytest.mark.filterwarnings("error:qatsync")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def train_both(model, batches, backend="aot_eager", fullgraph=True, **options):
    """Train a compiled copy beside the model, check that they agree, and count the graphs."""
    twin, counter = copy.deepcopy(model), CompileCounterWithBackend(backend)
    compiled = torch.compile(twin, backend=counter, fullgraph=fullgraph, **options)
    for x in batches:
        assert step(compiled, x) == pytest.approx(step(model, x), rel=1e-6)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=1e-6, atol=1e-8)
    return counter.frame_count


def images():
    return [torch.randn(4, 3, 8, 8, dtype=torch.float64) * (1 + i) for i in range(3)]


@pytest.mark.parametrize("frozen", [False, True])
def test_one_graph_while_ranges_move(frozen):
    model = qatsync.prepare(Residual().double(), images()[0])
    qatsync.freeze(model, ranges=False, batch_norm=frozen)
    assert train_both(model, images()) == 1


def test_folding_leaves_one_convolution_for_each_layer():
    graphs = []

    def keep(graph, _):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    model = qatsync.prepare(Residual().double(), images()[0]).eval()
    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=keep)
    with torch.no_grad():
        torch.compile(model, backend=backend, fullgraph=True)(images()[0])
    assert sum("convolution" in name for name in graphs[0]) == 2
    assert not any("batch_norm" in name for name in graphs[0])


def test_freezing_and_disabling_reach_a_compiled_model():
    x = images()[0]
    model = qatsync.prepare(Residual().double(), x)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    step(compiled, x)
    qatsync.freeze(compiled)
    before = copy.deepcopy(dict(model.named_buffers()))
    step(compiled, 3 * x)
    torch.testing.assert_close(dict(model.named_buffers()), before, rtol=0, atol=0)
    quantized = compiled(x)
    with qatsync.disabled(compiled):
        assert torch.equal(compiled(x), model(x))
        assert not torch.equal(compiled(x), quantized)


def test_attention():
    kind = KINDS["attention"]
    batches = [kind.example()[0].double() for _ in range(2)]
    assert train_both(qatsync.prepare(kind.build().double(), batches[0]), batches) == 1


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)
        self.gate = nn.Conv2d(4, 4, 1)
        self.out = nn.Conv2d(8, 4, 1)

    def forward(self, x):
        x = F.silu(self.conv(x), inplace=True)
        y = F.relu6(x * self.gate(F.adaptive_avg_pool2d(x, 1)).sigmoid())
        return self.out(torch.cat([F.hardswish(y), x + y], dim=1))


def test_functional_ops():
    assert train_both(qatsync.prepare(Gated().double(), images()[0]), images()) == 1


class Hidden(nn.Module):
    """Functions that Dynamo by itself shows to no mode."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(4))

    def forward(self, x):
        for layer, function in zip(
            self.layers, [F.hardswish, torch.relu_, F.hardsigmoid, F.hardtanh_], strict=True
        ):
            x = function(layer(x))
        return x


def test_ops_that_dynamo_would_hide_keep_their_sites():
    assert train_both(qatsync.prepare(Hidden().double(), images()[0]), images(), "eager") == 1


class Checkpointed(nn.Module):
    def __init__(self, closure):
        super().__init__()
        self.closure = closure
        self.first = nn.Conv2d(3, 3, 1)
        self.block = Residual()

    def forward(self, x):
        x = F.relu(self.first(x))
        run = (lambda x: self.block(F.relu(x + x))) if self.closure else self.block
        return checkpoint(run, x, use_reentrant=False)


@pytest.mark.parametrize("frozen", [pytest.param(False, marks=pytest.mark.long), True])
def test_checkpointed_module(frozen):
    model = qatsync.prepare(Checkpointed(closure=False).double(), images()[0])
    qatsync.freeze(model, ranges=False, batch_norm=frozen)
    assert train_both(model, images()) == 1


def test_checkpointed_closure_with_ops_of_its_own():
    model = qatsync.prepare(Checkpointed(closure=True).double(), images()[0])
    assert train_both(model, images()) == 1


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 1)

    def forward(self, x):
        for factor in (1, 100):
            x = checkpoint(self.conv, x * factor, use_reentrant=False)
        return x / 100


def test_a_module_checkpointed_twice_keeps_a_range_for_each_use():
    assert train_both(qatsync.prepare(Twice().double(), images()[0]), images()) == 1


class Breaking(Residual):
    def forward(self, x):
        x = self.relu(self.stem(x))
        y = self.conv(x)
        torch._dynamo.graph_break()
        y = self.norm(y) + x
        return self.head(F.adaptive_avg_pool2d(self.relu(y), 1).flatten(1))


@pytest.mark.parametrize("frozen", [pytest.param(False, marks=pytest.mark.long), True])
def test_graph_break(frozen):
    model = qatsync.prepare(Breaking().double(), images()[0])
    qatsync.freeze(model, ranges=False, batch_norm=frozen)
    train_both(model, images(), fullgraph=False)


def test_a_graph_break_under_a_backend_that_runs_the_traced_ops():
    """They reach the module's mode a second time."""
    train_both(qatsync.prepare(Breaking().double(), images()[0]), images(), "eager", False)


class Interrupted(nn.Module):
    """The compiler gives up a function with a break in a loop, and then meets each op alone."""

    def __init__(self, with_rnn):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)
        self.rnn = nn.GRU(8, 8) if with_rnn else None

    def forward(self, x):
        for layer in (self.a, self.b):
            torch._dynamo.graph_break()
            x = layer(x.sin()).tanh().cos()
        return x if self.rnn is None else self.rnn(x.flatten(0, 1))[0]


@pytest.mark.parametrize("with_rnn", [False, True])
def test_a_forward_that_the_compiler_gives_up(with_rnn):
    model = qatsync.prepare(nn.Sequential(Interrupted(with_rnn)).double(), images()[0])
    assert train_both(model, images(), fullgraph=False) >= 2


def test_learned_ranges_with_all_sizes_dynamic():
    learned = qatsync.Recipe(qatsync.Weights(4, learned=True), qatsync.Activations(4, learned=True))
    model = qatsync.prepare(nn.Sequential(nn.Linear(8, 8)).double(), images()[0], learned)
    train_both(model, images(), dynamic=True)


@pytest.mark.parametrize("name", ["bert", "gpt2", "vit"])
@pytest.mark.long
def test_transformers_give_one_graph(name):
    args, kwargs = KINDS[name].inputs(2, 1)
    model = qatsync.prepare(KINDS[name].build(), kwargs or args).eval()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with torch.no_grad():
        assert torch.equal(logits(compiled(*args, **kwargs)), logits(model(*args, **kwargs)))


def test_large_tensors_are_observed_in_parts():
    x = torch.randn(3, 3, 100, 100, dtype=torch.float64).to(memory_format=torch.channels_last)
    x[1, 2, 3, 4] = 9
    model = qatsync.prepare(nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU()).double(), x)
    assert train_both(model, [x, 2 * x]) == 1


@pytest.mark.parametrize(
    "target",
    [
        pytest.param("onnxruntime", marks=pytest.mark.long),
        pytest.param("tensorrt", marks=pytest.mark.slow),
    ],
)
def test_inductor(target):
    model = qatsync.prepare(Residual().double(), images()[0], target=target)
    qatsync.freeze(model, ranges=False)
    assert train_both(model, images(), backend="inductor") == 1
