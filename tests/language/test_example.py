import runpy
import sys

import pytest
import torch
import transformers

from tests.language.helpers import ROOT, TEXT, byte_level_tokenizer, error, logits, run_gguf, tiny


@pytest.mark.filterwarnings("error:qatsync")
def test_the_example_ships_both_files(tmp_path, monkeypatch):
    for part in tiny(), byte_level_tokenizer():
        part.save_pretrained(tmp_path / "float")
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example", "text.txt", "--model", "float", "--steps", "3"])
    trained = runpy.run_path(str(ROOT / "examples/language_model.py"))["model"].cpu()
    tokens, scores = run_gguf(tmp_path / "runs/language/model-q4_0.gguf")
    assert error(scores, logits(trained, torch.tensor([tokens]))[0, -1]) < 0.03
    shipped = transformers.AutoModelForCausalLM.from_pretrained("runs/language/model-w4a16")
    assert 0.02 < error(logits(shipped), logits(tiny())) < 0.5
