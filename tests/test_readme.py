"""The README's commands, code and table. distributed/test_examples.py runs its block for DDP."""

import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

import qatsync
from tests.language.helpers import EXAMPLE, byte_level_tokenizer, error, logits, run_gguf, tiny
from tests.language.helpers import train as train_on_text
from tests.test_docs import ROOT, blocks

README = ROOT / "README.md"
COLUMNS = ["int8", "w4a8", "w4a4", "w4a16", "w8a8", "fp8", "nvfp4"]


def test_ci_runs_the_test_command():
    (command,) = re.findall(r"^python3 .*pytest.*", README.read_text(), re.MULTILINE)
    assert command in (ROOT / ".ci/run").read_text().splitlines()


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 4, 1))


def test_the_vision_model_ships(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = convolutions(), torch.randn(10, 3, 8, 8)

    def train(model):
        model(x).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.01).step()

    names = {"model": model, "example": x[:2], "some_inputs": x.split(2), "train": train}
    exec(blocks(README, "py")[0], names | {"qatsync": qatsync})
    assert error(qatsync.load("model.onnx")(x), model.eval()(x)) < 0.01


def test_the_language_model_ships(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"qatsync": qatsync, "get_peft_model": get_peft_model, "LoraConfig": LoraConfig}
    names |= {"model": tiny(), "example": EXAMPLE, "tokenizer": byte_level_tokenizer()}
    names["train"] = train_on_text
    exec(blocks(README, "py")[1], names)
    tokens, scores = run_gguf(tmp_path / "model.gguf")
    assert error(scores, logits(names["model"], torch.tensor([tokens]))[0, -1]) < 0.03


@pytest.mark.filterwarnings("error:qatsync")
@pytest.mark.parametrize("recipe", ["w4a16", "w8a8"])
def test_the_recipes_of_language_models_run_on_onnx_runtime(recipe, tmp_path):
    x = torch.randn(4, 32)
    model = qatsync.prepare(nn.Linear(32, 32).eval(), x, recipe)
    file = qatsync.load(qatsync.export(model, x, tmp_path / "model.onnx", dynamic_axes={}))
    assert error(file(x), model(x)) < 1e-4


@pytest.mark.filterwarnings("error:qatsync. export will refuse")
@pytest.mark.parametrize("target", ["onnxruntime", "executorch", "tensorrt", "llama.cpp", "vllm"])
def test_the_table_has_dashes_just_where_prepare_refuses(target):
    (row,) = re.findall(rf"^\| \[`{target}`\]\S* \| (.*) \|$", README.read_text(), re.MULTILINE)

    def is_taken(recipe):
        if target in ("llama.cpp", "vllm"):
            model, example = tiny(), EXAMPLE
        else:
            model, example = nn.Sequential(*(nn.Linear(32, 32) for _ in "abc")), torch.randn(2, 32)
        try:
            qatsync.prepare(model, example, recipe, target=target)
        except (ValueError, UserWarning):
            return False
        return True

    assert [cell != "\N{EN DASH}" for cell in row.split(" | ")] == list(map(is_taken, COLUMNS))
