"""Inputs that break quantizers elsewhere."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import qatsync
from tests.model.helpers import (
    Net,
    assert_same,
    calibrated,
    conv,
    gradients,
    images,
    in_float,
    snapshot,
)
from tests.models import KINDS, Residual, relative_error, step

pytestmark = pytest.mark.filterwarnings("error:qatsync")


def all_finite(tensors):
    return all(tensor.isfinite().all() for tensor in tensors)


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_one_non_finite_value_shows_in_the_loss_and_nowhere_else(value, frozen, target):
    model, x = calibrated(Residual(), images(), target=target), images()
    qatsync.freeze(model, ranges=False, batch_norm=frozen)
    x[1, 0, 2, 2] = value
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu")
    loss = model(x).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert not loss.isfinite()
    qatsync.update_ranges(model)
    assert all_finite(model.state_dict().values())
    x = images()
    losses = [step(model, x, lr=0.1) for _ in range(5)]
    assert losses[-1] < losses[0]
    assert all_finite(model.state_dict().values())


@pytest.mark.parametrize("frozen", [False, True])
def test_an_empty_batch_changes_nothing(frozen):
    model = calibrated(Residual(), images())
    qatsync.freeze(model, ranges=False, batch_norm=frozen)
    before = {k: v for k, v in snapshot(model).items() if "num_batches" not in k}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    output = model(images(0))
    output.sum().backward()
    optimizer.step()
    assert output.shape == (0, 4)
    assert_same({key: model.state_dict()[key] for key in before}, before)


def test_an_empty_example_will_do():
    model = qatsync.prepare(Residual(), images(0))
    step(model, images())
    assert all(high > low for low, high in qatsync.ranges(model).values())


@pytest.mark.parametrize("dead", [slice(0, 1), slice(None)], ids=["channel", "tensor"])
@pytest.mark.parametrize("recipe", ["int8", "w4a4"])
def test_dead_weights_and_activations_can_come_to_life(dead, recipe):
    model, x = nn.Sequential(conv(bias=False), conv()), images()
    model[0].weight.data[dead] = 0
    calibrated(model, x, recipe=recipe)
    assert not model[0](x)[:, dead].any()
    for _ in range(3):
        step(model, x, lr=0.5)
    assert all_finite([*model.state_dict().values(), *gradients(model).values()])
    assert model[0](x)[:, dead].any()
    assert all(high > low for low, high in qatsync.ranges(model).values())


def test_a_site_that_saw_only_zeros_does_not_erase_later_data():
    model, x = qatsync.prepare(nn.Linear(4, 4), torch.zeros(1, 4)), torch.randn(8, 4)
    step(model, torch.zeros(1, 4))
    assert relative_error(model(x), in_float(model, x)) < 0.02
    qatsync.update_ranges(model)
    assert qatsync.ranges(model)[":linear.in"] == (x.min(), x.max())


def test_an_eval_forward_moves_no_range_then_or_later():
    model, x = calibrated(Residual(), images()), images()
    twin = copy.deepcopy(model)
    model.eval()(100 * x)
    assert qatsync.ranges(model) == qatsync.ranges(twin)
    assert step(model.train(), x) == step(twin, x)
    assert_same(model.state_dict(), twin.state_dict())


def test_a_part_kept_in_eval_mode_still_follows_its_data():
    model = qatsync.prepare(Residual(), images())
    model.stem.eval()
    step(model, torch.full((2, 3, 4, 4), 9.0))
    assert qatsync.ranges(model)["stem.0:conv.in"] == (9, 9)


def attend(m, x, mask):
    query, key, value = m.qkv(x).chunk(3, -1)
    return m.out((query @ key.transpose(1, 2) + mask).softmax(-1) @ value)


def attend_by_convolution(m, x, mask):
    scores = m.scores(x.transpose(1, 2))
    scores += mask
    return m.out(scores.softmax(-1) @ x)


def gate(m, x, mask):
    return m.out(x * (m.scores(x.transpose(1, 2)) + mask).sigmoid())


def attend_by_module(m, x, mask):
    return m.attention(x, x, x, attn_mask=mask)[0]


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize("hidden", [-math.inf, -1e4, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("forward", [attend, attend_by_convolution, gate, attend_by_module])
def test_a_mask_sets_no_range(forward, hidden, target):
    parts = {"out": nn.Linear(8, 8)}
    if forward is attend_by_module:
        parts = {"attention": nn.MultiheadAttention(8, 2, batch_first=True)}
    elif forward is attend:
        parts["qkv"] = nn.Linear(8, 24)
    else:
        parts["scores"] = nn.Conv1d(8, 8, 1)
    x, mask = torch.randn(4, 8, 8), torch.full((8, 8), hidden).triu(1)
    model = qatsync.prepare(Net(forward, **parts), (x, torch.zeros(8, 8)), target=target)
    step(model, x, mask)
    assert model.qatsync_ranges.abs().max() < 10
    assert 0 < relative_error(model(x, mask), in_float(model, x, mask)) < 0.03


def test_bert_ignores_what_is_masked():
    kind = KINDS["bert"]
    example = kind.example()
    model = qatsync.prepare(kind.build(), example).eval()
    other = {**example, "input_ids": example["input_ids"].where(example["attention_mask"] > 0, 7)}
    assert_same(model(**other).logits, model(**example).logits)


@pytest.mark.parametrize("kind", [nn.ReLU, nn.SiLU, nn.LeakyReLU, nn.Hardswish])
def test_a_reused_activation_has_a_range_for_each_use(kind):
    def forward(m, large, small):
        return m.c(m.act(m.a(large))), m.d(m.act(m.b(small)))

    layers = {name: conv(bias=False) for name in "abcd"}
    example = 100 * images(), 0.01 * images()
    model = calibrated(Net(forward, act=kind(), **layers), *example)
    for actual, expected in zip(model(*example), in_float(model, *example), strict=True):
        assert relative_error(actual, expected) < 0.05


def test_slices_of_one_tensor_have_ranges_of_their_own():
    def forward(m, x):
        return m.a(x[:, :4]), m.b(x[:, 4:])

    x = torch.cat([100 * torch.randn(8, 4), 0.01 * torch.randn(8, 4)], dim=1)
    model = calibrated(Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4, bias=False)), x)
    assert relative_error(model(x)[1], in_float(model, x)[1]) < 0.03


def test_inputs_beyond_the_range_are_clamped_and_get_no_gradient():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    calibrated(model, torch.tensor([[0.0], [255.0]]))
    x = torch.tensor([[-9.0], [100.2], [765.0]], requires_grad=True)
    output = model(x)
    output.sum().backward()
    assert output.flatten().tolist() == [0, 100, 255]
    assert x.grad.flatten().tolist() == [0, 1, 0]


def test_a_tiny_weight_keeps_a_large_bias():
    model = nn.Linear(8, 1)
    model.weight.data.fill_(64e-9)
    model.bias.data.fill_(3)
    x = torch.randn(4, 8)
    torch.testing.assert_close(calibrated(model, x)(x), torch.full((4, 1), 3.0))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_first_forward_under_inference_mode(training, frozen):
    model, x = qatsync.prepare(Residual(), images()).double(), images(dtype=torch.float64)
    qatsync.freeze(model, ranges=False, batch_norm=frozen)
    twin = copy.deepcopy(model)
    with torch.inference_mode():
        model.train(training)(x)
    with torch.no_grad():
        twin.train(training)(x)
    assert step(model.train(), x) == step(twin.train(), x)
    assert_same(gradients(model), gradients(twin))
    assert_same(model.state_dict(), twin.state_dict())


def test_second_derivatives_pass_through():
    model = calibrated(Net(lambda m, x: m.b(F.silu(m.a(x))), a=conv(), b=conv()), x := images())

    def penalty_gradient():
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model.a.weight)[0]

    with qatsync.disabled(model):
        expected = penalty_gradient()
    assert relative_error(penalty_gradient(), expected) < 0.1
