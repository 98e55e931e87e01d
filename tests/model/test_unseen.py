"""What happens out of prepare's sight is either right or reported."""

import copy

import pytest
import torch
from torch import nn

import qatsync
from tests.model.helpers import (
    Net,
    calibrated,
    conv,
    count_ops,
    gradients,
    images,
    notices,
    trained_norm,
)
from tests.torchscript import scripted


def _zero_a_channel(m, x):
    x = x.clone()
    x[:, 0] = 0.123
    return x


def _branching(detour):
    def forward(m, x, other=False):
        y = m.first(x).relu()
        return m.second(detour(m, y) if other else y)

    return Net(forward, first=conv(), second=conv(), spare=nn.GELU())


DETOURS = {
    "tanh": lambda m, x: x.tanh(),
    "tanh_": lambda m, x: x.tanh_(),
    "gelu": lambda m, x: m.spare(x),
    "mul": lambda m, x: (x * 0.3).flip(2).contiguous(),
    "add": lambda m, x: (x + x.flip(2)).chunk(2)[0],
    "__setitem__": _zero_a_channel,
}


@pytest.mark.parametrize("name", DETOURS)
def test_an_op_between_a_quantizer_and_its_layer_is_reported_once(name):
    model, x = calibrated(_branching(DETOURS[name]).eval(), images()), images()
    with notices() as usual, torch.no_grad():
        model(x)
    with notices() as messages, torch.no_grad():
        model(x, True)
        model(x, True)
    assert not usual
    assert len(messages) == 1
    assert f"second:conv gets its input in float, from a '{name}'" in messages[0]


@pytest.mark.parametrize(
    "detour",
    [
        lambda m, x: x.flip(2).double().float(),
        lambda m, x: nn.functional.dropout(x, training=m.training),
        lambda m, x: (x.tanh(), x)[1],
    ],
)
def test_ops_that_keep_the_values_are_not(detour):
    model = calibrated(_branching(detour), images())
    with notices() as messages:
        model.train()(images(), True)
        model.eval()(images(), True)
    assert not messages


def test_an_example_of_the_branch_gives_the_layer_a_site():
    model, x = _branching(DETOURS["tanh"]).eval(), images()
    qatsync.prepare(model, x, more_examples=[(x, True)])
    with notices() as messages:
        model(x, True)
    assert not messages
    assert "second:conv.in" in qatsync.ranges(model)


def _scripted():
    return torch.jit.CompilationUnit("def f(y):\n    return y.tanh().sum()\n").f


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("reader", [_scripted, lambda: scripted(nn.Tanh())])
def test_torchscript_may_read_what_goes_to_a_batch_norm(reader):
    def build(read):
        torch.manual_seed(0)
        parts = {"conv": conv(), "norm": trained_norm(), "read": read}
        model = Net(lambda m, x: m.norm(y := m.conv(x)) - m.read(y).sum(), **parts)
        return calibrated(model.eval(), images())

    model, plain, x = build(reader()), build(torch.tanh), images()
    outputs = [model(x), plain(x)]
    torch.testing.assert_close(*outputs)
    for output in outputs:
        output.sum().backward()
    torch.testing.assert_close(gradients(model), gradients(plain))


def test_torchscript_on_an_unseen_branch_is_an_error():
    def forward(m, x, other=False):
        return m.norm(y := m.conv(x)) + (_scripted()(y) if other else 0)

    model = calibrated(Net(forward, conv=conv(), norm=trained_norm()).eval(), images())
    assert count_ops("batch_norm", model, images()) == 0
    with pytest.warns(match="code read the output of conv:conv"), pytest.raises(RuntimeError):
        model(images(), True)


def _steps(model, training=False):
    optimizer = torch.optim.SGD(model.train(training).parameters(), 0.01)
    with notices() as messages:
        for _ in range(2):
            model(images()).sum().backward()
            optimizer.step()
    return messages


def test_training_in_eval_mode_on_provisional_ranges_is_reported():
    (message,) = _steps(qatsync.prepare(conv(), images()))
    assert "trained in eval mode" in message
    loaded = calibrated(conv(), images())
    loaded.load_state_dict(qatsync.prepare(conv(), images()).state_dict())
    assert len(_steps(loaded)) == 1


def test_training_on_ranges_that_were_frozen_while_provisional_is_reported():
    early, late = qatsync.prepare(conv(), images()), calibrated(conv(), images())
    qatsync.freeze(nn.ModuleList([early, late]))
    (message,) = _steps(early, training=True)
    assert "frozen before it was calibrated" in message
    assert not _steps(late, training=True)


def test_a_commit_by_hand_in_eval_mode_gives_real_ranges():
    model = qatsync.prepare(conv(), images())
    model(images())
    qatsync.update_ranges(model.eval())
    qatsync.freeze(model)
    assert not _steps(model, training=True)


def test_training_in_eval_mode_on_real_ranges_is_not():
    trained, loaded = (qatsync.prepare(conv(), images()) for _ in range(2))
    assert not _steps(trained, training=True)
    loaded.load_state_dict(trained.state_dict())
    weights_only = qatsync.prepare(conv(), images(), qatsync.Recipe(activations=None))
    for model in (calibrated(conv(), images()), copy.deepcopy(trained), loaded, weights_only):
        assert not _steps(model)
