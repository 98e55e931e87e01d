"""The commands and ``tune``, with ExecuTorch as the target."""

import sys

import pytest
import torch
from torch import nn

import qatsync
from qatsync import cli
from qatsync.exporters.executorch.timing import kernels
from qatsync.runtime.quantizer import Quantizer
from tests.executorch.helpers import assert_same_codes
from tests.export.helpers import with_live_statistics
from tests.train.helpers import arguments, assert_same_run, make_folder, read_split, results, train

FLAGS = "--target executorch --float-epochs 6 --float-lr 0.1 --lr 0.01"


@pytest.mark.long
def test_train_resume_export_and_benchmark(tmp_path, capsys):
    data, whole, parts = make_folder(tmp_path / "data"), tmp_path / "whole", tmp_path / "parts"
    train(data, parts, f"{FLAGS} --epochs 1")
    train(data, parts, "--resume auto --export --lr 0.01")
    train(data, whole, FLAGS)
    assert_same_run(whole, parts)
    printed, scores = capsys.readouterr().out, results(parts)
    assert "Rounded 3 weights" in printed
    assert f"The model is {parts / 'model.pte'}" in printed
    assert scores["exported"]["top1"] == scores["qat"]["top1"] > 90
    assert all(scores[row]["latency_ms"] > 0 for row in ("float", "exported"))

    assert cli.main(["export", str(whole / "checkpoint.pth")]) == 0
    images, labels = read_split(data / "val")
    logits = qatsync.load(whole / "checkpoint.pte")(images)
    assert torch.equal(logits, qatsync.load(parts / "model.pte")(images))
    assert (logits.argmax(1) == labels).float().mean() > 0.9

    assert cli.main(["benchmark", str(whole / "checkpoint.pth")]) == 0
    assert "3 of 3 layers ran on integer kernels" in capsys.readouterr().out


def test_a_missing_executorch_is_found_before_training(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "executorch.exir", None)
    data = make_folder(tmp_path / "data", train=3, val=1)
    assert cli.main(arguments(data, tmp_path / "run", f"{FLAGS} --export")) != 0
    assert "executorch.exir is not installed" in capsys.readouterr().err
    assert not list(tmp_path.glob("run/*.pth"))


def test_a_tuned_model_ships_on_int8(ship, path):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, groups=8), nn.SiLU(), nn.Flatten(), nn.Linear(32, 8)),
    )
    x = torch.randn(80, 3, 6, 6)
    with_live_statistics(model, x)
    uneven = torch.logspace(-1, 1, 8)
    model[1].weight.data *= uneven
    model[1].bias.data *= uneven
    model[3].weight.data /= uneven.view(8, 1, 1, 1)
    qatsync.prepare(model.eval(), x[:2], "w4a8", target="executorch")
    result = qatsync.tune(model, x.split(8), compute_budget=0, size_budget=0, progress=False)
    assert "Evened out" in str(result)
    assert_same_codes(ship(model, x[:8]), model, x)
    assert [each.on_integers for each in kernels(path, [x[:8]]) if each.layer] == [True] * 3


def test_tune_does_not_take_its_own_probes_for_ops_of_the_model(monkeypatch):
    notes = []
    monkeypatch.setattr(Quantizer, "note_float_input", lambda *args: notes.append(args[-1]))
    model, x = (
        nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1)).eval(),
        torch.randn(20, 3, 2, 2),
    )
    qatsync.tune(qatsync.prepare(model, x, target="executorch"), x.split(4), progress=False)
    assert not notes
