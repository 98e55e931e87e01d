"""Learned and dynamic formats, distillation and batch-norm re-estimation."""

import copy
import json
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import qatsync
from qatsync import Activations, Recipe, Weights
from qatsync.formats import learned, reference
from qatsync.formats.integer import Integer
from qatsync.formats.scaled import ActivationFormat, StoredScales, WeightFormat
from tests.containers import CONTAINERS
from tests.model.helpers import Net
from tests.models import Residual, relative_error, step

LEARNED = Recipe(Weights(3, learned=True), Activations(4, learned=True))


def lsq(x, log_scale, low, high):
    """The paper's definition, by autograd."""
    steps = x / log_scale.exp()
    rounded = steps + (steps.round() - steps).detach()
    inside = (rounded >= low) & (rounded <= high)
    return torch.where(inside, rounded, rounded.detach().clamp(low, high)) * log_scale.exp()


def test_an_activations_gradients_are_those_of_lsq():
    x, grad = (3 * torch.randn(500, dtype=torch.float64) for _ in range(2))
    log_scale_delta, log_scale = (
        x.new_tensor(v, requires_grad=True) for v in (0.0, math.log(0.25))
    )
    span = x.new_tensor([-1.0, 2.75])
    ours = reference.fake_quantize(
        x.requires_grad_(), span, ActivationFormat(Integer(0, 15)), log_scale_delta
    )
    actual = torch.autograd.grad(ours, [x, log_scale_delta], grad)
    expected = torch.autograd.grad(lsq(x, log_scale, -4, 11), [x, log_scale], grad)
    torch.testing.assert_close((actual[0], actual[1] * learned.GAIN), expected)


@pytest.mark.parametrize(("axis", "group"), [(0, None), (1, None), (None, None), (0, 16), (1, 16)])
def test_a_weights_gradients_are_those_of_lsq(axis, group):
    weight, grad = (torch.randn(32, 48, dtype=torch.float64) for _ in range(2))
    ratio = torch.rand(1 if axis is None else weight.shape[axis], dtype=torch.float64) / 2 + 0.4
    log_scale_delta = torch.zeros_like(ratio, requires_grad=True)
    grid, clip = (
        WeightFormat(Integer(-7, 7), axis, group, True),
        StoredScales(ratio, log_scale_delta),
    )
    ours = reference.fake_quantize_weight(weight.requires_grad_(), grid, clip)
    rows = (weight.T if axis == 1 else weight).reshape(len(ratio), -1)
    rows = rows.view(len(ratio), -1, group or rows.shape[1])
    log_scale = (rows.detach().abs().amax(2, True) / 7).log() + (ratio.log() + log_scale_delta)[
        :, None, None
    ]
    theirs = lsq(rows, log_scale, -7, 7)
    theirs = theirs.reshape(48, 32).T if axis == 1 else theirs.reshape(32, 48)
    torch.testing.assert_close(ours, theirs)
    actual, expected = (
        torch.autograd.grad(y, [weight, log_scale_delta], grad) for y in (ours, theirs)
    )
    torch.testing.assert_close((actual[0], actual[1] * learned.GAIN), expected)


def prepared(recipe=LEARNED):
    x, model = torch.randn(256, 16), nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    target = model(x).detach()
    qatsync.prepare(model, x, recipe)
    with qatsync.calibrate(model):
        model(x)
    return model, x, target


def scales(model):
    return torch.cat([model.qatsync_ranges.diff().flatten(), model.qatsync_clips])


def test_learning_the_ranges_alone_lowers_the_loss():
    model, x, target = prepared(Recipe(activations=Activations(4, learned=True)))
    before = F.mse_loss(model(x), target)
    optimizer = torch.optim.Adam([model.qatsync_nudges], lr=1e-3)
    for _ in range(60):
        optimizer.zero_grad()
        F.mse_loss(model(x), target).backward()
        optimizer.step()
    assert F.mse_loss(model(x), target) < 0.7 * before
    assert not model.qatsync_nudges.any()


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
def test_weight_decay_moves_no_range(optimizer):
    model, x, _ = prepared()
    before, optimizer = scales(model), optimizer(model.parameters(), lr=0.1, weight_decay=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        (0 * model(x).sum()).backward()
        optimizer.step()
    assert torch.equal(scales(model), before)


@pytest.mark.parametrize("push", [1e30, -1e30, math.nan])
def test_scales_stay_positive_and_finite(push):
    model, _, _ = prepared()
    for _ in range(2000):
        model.qatsync_nudges.data.fill_(push)
        qatsync.update_ranges(model)
    assert (scales(model) > 0).all()
    assert scales(model).isfinite().all()


def test_freezing_stops_learned_ranges():
    model, x, _ = prepared()
    qatsync.freeze(model)
    before = scales(model)
    step(model, x, lr=1.0)
    assert torch.equal(scales(model), before)
    qatsync.unfreeze(model)
    qatsync.update_ranges(model)
    assert torch.equal(scales(model), before)


def test_an_optimizer_from_before_prepare_gets_a_warning():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    qatsync.prepare(model, x, LEARNED)
    with pytest.warns(UserWarning, match="no optimizer holds"):
        [optimizer.step() for _ in range(20)]


def test_calibration_clips_weights_where_that_lowers_their_error():
    layer, x = nn.Linear(256, 8, bias=False), torch.eye(256)
    weight = nn.init.normal_(layer.weight).detach().clone()
    qatsync.prepare(layer, x, Recipe(Weights(3, learned=True), None))
    before = relative_error(layer(x).T, weight)
    with qatsync.calibrate(layer):
        layer(x)
    assert relative_error(layer(x).T, weight) < 0.85 * before
    assert all(len(row.unique()) <= 7 for row in layer(x).T)


@pytest.mark.parametrize(
    "recipe", ["w4a8", "w4a4", Recipe(Weights(4, "group", learned=True), None)]
)
def test_learned_recipes_train_and_reload(recipe):
    x = torch.randn(8, 3, 8, 8)
    model, fresh = (qatsync.prepare(Residual(32), x, recipe) for _ in range(2))
    with qatsync.calibrate(model, "mse"):
        model(x)
    losses = [step(model, x, lr=0.05) for _ in range(8)]
    assert losses[-1] < losses[0] / 2
    assert all(buffer.numel() for buffer in model.buffers())
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh.eval()(x), model.eval()(x))
    assert model.half().qatsync_clips.dtype == torch.float32
    with pytest.warns(UserWarning, match="calibrate"):
        fresh.load_state_dict(Residual(32).state_dict())
    assert (fresh.qatsync_clips == 1).all()


def test_w4a4_keeps_the_first_and_last_layer_at_8_bits():
    x = torch.randn(2, 3, 8, 8)
    model = qatsync.prepare(Residual(), x, "w4a4", target="tensorrt")
    assert {row.label: row.bits for row in qatsync.report(model, [x]).rows} == {
        "stem.0:conv.in": 8,
        "stem.0:conv (weight)": 8,
        "conv:conv.in": 4,
        "conv:conv (weight)": 4,
        "head:linear.in": 8,
        "head:linear (weight)": 8,
    }


def _opaque(x):
    return torch.from_numpy(x.detach().numpy().copy())


def _through_a_view(m, x):
    joined = torch.zeros_like(x)
    joined[:].copy_(m.a(x))
    return m.d(m.c(m.b(joined)))


def _scaled_in_place(m, x):
    first, other = m.a(x), x.clone()
    other[:, :2] /= 255
    return m.d(m.c(first * m.b(other)))


def _head_written_to(m, x):
    trunk = m.b(m.a(x))
    boxes, scores = m.c(trunk), m.d(trunk)
    boxes[:, :2].sigmoid_()
    return boxes, scores


def _shaped_after_a_head(m, x):
    trunk = m.b(m.a(x))
    head = m.c(trunk)
    return head, m.d(trunk.type_as(head) + head.new_zeros(4) + torch.ones_like(head))


def _with_hidden_states(m, x, norm=torch.tanh):
    states = [x]
    for layer in m.a, m.b, m.c, m.d:
        states.append(states[-1] + layer(norm(states[-1])))
    return states


@pytest.mark.parametrize(
    ("forward", "middle"),
    [
        (lambda m, x: (m.c(h := m.b(m.a(x)).relu()).sigmoid(), m.d(h)), "b"),
        (lambda m, x: m.d(m.c(m.a(x / 2) * m.b(x.flip(0)))), "c"),
        (lambda m, x: [m.d(m.c(m.b(m.a(row)))) for row in x.split(1)], "bc"),
        (_with_hidden_states, "bc"),
        (lambda m, x: _with_hidden_states(m, x, _opaque), "bc"),
        (_through_a_view, "bc"),
        (_scaled_in_place, "c"),
        (_head_written_to, "b"),
        (_shaped_after_a_head, "b"),
    ],
)
def test_the_ends_are_found_by_what_reads_what(forward, middle):
    model = Net(forward, **{name: nn.Linear(4, 4) for name in "abcd"})
    qatsync.prepare(model, torch.randn(2, 4), "w4a4")
    assert _learned_layers(model) == [f"{name}:linear" for name in middle]


@pytest.mark.parametrize("kind", CONTAINERS)
def test_stems_are_found_in_any_container(kind):
    layers = {name: nn.Linear(4, 4) for name in "abcd"}
    model = Net(lambda m, batch: m.d(m.c(m.a(batch.x) * m.b(batch.y))), **layers)
    qatsync.prepare(model, (kind(x=torch.randn(2, 4), y=torch.randn(2, 4)),), "w4a4")
    assert _learned_layers(model) == ["c:linear"]


def _learned_layers(model):
    header = json.loads(bytes(model.state_dict()["qatsync_header"].tolist()))
    return [name for name, _ in header["clips"]]


@pytest.mark.parametrize("frozen", [False, True])
def test_learned_ranges_under_compile(frozen):
    torch.compiler.reset()
    x = torch.randn(4, 3, 8, 8, dtype=torch.float64)
    model = qatsync.prepare(Residual().double(), x, LEARNED)
    qatsync.freeze(model, ranges=False, batch_norm=frozen)
    twin = torch.compile(copy.deepcopy(model), backend="aot_eager", fullgraph=True)
    for _ in range(3):
        assert step(twin, x, lr=0.1) == pytest.approx(step(model, x, lr=0.1), rel=1e-9)
    torch.testing.assert_close(scales(twin), scales(model), rtol=1e-9, atol=0)


def test_dynamic_activations_take_a_range_from_each_token():
    layer = nn.Linear(16, 16, bias=False)
    nn.init.eye_(layer.weight)
    x = torch.randn(2, 4, 16) * torch.tensor([0.0, 1e-4, 1.0, 1e4])[:, None]
    qatsync.prepare(layer, x, Recipe(activations=Activations(dynamic=True)))
    assert qatsync.ranges(layer) == {}
    error, width = (layer(x) - x).abs().amax(-1), x.amax(-1) - x.amin(-1)
    assert (error <= width / 255 * 0.501).all()
    assert (error >= width / 255 * 0.2).all()
    assert torch.equal(layer(x[1:, 2:3]), layer(x)[1:, 2:3])


def test_distillation_is_the_scaled_mean_divergence():
    student, teacher = (torch.randn(3, 5, 7, requires_grad=True) for _ in range(2))
    logs = [F.log_softmax(logits / 2, -1).flatten(0, 1) for logits in (student, teacher)]
    loss = qatsync.distillation_loss(student, teacher, 2.0)
    torch.testing.assert_close(loss, 4 * F.kl_div(*logs, reduction="batchmean", log_target=True))
    loss.backward()
    assert teacher.grad is None
    masked = teacher.detach().index_fill(-1, torch.tensor([0]), -math.inf)
    assert qatsync.distillation_loss(masked, masked) == 0


@pytest.mark.parametrize(
    ("student", "teacher", "message"),
    [
        (torch.ones(2, 3), torch.ones(3), r"shape \(2, 3\), and the teacher's \(3,\)"),
        (torch.ones(4, 1), torch.zeros(4, 1), "fewer than two classes on axis -1"),
        (torch.ones(4, 9, 1, 1), torch.zeros(4, 9, 1, 1), "the classes' axis as dim="),
        (torch.ones(()), torch.ones(()), "no axis -1"),
        ({"logits": torch.ones(2, 3)}, torch.ones(2, 3), "student's logits must be a tensor"),
        (torch.ones(2, 3), torch.ones(2, 3).long(), "teacher's logits are torch.int64"),
    ],
)
def test_distillation_refuses_what_are_no_logits(student, teacher, message):
    with pytest.raises((ValueError, TypeError), match=message):
        qatsync.distillation_loss(student, teacher)


def test_reestimation_averages_the_quantized_models_batches():
    batches = [torch.randn(8, 3, 8, 8) + shift for shift in range(3)]
    model = qatsync.prepare(Residual(), batches[1], "w4a4")
    qatsync.freeze(model, ranges=False)
    seen, ranges = [], qatsync.ranges(model)
    model.norm.register_forward_pre_hook(lambda _, args: seen.append(args[0].mean((0, 2, 3))))
    with qatsync.reestimate_batch_norm(model):
        for x in batches:
            model(x)
    torch.testing.assert_close(model.norm.running_mean, torch.stack(seen).mean(0))
    qatsync.update_ranges(model)
    assert qatsync.ranges(model) == ranges
    assert (model.training, model.norm.training, model.norm.momentum) == (True, False, 0.1)
    qatsync.unfreeze(model)
    assert model.norm.training


def test_a_failed_reestimation_changes_nothing():
    x = torch.randn(8, 3, 8, 8)
    model = qatsync.prepare(Residual(), x)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="no batch"), qatsync.reestimate_batch_norm(model):
        pass
    with pytest.raises(RuntimeError, match="channels"), qatsync.reestimate_batch_norm(model):
        [model(batch) for batch in (x, x[:, :2])]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
