"""Sound models give no false alarm, and a check leaves no trace on them."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import qatsync
from tests.models import KINDS, Residual
from tests.parallel.data_parallel.helpers import Net


def kinds(result):
    return {finding.kind for finding in result.findings}


@pytest.mark.parametrize("name", ["mobilenet_v2", "vit", "bert", "lstm", "encoder_layer"])
@pytest.mark.parametrize("training", [True, False])
def test_models_of_every_kind(name, training):
    model, dim = KINDS[name].build().train(training), 1 if name == "encoder_layer" else 0
    result = qatsync.check(model, KINDS[name].example(4), dim=dim)
    assert result.ok, result
    assert kinds(result) == (
        {"unsynced-batch-norm"} if training and name == "mobilenet_v2" else set()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("resnet18", "efficientnet_b0", "mobilenet_v3_small", "convnext_tiny", "swin_t"),
        *("densenet121", "shufflenet_v2_x0_5", "squeezenet1_1", "googlenet", "regnet_y_400mf"),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_torchvision(name):
    import torchvision

    result = qatsync.check(torchvision.models.get_model(name), torch.randn(2, 3, 64, 64))
    assert kinds(result) <= {"unsynced-batch-norm"}, result


def stochastic_depth():
    from torchvision.ops import StochasticDepth

    return StochasticDepth(0.5, "row")


LAYERS = {
    "dropout": lambda: nn.Sequential(nn.Dropout(), nn.Dropout1d(), nn.AlphaDropout()),
    "stochastic depth": stochastic_depth,
    "rrelu": nn.RReLU,
    "noise": lambda: Net(lambda self, x: x + torch.randn_like(x)),
    "layer drop": lambda: Net(lambda self, x: x if random.random() < 0.5 else -x),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(6, 6)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(6, 6)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(6, 6)),
    "instance norm": lambda: nn.InstanceNorm1d(3, track_running_stats=True),
    "checkpoint": lambda: Net(
        lambda self, x: checkpoint(self.inner, x, use_reentrant=False),
        inner=nn.Sequential(nn.Linear(6, 6), nn.Dropout()),
    ),
    "scalar loss": lambda: Net(lambda self, x: (x, x.mean())),
    "argmax": lambda: Net(lambda self, x: (x, x.argmax(-1))),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    result = qatsync.check(nn.Sequential(nn.Linear(6, 6), LAYERS[name]()), torch.randn(4, 3, 6))
    assert kinds(result) <= ({"not-checked"} if name == "rrelu" else set()), result


@pytest.mark.parametrize("recipe", ["int8", "w4a8", "w4a4"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_prepared_models(device, recipe):
    x = torch.randn(4, 3, 8, 8, device=device)
    model = qatsync.prepare(Residual().to(device), x, recipe)
    assert qatsync.check(model, x).findings == []
    assert model._qatsync_pending.isinf().all()
    qatsync.freeze(model)
    assert qatsync.check(model, x).findings == []


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_a_state_whose_axis_needs_a_trial(device):
    model = Net(lambda self, x, state: self.gru(x, state)[0], gru=nn.GRU(3, 6, batch_first=True))
    example = torch.randn(4, 5, 3, device=device), torch.randn(1, 4, 6, device=device)
    assert qatsync.check(model.to(device), example).findings == []


def test_the_model_the_example_and_the_random_state_are_untouched():
    def forward(self, x):
        self.log.append(self.inner(x.relu_()) + random.random() + np.random.rand())
        return self.log[-1].softmax(0)

    inner = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    model, x = Net(forward, inner=inner, log=[]), torch.randn(4, 3)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    attributes, python_state = [dict(vars(m)) for m in model.modules()], random.getstate()
    np.random.seed(0)
    assert not qatsync.check(model, x).ok
    assert np.random.rand() == np.random.RandomState(0).rand()
    after = model.state_dict(), x, torch.get_rng_state()
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert [vars(module) for module in model.modules()] == attributes
    assert (model.log, random.getstate()) == ([], python_state)
    assert not any(module._forward_hooks for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("example", "workers", "text"),
    [
        (torch.ones(4, 3), 1, "workers must be 2 or more"),
        (torch.ones(4, 5), 2, "fails on the whole example: RuntimeError"),
        (torch.tensor(1.0), 2, "holds no batch"),
    ],
)
def test_bad_arguments(example, workers, text):
    with pytest.raises(ValueError, match=text):
        qatsync.check(nn.Linear(3, 3), example, workers)
