"""A checkpoint of format 1 must go on loading, resuming and computing what it did.

``python -m tests.train.test_format`` wrote the two files. A new format gets new ones beside them.
"""

import json
import os
import pickle
import signal
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook

import qatsync
from qatsync import cli
from qatsync.train import checkpoint, classifier
from tests.train.helpers import CLASSES, arguments, load

CHECKPOINT = Path(__file__).resolve().parents[1] / "fixtures/trainer-v1.pth"
OUTPUTS = CHECKPOINT.with_suffix(".json")
IMAGES = torch.arange(2 * 3 * 8 * 8, dtype=torch.float64).square().sin().view(2, 3, 8, 8)


def make_folder(root):
    """Nothing here is random or resized, so other versions of NumPy and Pillow agree."""
    for split in ("train", "val"):
        for label, name in enumerate(CLASSES):
            (root / split / name).mkdir(parents=True)
            for index in range(8):
                pixels = (np.arange(192).reshape(8, 8, 3) + index) ** 2 % 139
                pixels[..., label] += 110
                Image.fromarray(pixels.astype(np.uint8)).save(root / split / name / f"{index}.png")


def outputs_of(path):
    with torch.no_grad():
        return classifier.restore(checkpoint.load(path)).model.eval()(IMAGES)


def stored(name):
    return torch.tensor(json.loads(OUTPUTS.read_text())[name], dtype=torch.float64)


def test_it_computes_and_exports_what_it_did(tmp_path):
    torch.testing.assert_close(outputs_of(CHECKPOINT), stored("saved"), rtol=0, atol=1e-9)
    assert cli.main(["export", str(CHECKPOINT), "-o", f"{tmp_path}/model.onnx"]) == 0
    exported = qatsync.load(tmp_path / "model.onnx")(IMAGES.float())
    torch.testing.assert_close(exported.double(), stored("saved"), rtol=0, atol=0.01)


def test_it_resumes_mid_epoch_to_the_model_that_its_run_ended_with(tmp_path):
    assert load(CHECKPOINT)["progress"]["position"] == 8
    make_folder(tmp_path)
    flags = f"--data-path {tmp_path} --output-dir {tmp_path}/out --device cpu --no-export"
    assert cli.main(["train", "--resume", str(CHECKPOINT), *flags.split()]) == 0
    final = outputs_of(tmp_path / "out/checkpoint.pth")
    torch.testing.assert_close(final, stored("final"), rtol=0, atol=1e-7)
    assert (stored("final") - stored("saved")).abs().max() > 0.1


def write_fixture():
    flags = """--augment pad-crop-flip --float-epochs 2 --opt adamw --lr 0.02 --distill 0.5
        --num-observer-update-epochs 0"""
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        make_folder(Path("data"))
        cli.main(arguments("data", "whole", flags, "exact"))
        steps = iter(range(1, 99))
        register_optimizer_step_post_hook(
            lambda *_: os.kill(os.getpid(), signal.SIGTERM) if next(steps) == 7 else None
        )
        cli.main(arguments("data", "part", flags, "exact"))
        content = load("part/checkpoint.pth")
        content["args"]["data_path"] = "data"
        checkpoint.save(content, [CHECKPOINT])
        paths = {"saved": CHECKPOINT, "final": Path("whole/checkpoint.pth")}
        outputs = {name: outputs_of(path).tolist() for name, path in paths.items()}
        OUTPUTS.write_text(json.dumps(outputs, indent=1) + "\n")


if __name__ == "__main__":
    write_fixture()


def test_a_file_from_before_torch_1_6_is_read_or_refused_as_such(tmp_path):
    torch.save({"a": torch.ones(2)}, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    try:
        torch.load(tmp_path / "old.pth", weights_only=True)
    except pickle.UnpicklingError:  # newer versions of torch
        with pytest.raises(ValueError, match="save it again"):
            checkpoint.read(tmp_path / "old.pth")
    else:
        assert checkpoint.read(tmp_path / "old.pth")["a"].tolist() == [1, 1]
