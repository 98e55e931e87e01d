import json
import re
from collections import namedtuple

import pytest
import torch

import qatsync
from qatsync.cli import main
from qatsync.train import shipping, trainer
from qatsync.train.classifier import logits
from tests.export.helpers import Net, calibrated
from tests.train.helpers import train


def test_a_checkpoint_needs_no_other_argument(finished, tmp_path, capsys):
    paths = [tmp_path / "new" / "r.json", tmp_path / "r.html"]
    flags = [word for path in paths for word in ("-o", str(path))]
    assert main(["report", str(finished / "checkpoint.pth"), *flags]) == 0
    saved = json.loads(paths[0].read_text())
    assert 0 < saved["output_error"] < 0.1
    inputs = [row for row in saved["rows"] if row["name"].endswith(".in")]
    assert max(row["clipped"] for row in inputs) < 0.05  # the images are normalised alike
    assert saved["rows"][0]["name"] in capsys.readouterr().out
    assert paths[1].read_text().startswith("<!doctype html>")


def test_a_benchmark_of_a_checkpoint(finished, capsys):
    assert main(["benchmark", str(finished / "checkpoint.pth"), "-b", "2", "--rows", "99"]) == 0
    printed = capsys.readouterr().out
    (layers,) = re.findall(r"(\d+) of \1 layers ran on integer kernels", printed)
    assert len(re.findall(r":(conv +.* QLinearConv|linear +.* QGemm)", printed)) == int(layers)


@pytest.mark.parametrize(("exported", "warns"), [(1.5, True), (0.9, False)])
def test_the_trainer_warns_of_a_slower_file(
    data, finished, tmp_path, monkeypatch, capsys, exported, warns
):
    def ship(job):
        job.progress.scores["float"] = {"latency_ms": 1.0}
        job.progress.scores["exported"] = {"latency_ms": exported, "top1": 100.0}

    monkeypatch.setattr(trainer, "_ship", ship)
    train(data, tmp_path, f"--resume {finished / 'checkpoint.pth'} --test-only --export")
    assert ("takes 1.50 times as long as the float one" in capsys.readouterr().out) == warns


def test_the_file_is_scored_on_its_logits_wherever_they_come(tmp_path):
    output, x = namedtuple("Output", "features logits"), torch.randn(4, 8)
    model = Net(lambda net, x: output(-x, net.head(x)), head=torch.nn.Linear(8, 8))
    path = qatsync.export(calibrated(model, x), x, tmp_path / "model.onnx", dynamic_axes={})
    torch.testing.assert_close(logits(shipping.runner(path, 1)(x)), model(x).logits)
