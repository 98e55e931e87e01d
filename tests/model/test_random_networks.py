"""Randomly composed networks. On grids too fine to matter, they must compute as in float."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import qatsync
from qatsync.runtime.quantizer import Quantizer
from qatsync.runtime.state import computing_with
from tests.model.helpers import conv, gradients, images, trained_norm
from tests.models import relative_error, widened

pytestmark = pytest.mark.filterwarnings("error:qatsync")

MODULES = [conv, conv, conv, trained_norm, trained_norm, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU]
FUNCTIONS = [
    lambda a, b: a + b,
    lambda a, b: a * b.sigmoid().clamp(0.1, 0.9),
    lambda a, b: a.clone().add_(b).relu_(),
    lambda a, b: torch.cat([a, b], 1)[:, ::2],
    lambda a, b: a * F.hardsigmoid(F.adaptive_avg_pool2d(b, 1)),
    lambda a, b: F.hardswish(a),
    lambda a, b: F.pad(a, (1, 0))[..., :-1].transpose(2, 3),
    lambda a, b: 3 * a,
]


class RandomNetwork(nn.Module):
    """Each step reads recent values. Modules may be used again, and may be such networks."""

    def __init__(self, chance, depth=1):
        super().__init__()
        self.parts, self.program = nn.ModuleList(), []
        for count in range(1, 9):
            draw = chance.random()
            if draw < 0.3:
                op = chance.choice(FUNCTIONS)
            elif draw < 0.4 and self.parts:
                op = chance.randrange(len(self.parts))
            else:
                nested = depth and draw > 0.85
                self.parts.append(RandomNetwork(chance, 0) if nested else chance.choice(MODULES)())
                op = len(self.parts) - 1
            self.program.append((op, chance.randrange(count), chance.random() < 0.1))

    def forward(self, x):
        values, total = [x], 0
        for op, other, also_returned in self.program:
            last = values[-1]
            values.append(self.parts[op](last) if isinstance(op, int) else op(last, values[other]))
            total = total - values[-1] if also_returned else total
        return values[-1] if isinstance(total, int) else values[-1] - total


class FineGrids(Quantizer):
    def activation(self, context, site, *args):
        return super().activation(context, widened(site, 2**28), *args)

    def weight(self, context, site, *args):
        return super().weight(context, widened(site, 2**30), *args)


@pytest.mark.parametrize("seed", range(40))
def test_values_and_gradients(seed):
    chance = random.Random(seed)
    original = nn.Sequential(conv(), RandomNetwork(chance), conv()).double()
    x, live = images(dtype=torch.float64), chance.random() < 0.4
    target = chance.choice(["onnxruntime", "tensorrt"])
    model = qatsync.prepare(copy.deepcopy(original), x / 10, target=target)
    qatsync.freeze(model, ranges=False, batch_norm=not live)
    with qatsync.calibrate(model):
        model.train(live)(x)
    model.qatsync_ranges *= 1.001  # so that no extreme value is cut
    with computing_with(model, FineGrids()):
        outputs = [model(x), original.train(live)(x)]
    assert 0 < relative_error(*outputs) < 1e-7
    for output in outputs:
        output.square().sum().backward()
    flat = [torch.cat([g.flatten() for g in gradients(m).values()]) for m in (model, original)]
    assert relative_error(*flat) < 1e-6
    assert relative_error(model(x), outputs[1]) > 1e-5
