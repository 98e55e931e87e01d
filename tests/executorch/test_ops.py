"""Any op and any small network computes in ExecuTorch what it did in the model."""

import random
import warnings

import pytest
import torch
from torch import nn

import qatsync
from qatsync import Recipe, Weights
from tests import models
from tests.executorch.helpers import assert_same_codes, calibrated
from tests.export.drawings import KINDS, side_by_side
from tests.export.helpers import with_live_statistics
from tests.export.networks import random_layers

RECIPES = ["int8", "w4a8", "int8", Recipe(Weights(per="tensor"))]
RECURRENT = ["gru", "lstm", "rnn"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_drawn_options(seed, path):
    model, example = side_by_side([kind for kind in KINDS if _is_drawn(kind, seed)], seed)
    with warnings.catch_warnings(record=True, action="always") as caught:
        calibrated(model, example, RECIPES[seed % len(RECIPES)])
        qatsync.export(model, example, path)
    assert not [str(each.message) for each in caught if "disagrees" in str(each.message)]
    assert_same_codes(qatsync.load(path), model, tuple(2 * torch.randn_like(x) for x in example))


def _is_drawn(kind, seed):
    """ExecuTorch has no 3-D convolution at all. Recurrent layers unroll, and are slow to lower."""
    if kind in RECURRENT:
        return seed % 6 == 2 * RECURRENT.index(kind) + 1
    model, _ = side_by_side([kind], seed)
    return not any(isinstance(each, nn.Conv3d | nn.ConvTranspose3d) for each in model.modules())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_random_networks(seed, ship):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = nn.Sequential(*random_layers(rng), nn.Conv2d(8, 8, 1))
    x = torch.randn(4, 3, 8, 8)
    calibrated(with_live_statistics(model, x), x, rng.choice(RECIPES))
    models.step(model.train(), x, lr=1e-3)
    # Only the file rounds the bias of a transposed convolution, which moves more codes by one.
    share = 0.5 if any(isinstance(each, nn.ConvTranspose2d) for each in model) else 0.8
    assert_same_codes(ship(model.eval(), x[:2]), model, 1.5 * torch.randn(3, 3, 8, 8), share)
