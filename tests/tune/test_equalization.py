import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import qatsync
from qatsync.algorithms.tuning import factors, steps
from qatsync.algorithms.tuning.channels import Channels
from tests.export.helpers import Net
from tests.models import relative_error
from tests.tune.helpers import (
    PostNorm,
    assert_same_state,
    calibrated,
    error,
    features,
    mlp,
    output,
    smooth_images,
    tuned,
    with_outliers,
)

pytestmark = pytest.mark.filterwarnings("ignore:qatsync. the range of")
NO_LIFTS = {"compute_budget": 0, "size_budget": 0}


@pytest.fixture
def only_equalizing(monkeypatch):
    monkeypatch.setattr(steps, "reconstruct", lambda *_: 0)


def factored(model):
    return [
        each.name for each in qatsync.quantized_weights(model) if each.input_factors is not None
    ]


def _relu():
    model = mlp()
    with_outliers(model[0], [model[2]])
    return model, features


def _norm():
    def forward(m, x):
        y = m.norm(x)
        return m.out(m.query(y) * m.key(y))

    layers = {"query": nn.Linear(32, 8), "key": nn.Linear(32, 8), "out": nn.Linear(8, 8)}
    model = Net(forward, norm=nn.LayerNorm(32), **layers)
    with_outliers(model.norm, [model.query, model.key])
    return model, features


def _gate():
    layers = {name: nn.Linear(32, 32, bias=False) for name in ("gate", "up", "down")}
    model = Net(lambda m, x: m.down(F.silu(m.gate(x)) * m.up(x)), **layers)
    with_outliers(model.up, [model.down])
    return model, features


def _attention():
    def forward(m, x):
        heads = m.value(x).unflatten(-1, (4, 8)).transpose(1, 2)
        keys = x.unflatten(-1, (4, 8)).transpose(1, 2)
        return m.out(F.scaled_dot_product_attention(keys, keys, heads).transpose(1, 2).flatten(2))

    model = Net(forward, value=nn.Linear(32, 32), out=nn.Linear(32, 32))
    with_outliers(model.value, [model.out])
    return model, lambda count: features(4 * count).view(count, 4, 32)


def _pooled():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3)
    )
    with_outliers(model[1], [model[4]])
    return model, smooth_images


@pytest.mark.parametrize("build", [_relu, _norm, _gate, _attention, _pooled])
def test_outliers_move_into_the_weights(build, only_equalizing):
    plain, data = build()
    batches, test = data(160).split(32), data(32)
    model, result = tuned(plain.eval(), batches, **NO_LIFTS)
    assert "Evened out" in str(result)
    assert not factored(model)
    assert error(model, plain, test) < error(calibrated(plain, batches), plain, test) / 4


@pytest.mark.parametrize("build", [_relu, _norm, _gate, _attention, _pooled, None])
def test_the_float_function_keeps_every_bit(build, only_equalizing):
    plain, data = build() if build else (PostNorm(), features)
    model, result = tuned(plain.eval(), data(160).split(32), **NO_LIFTS)
    assert "Evened out" in str(result)
    test = 10 * data(32)
    assert torch.equal(output(qatsync.unprepare(model), test), output(plain, test))


def test_one_scale_for_a_whole_weight_gets_cross_layer_equalization(only_equalizing):
    plain, batches, test = _relu()[0], features(160).split(32), features(32)
    recipe = qatsync.Recipe(qatsync.Weights(per="tensor"), None)
    model, _ = tuned(plain, batches, recipe, **NO_LIFTS)
    assert error(model, plain, test) < error(calibrated(plain, batches, recipe), plain, test) / 10


class _PlusOne(nn.LayerNorm):
    """As in Gemma, where scaling the parameter does not scale the output."""

    def forward(self, x):
        return F.layer_norm(x, (32,), 1 + self.weight)


def _clamp_that_the_data_misses():
    model = mlp(nn.ReLU6)
    with_outliers(model[0], [model[2]], 30.0)
    for parameter in model[0].parameters():
        parameter.data /= 100
    return model


def _plus_one():
    model = nn.Sequential(_PlusOne(32, bias=False), nn.Linear(32, 8))
    with_outliers(model[0], [model[1]])
    return model


def _with_second_reader(condition):
    def forward(m, x):
        y = m.first(x).relu()
        return m.head(y) + m.other(y) if condition(m, x) else m.head(y)

    model = Net(forward, first=nn.Linear(32, 32), head=nn.Linear(32, 8), other=nn.Linear(32, 8))
    with_outliers(model.first, [model.head, model.other])
    return model


TRAPS = {
    "relu6": _clamp_that_the_data_misses,
    "one plus weight": _plus_one,
    "auxiliary head": lambda: _with_second_reader(lambda m, x: m.training),
    "other branch": lambda: _with_second_reader(lambda m, x: x.abs().max() > 100),
}


@pytest.mark.filterwarnings("ignore:qatsync. calibration never reached")
@pytest.mark.parametrize("name", TRAPS)
def test_what_only_seems_to_pass_a_scale_on_is_left_alone(name, only_equalizing):
    plain, test = TRAPS[name]().eval(), 1000 * features(32)
    model = qatsync.unprepare(tuned(plain, features(160).split(32), **NO_LIFTS)[0])
    for training in (False, True):
        assert torch.equal(output(model.train(training), test), output(plain.train(training), test))


def _with_a_loss_on_features():
    def forward(m, x, targets=None):
        y = m.first(x).relu()
        return (y - targets).square().mean() + m.head(y).mean() if m.training else m.head(y)

    model = Net(forward, first=nn.Linear(32, 32), head=nn.Linear(32, 8))
    with_outliers(model.first, [model.head])
    return model.eval()


@pytest.mark.parametrize("has_targets", [False, True])
def test_a_loss_that_needs_targets_keeps_its_value(has_targets, only_equalizing):
    plain, test = _with_a_loss_on_features(), (features(32), features(32))
    batches = [(x, x) if has_targets else x for x in features(160).split(32)]
    model = qatsync.prepare(copy.deepcopy(plain), test)
    with nullcontext() if has_targets else pytest.warns(match="in training mode.*TypeError"):
        qatsync.tune(model, batches, **NO_LIFTS)
    assert torch.equal(qatsync.unprepare(model).train()(*test), plain.train()(*test))


@pytest.mark.parametrize("samples", [1, 32])
def test_no_factors_pass_a_batch_norm_that_is_linear_only_in_eval_mode(samples, only_equalizing):
    norm = nn.BatchNorm1d(32, affine=False)
    plain = nn.Sequential(nn.Linear(32, 32), norm, nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4))
    with_outliers(plain[0], [plain[2]])
    with pytest.warns(match="needs two samples") if samples == 1 else nullcontext():
        model, _ = tuned(plain.eval(), features(20 * samples).split(samples), **NO_LIFTS)
    test = features(32)
    assert torch.equal(qatsync.unprepare(model).train()(test), plain.train()(test))


def test_the_features_before_a_head_keep_their_values(only_equalizing):
    plain = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 8)).eval()
    with_outliers(plain[0], [plain[1]])
    batches, test = features(160).split(32), features(32)
    model, _ = tuned(plain, batches, **NO_LIFTS)
    assert torch.equal(model[0](test), plain[0](test))
    assert error(model, plain, test) < error(calibrated(plain, batches), plain, test) / 4


def test_the_result_names_the_modules_whose_outputs_have_changed(only_equalizing):
    _, result = tuned(_gate()[0].eval(), features(160).split(32), **NO_LIFTS)
    assert "rescales the channels which come out of up." in str(result)


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_input_factors_ship_and_survive(target, tmp_path):
    plain, batches, test = PostNorm().eval(), features(160).split(32), features(32)
    model, _ = tuned(plain, batches, target=target, **NO_LIFTS)
    assert factored(model) == ["query.weight", "key.weight"]
    baseline = calibrated(plain, batches, target=target)
    assert error(model, plain, test) < error(baseline, plain, test) / 5

    weight = next(qatsync.quantized_weights(model))
    torch.testing.assert_close(weight.dequantize() * weight.input_factors, model.query.weight)
    shipped = qatsync.load(qatsync.export(model, test, tmp_path / "model.onnx"))
    assert error(shipped, model, test) < 2e-3

    state, expected = copy.deepcopy(model.state_dict()), output(model, test)
    with qatsync.cached(model):
        for _ in range(4):
            assert torch.equal(output(model, test), expected)
    baseline.load_state_dict(state)
    assert torch.equal(output(baseline, test), expected)
    assert qatsync.refresh(model, test) == []
    assert_same_state(model.state_dict(), state)
    with pytest.warns(UserWarning, match="no ranges"):
        model.load_state_dict(plain.state_dict())
    assert not factored(model)


def test_a_tied_head_is_helped_and_its_embedding_hardly_moves():
    layers = {"table": nn.Embedding(50, 32), "norm": nn.LayerNorm(32), "head": nn.Linear(32, 50)}
    plain = Net(lambda m, ids: m.head(m.norm(m.table(ids))), **layers).eval()
    plain.head.weight = plain.table.weight
    plain.table.weight.data[:, :2] /= 100
    plain.norm.bias.data[:2] = 100
    batches, test = torch.randint(50, (160,)).split(32), torch.arange(50)
    model, _ = tuned(plain, batches, **NO_LIFTS)
    assert model.table.weight is model.head.weight
    assert 0 < relative_error(model.table.weight, plain.table.weight) < 0.01
    assert error(model, plain, test) < error(calibrated(plain, batches), plain, test) / 3


@pytest.mark.parametrize(("in_both_halves", "is_worth_it"), [(8, True), (4, False)])
def test_factors_must_also_fit_extremes_that_they_were_not_chosen_on(in_both_halves, is_worth_it):
    """Where channels are large by chance, other data has its extremes in other channels."""
    ends, sums = torch.ones(2, 32).double(), torch.tensor([[1.0], [0], [0.01]]).repeat(1, 32)
    half = ends.clone()
    ends[1, :8], half[1, :in_both_halves] = 16, 16
    plan = qatsync.prepare(mlp(), features(4))._qatsync.plan
    reader = factors.Reader.of(torch.randn(32, 32), plan.weights[0].format, 0, 1)
    seen = Channels(1, ends, half, sums.double())
    choice = factors.choose(seen, [reader], plan.sites[0].format, None, torch.float32)
    assert (choice.gain > 1.25) == is_worth_it
