"""Uses of a model that prepare cannot see: the result is right, or one warning names the cause."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import update_bn

import qatsync
from tests.model.helpers import (
    Net,
    assert_same,
    calibrated,
    conv,
    images,
    in_float,
    notices,
    snapshot,
    trained_norm,
)
from tests.models import relative_error, step

SHARES_MODULES = True  # see conftest.py


def language_model(tied, recipe="int4-weight-only"):
    parts = {"embed": nn.Embedding(16, 32), "body": nn.Linear(32, 32), "head": nn.Linear(32, 16)}
    model = Net(lambda m, ids: m.head(m.body(m.embed(ids))), **parts)
    if tied:
        model.head.weight = model.embed.weight
    return qatsync.prepare(model, torch.arange(4), recipe)


def trained_with(model, loss, steps=2):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.01)
    with notices() as messages:
        for _ in range(steps):
            loss(model, torch.arange(4)).sum().backward()
            optimizer.step()
    return messages


def fused_loss(model, ids):
    return model.body(model.embed(ids)) @ model.head.weight.t()


@pytest.mark.parametrize("way", ["embeddings", "trial forward", "teacher", "eval mode"])
def test_nothing_else_passes_for_training_the_head(way):
    embeddings = qatsync.Weights() if way == "embeddings" else None
    model = language_model(True, qatsync.Recipe(activations=None, embeddings=embeddings))
    teacher = copy.deepcopy(model.train(way != "eval mode"))
    if way == "trial forward":
        model(torch.arange(4))

    def loss(model, ids):
        with torch.no_grad():
            wanted = teacher(ids) if way == "teacher" else 0
        return (fused_loss(model, ids) - wanted).tanh()

    (message,) = trained_with(model, loss, steps=11)
    assert "never calls head:linear" in message
    assert "head:linear" in qatsync.summary(model).left_in_float


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_a_loss_that_reads_the_head_itself_is_reported(tied, frozen):
    model = language_model(tied)
    model.head.requires_grad_(not frozen)
    (message,) = trained_with(model, fused_loss)
    assert "never calls head:linear" in message
    assert "head:linear" in qatsync.summary(model).left_in_float
    trained_with(model, lambda m, ids: m(ids))
    assert "head:linear" not in qatsync.summary(model).left_in_float


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, ids: m(ids) + m.head.weight.square().sum(),
        lambda m, ids: m.body(m.embed(ids)),
        lambda m, ids: torch.compile(m, backend="eager", fullgraph=True)(ids),
    ],
    ids=["penalty", "head unused", "compiled"],
)
def test_ordinary_losses_are_not(loss):
    assert not trained_with(language_model(tied=False), loss)


CURVES = [F.silu, F.hardswish, F.hardsigmoid, torch.sigmoid]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("curve", CURVES)
def test_other_readers_get_what_was_before_an_activation_unclipped(curve, training):
    def forward(m, x, features=False):
        y = m.first(x)
        return y if features else m.second(curve(y))

    x = 30 * images()
    model = calibrated(Net(forward, first=conv(), second=conv()).train(training), x)
    expected, seen = in_float(model, x, True), []
    assert qatsync.ranges(model)["first:conv.out"][0] > expected.min() / 2
    model.first.register_forward_hook(lambda *args: seen.append(args[2]))
    model(x)
    for actual in (seen[0], model(x, True), model.first(x)):
        assert relative_error(actual, expected) < 0.02


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_compiled_hook_takes_no_numbers_from_the_model(when):
    def look(_, inputs, output=None):
        seen = inputs[0] if output is None else output
        seen + seen

    def forward(m, x):
        return m.third(m.second(y := m.first(x)) + y)

    model, x = Net(forward, first=conv(), second=conv(), third=conv()).eval(), images()
    expected = calibrated(model, x)(x)
    first = model.first
    (first.register_forward_pre_hook if when == "before" else first.register_forward_hook)(look)
    torch.compiler.reset()
    assert_same(torch.compile(model, backend="eager", fullgraph=True)(x), expected)


GLOBAL = nn.SiLU()


class Block(nn.Module):
    of_class = nn.SiLU()

    def __init__(self, source, default=nn.SiLU()):  # noqa: B008
        super().__init__()
        acts = {"class": self.of_class, "default": default, "global": GLOBAL}
        self.conv, self.act = conv(), acts.get(source, source)

    def forward(self, x):
        return self.act(self.conv(x))


@pytest.mark.parametrize("source", ["class", "default", "global", "argument"])
def test_an_activation_that_models_share_is_prepared_in_one_only(source):
    act, x = nn.SiLU() if source == "argument" else source, images()

    def build():
        return nn.Sequential(Block(act), Block(act), conv())

    teacher = build() if source == "argument" else None
    student = calibrated(build(), x)
    teacher = teacher or build()
    assert b"qatsync" not in pickle.dumps(teacher)
    assert student[0].act is student[1].act
    assert "0.act#1:silu.out" in qatsync.ranges(student)
    before = qatsync.ranges(student)
    teacher(100 * x)
    qatsync.update_ranges(student)
    assert qatsync.ranges(student) == before
    assert qatsync.ranges(calibrated(teacher, x)).keys() == before.keys()


def test_a_module_that_only_a_variable_holds_stays_the_same_object():
    act, drop = nn.ReLU(), nn.Dropout()
    model = nn.Sequential(conv(), act, drop, conv())
    part = model[:2]
    qatsync.prepare(model, images())
    assert model[1] is act is part[1]
    assert model[2] is drop


def test_a_failed_prepare_puts_a_shared_module_back():
    model = Block("class")
    with pytest.raises(ValueError, match="does not fit"):
        qatsync.prepare(model, torch.randn(1))
    assert model.act is Block.of_class


def _frozen():
    model = calibrated(nn.Sequential(conv(), trained_norm(), conv()), images())
    qatsync.freeze(model)
    return model


def test_update_bn_keeps_frozen_statistics():
    model = _frozen()
    before = snapshot(model)
    with notices() as messages:
        update_bn([images()], model)
    assert len(messages) == 1
    assert "reestimate_batch_norm" in messages[0]
    assert_same(model.state_dict(), before)


def test_update_bn_measures_statistics_that_are_not_frozen():
    model, x = _frozen(), images()
    qatsync.unfreeze(model)
    with notices() as messages:
        update_bn([x], model)
    assert not messages
    torch.testing.assert_close(
        model[1].running_mean, model[0](x).mean((0, 2, 3)), atol=0.02, rtol=0
    )


def test_frozen_statistics_that_are_replaced_by_blank_ones_are_reported():
    model = _frozen()
    with notices() as messages:
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        step(model, images())
    assert not messages
    with pytest.warns(UserWarning, match="resets the statistics of a frozen batch norm"):
        model[1].running_var = torch.ones(3)
