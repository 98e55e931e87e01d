"""No graph outlives what it was captured for, and all else that takes a model still works."""

import contextvars
import copy
import dataclasses
import io
import pickle
import threading
import types

import pytest
import torch
from torch import nn

import qatsync
from tests.cuda_graphs.helpers import compare, images, loss_of, prepared, replays, sgd, train
from tests.models import Residual

GAIN = 1.0


class Reversed(torch.autograd.Function):
    """As in domain-adversarial training, where the loop sets the strength."""

    strength = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * strength()


def strength():
    return -Reversed.strength


class Tuned(Residual):
    def __init__(self):
        super().__init__()
        self.gain, self.gains, self.on_cpu = 1.0, [1.0], torch.ones(())
        self.config = types.SimpleNamespace(gain=1.0, steps=0)

    def forward(self, x):
        gain = GAIN * self.gain * self.gains[0] * self.config.gain
        return Reversed.apply(super().forward(x)) * gain * self.on_cpu


def new_parameter(model, device):
    model.conv.weight = nn.Parameter(model.conv.weight.detach() * 2)


def new_data(model, device):
    model.conv.weight.data = model.conv.weight.data * 2


def new_head(model, device):
    model.head = nn.Linear(8, 5).to(device)
    qatsync.refresh(model, images(0, device))


def assigned_state(model, device):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)


CHANGES = {
    "freeze": lambda model, _: qatsync.freeze(model),
    "freeze ranges": lambda model, _: qatsync.freeze(model, batch_norm=False),
    "parameter": new_parameter,
    "data": new_data,
    "refresh": new_head,
    "assign": assigned_state,
    "buffer": lambda model, _: setattr(model.norm, "running_var", model.norm.running_var * 2),
    "mode": lambda model, _: model.norm.eval(),
    "momentum": lambda model, _: setattr(model.norm, "momentum", 0.5),
    "number": lambda model, _: setattr(model, "gain", 2.0),
    "list": lambda model, _: model.gains.insert(0, 2.0),
    "config": lambda model, _: setattr(model.config, "gain", 2.0),
    "global": lambda model, _: globals().update(GAIN=2.0),
    "read in backward": lambda model, _: setattr(Reversed, "strength", 2.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed_by_a_new_capture(device, change):
    def loop(model):
        globals().update(GAIN=1.0)
        Reversed.strength = 1.0
        outputs = train(model, device, range(4))
        CHANGES[change](model, device)
        return outputs + train(model, device, range(4, 9))

    assert replays(compare(prepared(device, Tuned()), loop)) == [2]


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


def scheduler():
    return torch.optim.lr_scheduler.StepLR(sgd(nn.Linear(1, 1)), 1)


# How to make each, read its number, and change that.
HOLDERS = {
    "slots": (Slotted, lambda h: h.gain, lambda h: setattr(h, "gain", 2.0)),
    "thread": (threading.local, lambda h: getattr(h, "gain", 1), lambda h: setattr(h, "gain", 2)),
    "context": (lambda: contextvars.ContextVar("gain"), lambda h: h.get(1), lambda h: h.set(2)),
    "scheduler": (scheduler, lambda h: 50 * h.get_last_lr()[0], lambda h: h.step()),
    "optimizer": (
        lambda: scheduler().optimizer,
        lambda h: 50 * h.param_groups[0]["lr"],
        lambda h: h.param_groups[0].update(lr=0.04),
    ),
    "distribution": (
        lambda: torch.distributions.Normal(1.0, 1.0),
        lambda h: h.mean,
        lambda h: setattr(h, "loc", torch.tensor(2.0)),
    ),
}


class Reading(nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.read(self.holder)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("name", HOLDERS)
def test_a_number_in_another_kind_of_object(device, name):
    make, read, change = HOLDERS[name]

    def loop(model):
        model.holder = make()
        outputs = train(model, device, range(4))
        change(model.holder)
        return outputs + train(model, device, range(4, 9))

    model = Reading(6, 2)
    model.holder, model.read = make(), read
    model = prepared(device, model)
    model.holder = None  # not all can be copied
    assert replays(compare(model, loop)) == [2]


def test_a_number_in_a_cpu_tensor(device):
    def loop(model):
        outputs = train(model, device, range(4))
        model.on_cpu.data.fill_(2)
        return outputs + train(model, device, range(4, 9))

    assert replays(compare(prepared(device, Tuned()), loop)) == [2 if device == "cuda" else 6]


def calibrated(model, device):
    with qatsync.calibrate(model, "mse"):
        model(images(7, device))


def in_float(model, device):
    with qatsync.disabled(model), torch.no_grad():
        model(images(7, device))


HARMLESS = {
    "calibrate": calibrated,
    "disabled": in_float,
    "load": lambda model, _: model.load_state_dict(copy.deepcopy(model.state_dict())),
    "write": lambda model, _: model.conv.weight.data.mul_(2),
    "same number": lambda model, _: setattr(model, "gain", float("1")),
    "unread field": lambda model, _: setattr(model.config, "steps", 5),
}


@pytest.mark.parametrize("action", HARMLESS)
def test_graphs_stay_through_what_they_follow_by_themselves(device, action):
    def loop(model):
        outputs = train(model, device, range(4))
        HARMLESS[action](model, device)
        return outputs + train(model, device, range(4, 6))

    assert replays(compare(prepared(device, Tuned()), loop)) == [3]


def test_float_steps_and_steps_with_fewer_trained_weights_get_their_own_graphs(device):
    def loop(model):
        optimizer, outputs = sgd(model), []
        for step in range(5):
            outputs += train(model, device, [step], optimizer)
            with qatsync.disabled(model):
                outputs += train(model, device, [step], optimizer)
            model.conv.requires_grad_(False)
            outputs += train(model, device, [step], optimizer)
            model.conv.requires_grad_(True)
        return outputs

    assert replays(compare(prepared(device), loop)) == [2, 2, 2]


def test_a_backward_is_right_though_its_graph_has_been_dropped(device):
    def loop(model):
        train(model, device)
        early = model(images(0, device))
        model.gain = 2.0
        for step in range(5):
            loss_of(model(images(step, device))).backward()
        loss_of(early).backward()

    assert replays(compare(prepared(device, Tuned()), loop)) == [2]


@pytest.fixture
def graphed(device):
    model = qatsync.use_cuda_graphs(prepared(device))
    train(model, device)
    assert replays(model) == [3]
    return model


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_captures_graphs_of_its_own(device, graphed, duplicate):
    twin = duplicate(graphed)
    torch.testing.assert_close(train(twin, device), train(graphed, device), rtol=0, atol=0)
    assert (replays(twin), replays(graphed)) == ([3], [9])


def test_unprepare_leaves_no_trace(device, graphed):
    qatsync.unprepare(graphed)
    assert b"qatsync" not in pickle.dumps(graphed)
    train(graphed, device)


@pytest.mark.slow
def test_export_and_report(device, graphed, tmp_path):
    x = images(0, device)
    assert qatsync.report(graphed, [x]).rows
    exported = qatsync.load(qatsync.export(graphed, x, tmp_path / "model.onnx"))
    torch.testing.assert_close(exported(x.cpu()), graphed.eval()(x).cpu(), rtol=0, atol=0.1)
    train(graphed.train(), device, [0])
    assert replays(graphed) == [4]


def test_wrappers_that_trace_or_replicate_the_model_run_it_eagerly(device, graphed):
    twin = qatsync.use_cuda_graphs(copy.deepcopy(graphed), max_graphs=0)
    for model in (graphed, twin):
        train(qatsync.DataParallel(model, [device, device]), device, range(5))
        train(torch.compile(model, backend="eager", fullgraph=True), device, range(2))
    torch.testing.assert_close(graphed.state_dict(), twin.state_dict())
    assert replays(graphed) == [3]
