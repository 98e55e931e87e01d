"""State dicts of format version 2 must load for ever. Never regenerate the fixture.

``python -m tests.model.test_format_v2`` wrote it.
"""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import qatsync

FIXTURE = Path(__file__).parents[1] / "fixtures" / "state-v2.pth"
CASES = ["int8/onnxruntime", "int8/tensorrt", "w4a8/onnxruntime", "int4-weight-only/onnxruntime"]


def network():
    stem = nn.Linear(32, 32), nn.GELU(), nn.Unflatten(1, (8, 2, 2))
    body = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.Hardswish(), nn.Conv2d(8, 8, 1)
    return nn.Sequential(*stem, *body, nn.Flatten(), nn.Linear(32, 3)).double().eval()


def prepared(model, case):
    recipe, target = case.split("/")
    return qatsync.prepare(model, torch.randn(2, 32).double(), recipe, target=target)


@pytest.mark.filterwarnings("error:qatsync")
@pytest.mark.parametrize("case", CASES)
def test_it_brings_its_plan_and_gives_the_stored_outputs(case):
    stored, model = torch.load(FIXTURE, weights_only=True)[case], prepared(network(), case)
    header = json.loads(bytes(stored["state"]["qatsync_header"].tolist()))
    assert header["version"] == 2
    assert header["pinned"]
    assert header["factors"] or not case.startswith("int8")
    model.load_state_dict(stored["state"])
    assert qatsync.ranges(model) == stored["ranges"]
    torch.testing.assert_close(model(stored["input"]), stored["output"], rtol=0, atol=1e-12)


@pytest.mark.filterwarnings("error:qatsync")
def test_tune_writes_version_2_without_a_warning():
    header = _tuned(CASES[0])["state"]["qatsync_header"]
    assert json.loads(bytes(header.tolist()))["version"] == 2


@torch.no_grad()
def _tuned(case):
    model, batches = network(), torch.randn(10, 32, 32).double()
    batches[..., 0] *= 100  # an outlier, which gets a factor
    model[0].weight[:, 0] /= 100
    qatsync.tune(prepared(model, case), batches.unbind(), float_if_faster=False, progress=False)
    x = batches[0, :4].clone()
    results = {"ranges": qatsync.ranges(model), "input": x, "output": model(x)}
    return {"state": model.state_dict(), **results}


if __name__ == "__main__":
    torch.manual_seed(0)
    with FIXTURE.open("xb") as file:
        torch.save({case: _tuned(case) for case in CASES}, file)
