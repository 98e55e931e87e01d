"""What becomes of an output folder that has been used before, or is in use."""

import functools
import os
import shutil
import signal
import time

import pytest
import torch

from qatsync import cli
from tests.train.helpers import Ranks, arguments, load, make_folder, records, results, train
from tests.train.test_resume import after_steps


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture
def used(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def test_repeating_a_command_keeps_each_earlier_run_whole(data, used):
    first = contents(used)
    train(data, used, "--float-epochs 1 --epochs 1")
    assert contents(used / "earlier/1") == first
    assert not (used / "model_1.pth").exists()
    assert [line["step"] for line in records(used, "start")] == [0]
    assert [line["step"] for line in records(used, "train")] == [6, 10, 12]
    second = (used / "checkpoint.pth").read_bytes()
    train(data, used, "--float-epochs 1 --epochs 1")
    assert (used / "earlier/2/checkpoint.pth").read_bytes() == second
    assert contents(used / "earlier/1") == first


def test_a_run_that_fails_before_it_saves_changes_nothing(data, used):
    before = contents(used)
    assert cli.main(arguments(data, used, "--lr 1e30")) == 1
    assert contents(used) == before


@pytest.mark.parametrize("flags", ["--epochs 1", "--post-training-quantize"])
def test_a_command_that_reads_from_the_folder_can_be_repeated(data, used, flags):
    before = contents(used)
    for _ in range(2):
        train(data, used, f"--weights {used}/model_1.pth {flags}")
    assert (used / "model_1.pth").read_bytes() == before["model_1.pth"]
    kept = contents(used).values()
    assert all(content in kept for name, content in before.items() if name.endswith(".pth"))


def test_going_back_to_an_epoch_keeps_the_later_ones(data, used):
    before = contents(used)
    train(data, used, f"--resume {used}/model_0.pth --lr 0.001")
    assert contents(used / "earlier/1").items() <= before.items()
    assert (used / "earlier/1/model_1.pth").read_bytes() != (used / "model_1.pth").read_bytes()
    assert (used / "best.pth").exists()


@pytest.mark.parametrize("name", ["auto", "{}/model_1.pth"])
def test_going_on_sets_nothing_aside(data, used, name):
    train(data, used, f"--resume {name.format(used)} --epochs 3")
    assert not (used / "earlier").exists()


def test_a_second_live_run_is_refused_and_a_dead_one_is_not_in_the_way(data, tmp_path, capsys):
    before = functools.partial(after_steps, 1, signal.pause)
    first = Ranks(arguments(data, tmp_path, "-j 1"), before=before)
    try:
        deadline = time.monotonic() + 100
        while not (tmp_path / "checkpoint.pth").exists():
            assert time.monotonic() < deadline, first.output
            time.sleep(0.05)
        assert cli.main(arguments(data, tmp_path, "--resume auto")) == 1
        assert "another run is writing" in capsys.readouterr().err
        assert len(records(tmp_path, "start")) == 1
        train(data, tmp_path, "--test-only --resume auto")
    finally:
        first.kill()
    train(data, tmp_path, "--resume auto")
    assert not list(tmp_path.glob(".*"))


def test_a_folder_in_a_files_place_is_refused_before_training(data, tmp_path, capsys):
    (tmp_path / "model.onnx").mkdir()
    assert cli.main(arguments(data, tmp_path)) == 1
    assert "model.onnx: it is a folder" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["model.onnx"]


def swap_classes(root):
    for old, new in (("red", "spare"), ("blue", "red"), ("spare", "blue")):
        (root / "val" / old).rename(root / "val" / new)


def resumed(data, source, output, extra=""):
    train(data, output, f"--resume {source} {extra}")
    return results(output)


def test_scores_follow_the_images_and_not_their_path(finished, tmp_path):
    data, source = make_folder(tmp_path / "data"), finished / "checkpoint.pth"
    rows = resumed(data, source, tmp_path / "moved", "--cache-dataset --eval-batch-size 5")
    assert rows["float"]["loss"] == results(finished)["float"]["loss"]
    assert set(resumed(data, source, tmp_path / "zoomed", "--val-resize-size 12")) == {"qat"}
    assert set(resumed(data, source, tmp_path / "darker", "--mean 1 1 1")) == {"qat"}
    swap_classes(data)
    rows = resumed(data, source, tmp_path / "swapped")
    assert set(rows) == {"qat"}
    assert rows["qat"]["top1"] < 40


@pytest.mark.parametrize("fingerprint", [True, False])
def test_the_best_epoch_is_the_best_on_the_present_images(finished, tmp_path, fingerprint):
    swap_classes(data := make_folder(tmp_path / "data"))
    saved = load(finished / "checkpoint.pth")
    if not fingerprint:
        del saved["validation"]
    torch.save(saved, tmp_path / "saved.pth")
    rows = resumed(data, tmp_path / "saved.pth", tmp_path / "out", "--epochs 3 --lr 0")
    assert set(rows) == {"qat"}
    assert load(tmp_path / "out/best.pth")["progress"]["best_top1"] == rows["qat"]["top1"] < 40
