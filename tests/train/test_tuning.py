"""Tuning before QAT, and the defaults of a recipe below 8 bits."""

import json
import os
import signal

import pytest
import torch

import qatsync
from qatsync import cli
from tests.train.helpers import Ranks, arguments, assert_same_run, load, results, train
from tests.train.test_resolve import settings

LOW_BIT = {"opt": "adamw", "lr_scheduler": "cosine", "distill": 0.5, "reestimate_batches": 50}


def is_tuned(path):
    return json.loads(bytes(load(path)["model"]["qatsync_header"].tolist()))["version"] == 2


def test_it_tunes_unless_told_otherwise(finished, data, tmp_path, capsys):
    def run(flags):
        flags = f"--post-training-quantize --recipe w4a8 --num-calibration-batches 9 {flags}"
        train(data, tmp_path, flags)
        return is_tuned(tmp_path / "quantized_post_train_model.pth")

    weights = f"--weights {finished}/float.pth"
    assert run(weights)
    assert "where calibration alone leaves" in capsys.readouterr().out
    assert not run(f"{weights} --no-tune")
    assert not run(f"{weights} --calibration minmax")
    assert not run("")
    assert "hardly better than chance" in capsys.readouterr().out
    assert cli.main(arguments(data, tmp_path, "--tune --calibration mse")) != 0


@pytest.mark.parametrize(
    ("flags", "how", "warning"),
    [
        ("--recipe w4a4", "--resume", "lacks the defaults"),
        ("--recipe w4a4", "--weights", "tuning has rounded them"),
        ("--no-tune", "--resume", None),
        ("--no-tune", "--weights", None),
    ],
)
def test_going_on_from_a_run_without_qat(finished, data, tmp_path, capsys, flags, how, warning):
    train(data, tmp_path, f"--weights {finished}/float.pth --post-training-quantize {flags}")
    capsys.readouterr()
    train(data, tmp_path, f"{how} {tmp_path}/quantized_post_train_model.pth --epochs 1 --lr 1e-3")
    warnings = [line for line in capsys.readouterr().out.splitlines() if "Warning" in line]
    assert [warning in line for line in warnings] == [True] * bool(warning)


def test_the_teacher_is_the_model_from_before_and_workers_agree(finished, data, tmp_path):
    flags = f"""--weights {finished}/float.pth --recipe w4a4 --global-batch-size 15 --lr 1e-3
        --num-calibration-batches 3"""
    train(data, tmp_path / "one", flags, "exact")
    Ranks(arguments(data, tmp_path / "two", flags, "exact"), 2).succeed()
    assert_same_run(tmp_path / "one", tmp_path / "two", 1e-9)
    assert is_tuned(tmp_path / "two/checkpoint.pth")
    assert "reestimated" in results(tmp_path / "two")
    teacher, weights = (
        load(tmp_path / "two/checkpoint.pth")["teacher"],
        load(finished / "float.pth"),
    )
    torch.testing.assert_close(teacher, weights["model"], check_dtype=False)


def test_a_stop_while_tuning_does_not_save_its_weights_as_float(data, tmp_path, monkeypatch):
    flags, tune = "--float-epochs 6 --float-lr 0.1 --recipe w4a8 --epochs 1", qatsync.tune
    train(data, tmp_path / "whole", flags)

    def stopped(*args, **options):
        os.kill(os.getpid(), signal.SIGTERM)
        return tune(*args, **options)

    monkeypatch.setattr(qatsync, "tune", stopped)
    assert cli.main(arguments(data, tmp_path / "parts", flags)) == 143
    train(data, tmp_path / "parts", f"{flags} --resume auto")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_a_model_that_knows_nothing_is_no_teacher_by_default(data, tmp_path):
    train(data, tmp_path, "--recipe w4a4 --epochs 1")
    assert "teacher" not in load(tmp_path / "checkpoint.pth")
    train(data, tmp_path, "--resume auto --recipe w4a4")


@pytest.mark.parametrize(
    ("flags", "changed"),
    [
        ("--recipe w4a4", {}),
        ("--recipe int4-weight-only --lr 1e-4", {"lr": 1e-4}),
        (
            "--recipe w4a8 --distill 0 --reestimate-batches 0",
            {"distill": 0, "reestimate_batches": 0},
        ),
        ("--recipe w4a4 --opt sgd", {"opt": "sgd", "lr": 1e-4}),
        ("--recipe w4a4 --lr 0.01", {"opt": "sgd", "lr": 0.01}),
        ("--recipe w4a4 --lr-step-size 2", {"lr_scheduler": "step"}),
        ("--recipe w4a4 --num-batch-norm-update-epochs 2", {"reestimate_batches": 0}),
        ("--recipe w4a4 -b 1", {"reestimate_batches": 0}),
    ],
)
def test_low_bit_defaults_give_way_to_what_was_typed(flags, changed):
    found, expected = settings(f"train --data-path /d --epochs 5 {flags}"), LOW_BIT | changed
    assert {name: getattr(found, name) for name in expected} == expected
    assert found.num_observer_update_epochs >= 5


@pytest.mark.parametrize("flags", ["", "--recipe fp8", "--recipe w4a4 --post-training-quantize"])
def test_other_runs_keep_the_usual_defaults(flags):
    found = settings(f"train --data-path /d {flags}")
    assert (found.opt, found.distill, found.reestimate_batches) == ("sgd", 0, 0)
