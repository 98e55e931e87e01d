"""Export traces the user's own model, with its hooks and wrappers, and gives it back unchanged."""

import copy
import io
import types
import warnings
from collections import OrderedDict

import accelerate
import lightning
import onnx
import pytest
import torch
import transformers
from torch import nn
from torch.jit._trace import trace as jit_trace  # torch 2.16 has no torch.jit.trace

import qatsync
from tests.export.helpers import Net, assert_lockstep, assert_same, calibrated, call, stored

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
WEIGHTS = 4 * 8 + 8 * 2
FEATURES = {}
SLOW = pytest.mark.slow


def _layers():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))


def _assert_integer(path):
    assert stored(path, onnx.TensorProto.INT8) >= WEIGHTS
    assert not stored(path, onnx.TensorProto.BFLOAT16)


def test_hooks_closures_and_wrappers(ship, path):
    def forward(net, x):
        net.body(x)
        return net.head(net.kept["mid"]), FEATURES["last"], net.shift(x)

    model = Net(forward, body=_layers(), head=nn.Linear(8, 3), kept={})
    model.body[1].register_forward_hook(lambda _, __, y: model.kept.update(mid=y))
    model.body.register_forward_hook(lambda _, __, y: FEATURES.update(last=y))
    bias = model.body[0].bias
    model.shift = lambda x: x + bias[:4]
    calibrated(model, X)
    whole, part = model.forward, model.body[0].forward
    model.forward = lambda x: whole(x / 2)
    model.body[0].forward = torch.compile(lambda x: part(x).neg(), backend="eager")
    last = FEATURES["last"]
    file = ship(model, X)
    assert FEATURES["last"] is last
    assert_same(file, model, X.flip(1)[:3])
    _assert_integer(path)


def test_half_precision_in_closures_and_helpers(ship):
    model = Net(lambda net, x: net.body(x.to(net.dtype) * net.helper.gains[0]) + net.shift())
    model.body, model.dtype = _layers().bfloat16(), torch.bfloat16
    model.helper = types.SimpleNamespace(gains=[torch.full([4], 0.5).bfloat16()])
    bias = model.body[2].bias
    model.shift = lambda: torch.dot(bias, model.body[2].bias)
    file = ship(calibrated(model, X), X)
    assert (model.dtype, model.helper.gains[0].dtype) == (torch.bfloat16, torch.bfloat16)
    assert model.body[2].bias is bias
    torch.testing.assert_close(file(X), call(model, X).float(), atol=0.03, rtol=0)


@pytest.fixture
def accelerate_state():
    """It is one for the process, and any test with a Trainer leaves it set."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def _train(model, backward=torch.Tensor.backward):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    backward(model(X).float().square().mean())
    optimizer.step()


def _after_accelerate(model, _):
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    _train(model := accelerator.prepare(model), accelerator.backward)
    return model


def _after_fabric(model, _):
    fabric = lightning.Fabric(accelerator="cpu", precision="bf16-mixed")
    _train(model := fabric.setup(model), fabric.backward)
    return model


def _after_trainer(model, folder):
    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["input"]).square().mean()

    options = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, bf16=True, use_cpu=True, **options)
    Trainer(model, arguments, train_dataset=[{"input": x} for x in X]).train()
    return model


def _after_lightning(model, _):
    class Module(lightning.LightningModule):
        def forward(self, x):
            return self.model(x.to(self.device, self.dtype))

        def training_step(self, x):
            return self(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    module.model = model
    lightning.Trainer(accelerator="cpu", precision="bf16-mixed", max_steps=1, barebones=True).fit(
        module, torch.utils.data.DataLoader(X, 6)
    )
    return module


@pytest.mark.parametrize(
    "train", [_after_accelerate, _after_fabric, _after_lightning, _after_trainer]
)
def test_straight_after_mixed_precision(train, ship, path, accelerate_state):
    model = qatsync.prepare(_layers(), X).train()
    trained = train(model, path.parent)
    before = call(trained.eval(), X)
    file = ship(trained, X, dynamic_axes={})
    _assert_integer(path)
    assert torch.equal(call(trained, X), before)  # still in bfloat16
    plain = qatsync.prepare(_layers(), X)
    plain.load_state_dict(model.state_dict())
    assert_same(file, plain.eval(), X)


class Restless(nn.Module):
    """Writes to every kind of state that it has, and merges an adapter in eval mode."""

    def __init__(self):
        super().__init__()
        self.layer, self.merged, self.fails = nn.Linear(4, 2), False, False
        self.register_buffer("calls", torch.zeros(()))
        self.log = types.SimpleNamespace(count=0, total=torch.zeros(()), seen=OrderedDict())

    def train(self, mode=True):
        if self.merged == mode:
            self.layer.weight.data += -0.1 if mode else 0.1
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        self.calls += 1
        self.log.count += 1
        if not torch.compiler.is_exporting():
            self.log.total += 1
        self.log.seen[self.log.count] = x
        y = self.layer(x)
        return y.digamma() if self.fails else y


@pytest.mark.parametrize(("fails", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_the_model_is_given_back_as_it_was(fails, dtype, path):
    model = calibrated(Restless(), X).to(dtype).train()
    model.fails, model.layer.training = fails, False
    loss = model(X.to(dtype)).sum()
    tensors = [*model.parameters(), *model.buffers()]
    values, log = copy.deepcopy(model.state_dict()), copy.deepcopy(model.log)
    attributes = [dict(vars(module)) for module in model.modules()]
    # DDP's hooks are on this node, which torch drops if the parameter's dtype or device changes.
    accumulator = torch.autograd.graph.get_gradient_edge(model.layer.weight).node
    if fails:
        with pytest.raises(ValueError, match="digamma"):
            qatsync.export(model, X, path, dynamic_axes={})
    else:
        qatsync.export(model, X, path, dynamic_axes={})
    for module, before in zip(model.modules(), attributes, strict=True):
        assert vars(module).keys() == before.keys()
        assert all(vars(module)[name] is value for name, value in before.items())
    assert list(map(id, (*model.parameters(), *model.buffers()))) == list(map(id, tensors))
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)
    torch.testing.assert_close(vars(model.log), vars(log), rtol=0, atol=0)
    assert torch.autograd.graph.get_gradient_edge(model.layer.weight).node is accumulator
    loss.backward()
    with torch.autocast("cpu"):
        assert (X @ X.T).dtype == torch.bfloat16


def test_a_model_that_cannot_be_copied(ship, path):
    model = calibrated(_layers(), X)
    model.batches = (x for x in X)
    ship(model, X)
    assert_lockstep(path, model, X)


def test_a_file_with_the_example_built_in_gets_a_warning(ship):
    def forward(net, x):
        return net.a(x) + (X if torch.compiler.is_exporting() else x)

    model = calibrated(Net(forward, a=nn.Linear(4, 4)), X)
    ship(model, X, dynamic_axes={}, warns=["on other values than the example's"])


def _reads_the_weight(model):
    first, last = model[0], model[2]
    model.forward = lambda x: last(nn.functional.linear(x, first.weight).relu())


def _loses_its_forward(model):
    model[0].forward = types.MethodType(nn.Linear.forward, model[0])


def _runs_a_float_twin(model):
    model.forward = _layers().forward


@pytest.mark.parametrize(
    ("change", "count"), [(_reads_the_weight, 1), (_loses_its_forward, 1), (_runs_a_float_twin, 0)]
)
def test_layers_that_escape_their_quantizers_are_counted(change, count, path):
    model = calibrated(_layers(), X)
    change(model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        qatsync.export(model, X, path, dynamic_axes={})
    expected = f"has {count} of the 2 quantized weights that prepare planned, and runs 0:linear"
    assert any(expected in str(each.message) for each in caught)


@pytest.mark.parametrize(
    "trace",
    [
        lambda model: jit_trace(model, X, check_trace=False),
        lambda model: torch.export.export(model, (X,)),
        lambda model: torch.onnx.export(model, (X,), io.BytesIO(), dynamo=False),
        pytest.param(lambda model: torch.export.export(model, (X,), strict=True), marks=SLOW),
        pytest.param(lambda model: torch.onnx.export(model, (X,), verbose=False), marks=SLOW),
    ],
    ids=["jit", "export", "onnx by jit", "strict export", "onnx"],
)
def test_other_exporters_warn(trace):
    with pytest.warns(UserWarning, match=r"use qatsync\.export"):
        trace(calibrated(nn.Linear(4, 2), X))


def test_compiling_and_tracing_the_float_model_do_not_warn():
    model = calibrated(nn.Sequential(nn.Linear(4, 2)), X)
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.compile(model, backend="eager", fullgraph=True)(X)
        with qatsync.disabled(model):
            torch.export.export(model, (X,))
    assert not [each for each in caught if "qatsync.export" in str(each.message)]
