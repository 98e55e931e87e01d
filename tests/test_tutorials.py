"""Each tutorial's code as one script, on its real model and at a tiny size."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits

from tests.language.helpers import error, logits, run_gguf
from tests.test_docs import ROOT, blocks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:qatsync")]


def script(name, **sizes):
    """The first block of a tutorial holds its settings."""
    settings, *steps = blocks(ROOT / f"docs/tutorials/{name}.md")
    assert sizes.keys() <= set(re.findall(r"^(\w+) =", settings, re.MULTILINE))
    return "\n".join([settings, *(f"{key} = {value!r}" for key, value in sizes.items()), *steps])


def figures(output):
    return {name: float(n) for name, n in re.findall(r"^([\w ]+): ([\d.]+)%?$", output, re.M)}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _images(tmp_path):
    """Three of scikit-learn's digits, with 192 images to train on and 100 to score."""
    digits = load_digits(n_class=3)
    for index, (pixels, label) in enumerate(zip(digits.images[:292], digits.target, strict=False)):
        folder = tmp_path / "images" / ("train" if index < 192 else "val") / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 15).astype(np.uint8)).save(folder / f"{index}.png")


@pytest.mark.usefixtures("_images")
def test_vision(capsys):
    exec(script("vision", SIZE=32, FLOAT_EPOCHS=5, QAT_EPOCHS=1), {})
    print(output := capsys.readouterr().out)
    found = figures(output)
    assert found["float"] > 80
    assert min(found["tuned"], found["QAT"], found["the file"]) >= found["float"] - 3


def test_language(tmp_path, capsys):
    text = str(ROOT / "docs/design.md")
    exec(script("language", TEXT=text, LENGTH=64, BATCH=1, HELD_OUT=2, STEPS=3), names := {})
    print(output := capsys.readouterr().out)
    found = figures(output)
    assert found["float"] < found["rounded"] != found["trained"]
    tokens, scores = run_gguf(tmp_path / "model.gguf", "The model rounds its weights, and")
    assert error(scores, logits(names["model"].cpu(), torch.tensor([tokens]))[0, -1]) < 0.05


@pytest.mark.usefixtures("_images")
def test_several_gpus(tmp_path):
    saving = 'torch.save(model.state_dict(), os.environ["RANK"])'
    code = script("several-gpus", SIZE=32, BATCH=16, EPOCHS=6)
    (tmp_path / "train.py").write_text(f"{code}\n{saving}\n")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = subprocess.run(
        [*launch, "--local-addr=127.0.0.1", "train.py"],
        env=os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if torch.cuda.device_count() < 2 else {}),
        capture_output=True,
        text=True,
        timeout=900,
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert "qatsync:" not in done.stderr
    assert figures(done.stdout)["the file"] > 80
    first, second = (torch.load(rank, "cpu") for rank in "01")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
