import functools
import json
import os
import shutil
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors, trainers

import qatsync

ROOT = Path(__file__).parents[2]
VOCABULARY = 448
IDS = torch.randint(3, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
EXAMPLE = {"input_ids": IDS}
TEXT = (
    "Rounding a weight to 4 bits isn't free: 12345 codes move, and the model's loss grows.\n"
    "We'll train it for 1000 steps,  then ship the same codes.\n\nÜber naïve CamelCase 量子!"
)
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
}


def tiny_config(kind, **settings):
    sizes = {k: v for k, v in _SIZES.items() if (kind, k) != ("falcon", "head_dim")}
    return transformers.AutoConfig.for_model(kind, **sizes | settings)


def tiny(kind="llama", dtype=torch.float32, **settings):
    """With norms and biases that are not 1 and 0, so that losing one shows."""
    torch.manual_seed(0)
    config = tiny_config(kind, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def prepared(recipe, target, kind="llama", **settings):
    return qatsync.prepare(tiny(kind, **settings), EXAMPLE, recipe, target=target)


def train(model, steps=2, lr=1e-2):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr)
    for _ in range(steps):
        model.train()(input_ids=IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


@torch.no_grad()
def logits(model, ids=IDS):
    return model.eval()(input_ids=ids).logits


def error(got, expected):
    return ((got - expected).float().norm() / expected.float().norm()).item()


def _trained_bpe(splitter, special, **options):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(special_tokens=special, show_progress=False, **options)
    backend.train_from_iterator([TEXT], trainer)
    return backend


@functools.cache
def byte_level_tokenizer(split=None, bos=False):
    """``split`` is a regular expression, or "digits"."""
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split in (None, "digits"))]
    if split == "digits":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    elif split:
        steps.insert(0, pre_tokenizers.Split(Regex(split), "isolated"))
    backend = _trained_bpe(
        pre_tokenizers.Sequence(steps),
        ["<s>", "</s>"],
        vocab_size=VOCABULARY - 8,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    if bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>"
    )


def sentencepiece_tokenizer(cls):
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = _trained_bpe(pre_tokenizers.Metaspace(), special, vocab_size=380)
    bpe = json.loads(backend.to_str())["model"]
    names = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    return cls(vocab=bpe["vocab"], merges=[tuple(pair) for pair in bpe["merges"]], **names)


def llama_cpp(program, *arguments):
    places = os.pathsep.join([str(ROOT / ".llama/bin"), os.environ["PATH"]])
    if (found := shutil.which(program, path=places)) is None:
        reason = f"{program} is missing; .ci/run shows how to install llama.cpp"
        warnings.warn(reason, stacklevel=2)
        pytest.skip(reason)
    command = [found, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


def run_gguf(path, text=TEXT):
    """The tokens that llama.cpp makes of the text, and its logits for the next."""
    folder = path.parent / "logits"
    options = ["-t", 1, "-c", 256, "--no-warmup", "--no-escape", "--save-logits"]
    llama_cpp("llama-debug", "-m", path, "-p", text, *options, "--logits-output-dir", folder)
    tokens = np.fromfile(folder / f"llamacpp-{path.stem}-tokens.bin", np.int32)
    scores = np.fromfile(folder / f"llamacpp-{path.stem}.bin", np.float32)
    return tokens.tolist(), torch.from_numpy(scores)
