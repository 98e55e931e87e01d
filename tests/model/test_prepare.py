import copy
import dataclasses
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import qatsync
from qatsync._torch_private import mode_count
from tests.model.helpers import Net, assert_same, calibrated, conv, images, in_float, snapshot
from tests.models import Residual, relative_error, step
from tests.torchscript import scripted

pytestmark = pytest.mark.filterwarnings("error:qatsync")


def attributes(model):
    return [(name, set(vars(module)), module.training) for name, module in model.named_modules()]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"example": torch.ones(2, 5)}, ValueError, "the example does not fit this Residual"),
        ({"example": (images(), images())}, ValueError, "A tuple is taken as the arguments"),
        ({"more_examples": [images(), None]}, ValueError, r"more_examples\[1\] does not fit"),
        ({"more_examples": images()}, TypeError, "put this one in a list"),
        ({"recipe": "int9"}, ValueError, "unknown recipe 'int9'.*int8"),
        ({"recipe": None}, ValueError, "unknown recipe None"),
        ({"target": "tflite"}, ValueError, "unknown target 'tflite'.*onnxruntime"),
        ({"recipe": qatsync.Recipe(overrides={"haed": None})}, ValueError, "'haed' matches no"),
        ({"recipe": qatsync.Recipe(overrides={"*": None})}, ValueError, "the recipe keeps it in"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(options, error, message):
    model = Residual()
    model.norm.eval()
    before, state = attributes(model), snapshot(model)
    with pytest.raises(error, match=message):
        qatsync.prepare(model, **{"example": images(), **options})
    assert attributes(model) == before
    assert_same(model.state_dict(), state)
    assert mode_count() == 0
    assert qatsync.ranges(qatsync.prepare(model, images()))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: nn.Sequential(nn.ReLU(), nn.BatchNorm2d(3)), ValueError, "nothing to quantize"),
        (nn.Identity, ValueError, "nothing to quantize"),
        (lambda: F.relu, TypeError, "expected a torch.nn.Module, not a function"),
        (lambda: nn.LazyConv2d(3, 1), ValueError, "weight is lazy"),
        (lambda: scripted(conv()), TypeError, "TorchScript"),
        (lambda: qatsync.prepare(conv(), images()), ValueError, "this model is already prepared"),
        (
            lambda: nn.Sequential(qatsync.prepare(conv(), images())),
            ValueError,
            "the module '0' is already prepared",
        ),
    ],
)
def test_models_that_cannot_be_prepared(build, error, message):
    with pytest.raises(error, match=message):
        qatsync.prepare(build(), images())


@pytest.mark.parametrize(
    "function", [qatsync.freeze, qatsync.ranges, qatsync.update_ranges, qatsync.summary]
)
def test_a_float_model_is_told_to_prepare(function):
    with pytest.raises(ValueError, match=r"call qatsync\.prepare"):
        function(Residual())


def test_forms_of_the_example():
    def sites(example):
        model = Net(lambda m, x, y=0: m.a(x[0] if isinstance(x, list) else x + y), a=conv())
        return qatsync.ranges(qatsync.prepare(model, example))["a:conv.in"]

    x = torch.ones(1, 3, 2, 2)
    assert sites(x) == sites([x, None]) == (1, 1)
    assert sites((x, x)) == sites({"y": x, "x": x}) == (2, 2)


def test_it_only_adds_state_of_a_final_shape():
    model = Residual()
    parameters, state = list(model.parameters()), snapshot(model)
    qatsync.prepare(model, images())
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert_same({key: model.state_dict()[key] for key in state}, state)
    shapes = {key: value.shape for key, value in model.state_dict().items()}
    assert all(shape.numel() for shape in shapes.values())
    step(model, images())
    assert {key: value.shape for key, value in model.state_dict().items()} == shapes


def test_a_sequential_gains_no_layer():
    model = qatsync.prepare(nn.Sequential(conv(), nn.ReLU()), images())
    assert [type(module) for module in model] == [nn.Conv2d, nn.ReLU]


def test_the_example_leaves_every_random_state_alone():
    def forward(m, x):
        noise = random.random() + np.random.rand() + torch.rand(1, generator=m.generator)
        return m.a(F.dropout(x) + noise)

    model, x = Net(forward, a=conv(), generator=torch.Generator()), images()

    def states():
        own, numpy = model.generator.get_state().tolist(), np.random.get_state()
        return random.getstate(), numpy[1].tolist(), numpy[2], torch.get_rng_state().tolist(), own

    before = states()
    qatsync.prepare(model, x)
    assert states() == before


class Restless(nn.Module):
    """Writes to everything that it can reach."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.table = nn.Embedding(3, 4, max_norm=0.1)
        self.codebook = nn.Parameter(torch.ones(4))
        self.scale = nn.Parameter(torch.ones(4))
        self.register_buffer("steps", torch.zeros(()))
        self.total, self.calls, self.log = torch.zeros(()), 0, []

    def forward(self, x):
        x += self.table(torch.arange(3))
        self.codebook.data *= 0.5
        self.scale.data = x.std(0)
        nn.init.normal_(self.layer.bias)
        self.steps += 1
        self.total += 1
        self.calls += 1
        self.log.append(x)
        return self.layer(x)


def test_the_example_leaves_no_trace():
    model, x = Restless(), torch.zeros(3, 4)
    state = snapshot(model)
    qatsync.prepare(model, x)
    assert_same({key: model.state_dict()[key] for key in state}, state)
    assert (model.total, model.calls, model.log) == (0, 0, [])
    assert not x.any()


class Adapted(nn.Linear):
    """Merges an adapter into its weight in eval mode, as LoRA layers do."""

    merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -1 if mode else 1
            self.merged = not mode
        return super().train(mode)


def test_work_done_by_train_is_undone():
    model = Adapted(4, 4)
    weight = model.weight.detach().clone()
    calibrated(model, torch.randn(2, 4))
    assert model.training
    assert not model.merged
    torch.testing.assert_close(model.weight.data, weight)


def test_one_value_per_channel_is_a_fine_example():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    qatsync.prepare(model, torch.randn(1, 4))
    assert step(model, torch.randn(8, 4)) > 0


def test_a_model_that_needs_targets_to_train():
    def forward(m, x, target=None):
        return F.mse_loss(m.a(x), target) if m.training else m.a(x)

    model = qatsync.prepare(Net(forward, a=conv()), torch.ones(1, 3, 2, 2))
    step(model, torch.full((1, 3, 2, 2), 5.0), torch.zeros(1, 3, 2, 2))
    assert qatsync.ranges(model)["a:conv.in"] == (5, 5)


@pytest.mark.parametrize("context", [torch.inference_mode, torch.no_grad])
def test_prepared_without_gradients_and_trained_with(context):
    model, x = Residual(), images()
    twin = qatsync.prepare(copy.deepcopy(model), x)
    with context():
        calibrated(model, x)
    with qatsync.calibrate(twin):
        twin(x)
    assert step(model, 2 * x) == step(twin, 2 * x)
    assert_same(model.state_dict(), twin.state_dict())


def test_provisional_ranges_are_replaced_outright_and_then_averaged():
    model = qatsync.prepare(nn.Linear(1, 1), torch.tensor([[-100.0], [100.0]]))
    assert qatsync.ranges(model) == {":linear.in": (-100, 100)}
    step(model, torch.tensor([[-1.0], [2.0]]))
    assert qatsync.ranges(model) == {":linear.in": (-1, 2)}
    step(model, torch.tensor([[-101.0], [102.0]]))
    assert qatsync.ranges(model)[":linear.in"] == pytest.approx((-2, 3))


def test_copies_train_on_their_own():
    model = qatsync.prepare(Residual(), images())
    before = snapshot(model)
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        step(other, 3 * images())
        assert other.qatsync_updates.min() == 1
    qatsync.update_ranges(model)
    assert_same(model.state_dict(), before)


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


def test_data_in_any_container_is_not_taken_for_a_weight():
    model = Net(
        lambda m, batch: m.a(batch.x) @ m.b(batch.x).T, a=nn.Linear(4, 4), b=nn.Linear(4, 4)
    )
    qatsync.prepare(model, Batch(torch.randn(3, 4)))
    assert qatsync.summary(model).left_in_float == {
        ":matmul": "both of its operands are activations"
    }


def test_an_output_in_any_container_keeps_its_range():
    def forward(m, x):
        logits = m.a(x)
        return Batch(logits), logits.sigmoid()

    model, x = Net(forward, a=conv()), 100 * images()
    calibrated(model, x)
    assert relative_error(model(x)[0].x, in_float(model, x)[0].x) < 0.03


def test_sparse_matrices_stay_in_float():
    model = Net(lambda m, x: m.b(m.edges @ m.a(x)), a=nn.Linear(4, 4), b=nn.Linear(4, 2))
    model.register_buffer("edges", torch.eye(5).to_sparse())
    x = torch.randn(5, 4)
    calibrated(model, x)
    assert 0 < relative_error(model(x), in_float(model, x)) < 0.03
