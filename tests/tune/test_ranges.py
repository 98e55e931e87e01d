import pytest
import torch
from torch import nn

import qatsync
from qatsync.algorithms import histogram
from qatsync.algorithms.tuning import ranges
from qatsync.algorithms.tuning.tails import clipping_weights
from tests.export.helpers import Net
from tests.tune.helpers import features, mlp, tuned


def _range(x, weights=(1.0, 1.0)):
    site = qatsync.prepare(mlp(), features(4))._qatsync.plan.sites[0]
    span, counts = torch.stack(x.aminmax()), histogram.count(x).double()
    return ranges.least_harmful(site, counts, span, torch.tensor(weights).double()).tolist()


def test_a_bounded_tensor_keeps_its_bounds():
    assert _range(torch.rand(100_000) * 3 - 1) == pytest.approx([-1, 2], rel=0.02)


def test_an_end_that_matters_gets_room_for_other_data_and_the_other_is_clipped():
    x = torch.randn(100_000)
    low, high = _range(x, (1 / 16, 100))
    assert x.max() < high < 1.5 * x.max()
    assert 0.85 * x.min() < low < -2.5


def test_a_tensor_of_one_sign_spends_no_codes_on_the_other():
    assert _range(torch.randn(64).exp())[0] >= 0


def test_gradients_tell_which_end_matters(monkeypatch):
    found = []

    def recorded(runs):
        found.append(clipping_weights(runs))
        return found[-1]

    monkeypatch.setattr(ranges, "clipping_weights", recorded)
    plain = Net(lambda m, x: m.fc(x).relu() ** 3, fc=nn.Linear(32, 32, False))
    plain.fc.weight.data = torch.eye(32)
    tuned(plain, torch.randn(640, 32).split(64))
    low, high = found[0][0]
    assert low < 0.1
    assert high > 5
