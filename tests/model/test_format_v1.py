"""State dicts of format version 1 must load for ever. Never regenerate the fixture."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import qatsync

FIXTURE = Path(__file__).parents[1] / "fixtures" / "state-v1.pth"
CASES = ["int8/onnxruntime", "int8/tensorrt", "w4a4/onnxruntime", "groups/onnxruntime"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.SiLU())
        self.conv = nn.Conv2d(4, 4, 3, padding=1)
        self.gate = nn.Conv2d(4, 4, 1)
        self.act = nn.ReLU6()
        self.head = nn.Linear(32, 3)

    def forward(self, x):
        x = self.stem(x)
        y = self.act(self.conv(x) + x)
        y = self.act(y * self.gate(F.adaptive_avg_pool2d(y, 1)).sigmoid())
        return self.head(torch.cat([x, y], dim=1).flatten(1))


def prepared(case):
    recipe, target = case.split("/")
    if recipe == "groups":
        recipe = qatsync.Recipe(qatsync.Weights(4, "group", learned=True), None)
    return qatsync.prepare(Net().double(), torch.randn(2, 3, 2, 2).double(), recipe, target=target)


@pytest.mark.filterwarnings("error:qatsync")
@pytest.mark.parametrize("case", CASES)
def test_it_loads_whole_and_gives_the_stored_outputs(case):
    stored, model = torch.load(FIXTURE, weights_only=True)[case], prepared(case)
    model.load_state_dict(stored["state"])
    assert qatsync.ranges(model) == stored["ranges"]
    assert not model.train().stem[1].training  # it was frozen
    torch.testing.assert_close(model(stored["input"]), stored["output"], rtol=0, atol=1e-12)
