"""Pretrained models, each with batches to tune on, and a score on other data.

DATA holds imagenet-sample/CLASS/*, sst2/{train,dev}.tsv and wikitext-2/{valid,test}.txt.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.accuracy import diagnosis
from benchmarks.accuracy.common import DEVICE

NAMES = ("resnet18", "resnet50", "distilbert", "smollm2")
_TOKENS = 512


class Task(NamedTuple):
    model: nn.Module
    batches: list
    score: Callable  # of a model or a loaded file; returns a dict of figures


def load(name, data, batches=None, tests=None, sample=0):
    """``batches`` and ``tests`` limit the batches to tune on, and those to score on.

    Each ``sample`` has other data to tune on.
    """
    make = {"distilbert": _sentences, "smollm2": _text}.get(name, _photos)
    return make(diagnosis.MODELS[name], data, batches, tests, sample)


def _agreement(model, inputs, call):
    """Scores by the float model's outputs, which are taken before ``model`` is quantized."""
    with torch.no_grad():
        exact = torch.cat([call(model, each) for each in inputs])

    @torch.no_grad()
    def score(other):
        logits = torch.cat([call(other, each).to(DEVICE) for each in inputs])
        same = 100 * (logits.argmax(1) == exact.argmax(1)).float().mean().item()
        return logits, {"same_top1": same, "error": ((logits - exact).norm() / exact.norm()).item()}

    return exact, score


def _photos(repo, data, batches, tests, sample):
    """Batches of 16. By default 160 photos are tuned on, and the other 340 scored."""
    import timm
    from PIL import Image

    model = timm.create_model(f"hf_hub:{repo}", pretrained=True).to(DEVICE).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(data.glob("imagenet-sample/*/*"))
    order = torch.randperm(len(paths), generator=torch.Generator().manual_seed(sample))

    def read(numbers):
        return torch.stack([transform(Image.open(paths[n]).convert("RGB")) for n in numbers])

    parts, count = order.split(16), batches or 10
    inputs = [read(part).to(DEVICE) for part in parts[count:][:tests]]
    _, score = _agreement(model, inputs, lambda model, x: model(x))
    return Task(model, [read(part).to(DEVICE) for part in parts[:count]], lambda m: score(m)[1])


def _sentences(repo, data, batches, tests, sample):
    """Batches of 16 training sentences, by default 20. The score is on the dev split.

    ``train_error`` is that on the training split's last sentences of 12 or more words.
    """
    import transformers

    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained(repo, dtype=torch.float32).to(DEVICE).eval()
    tokenize = transformers.AutoTokenizer.from_pretrained(repo)

    def read(split):
        lines = (data / f"sst2/{split}.tsv").read_text(encoding="utf-8").splitlines()[1:]
        return [line.split("\t") for line in lines]

    def batched(rows):
        texts = [[text for text, _ in rows[n : n + 16]] for n in range(0, len(rows), 16)]
        tokens = [tokenize(part, padding=True, return_tensors="pt").to(DEVICE) for part in texts]
        return [{key: each[key] for key in ("input_ids", "attention_mask")} for each in tokens]

    def by_length(rows):  # so that little is padding
        return sorted(rows, key=lambda row: len(row[0]))

    dev = by_length(read("dev")[: tests and 16 * tests])
    labels = torch.tensor([int(label) for _, label in dev], device=DEVICE)
    train, count = read("train"), 16 * (batches or 20)
    others = by_length([row for row in train if len(row[0].split()) >= 12][-16 * (tests or 20) :])
    (exact, on_dev), (_, on_others) = (
        _agreement(model, batched(rows), lambda m, inputs: m(**inputs)["logits"])
        for rows in (dev, others)
    )

    def accuracy(logits):
        return 100 * (logits.argmax(1) == labels).float().mean().item()

    def score(other):
        logits, figures = on_dev(other)
        figures["train_error"] = on_others(other)[1]["error"]
        return {"float": accuracy(exact), "accuracy": accuracy(logits), **figures}

    return Task(model, batched(by_length(train[sample * count :][:count])), score)


def _text(repo, data, batches, tests, sample):
    """Batches of 512 tokens of the validation text, by default 64.

    Perplexity follows llama-perplexity: the second halves of the test text's first 16 chunks.
    """
    import transformers

    auto = transformers.AutoModelForCausalLM
    model = auto.from_pretrained(repo, dtype=torch.float32).to(DEVICE).eval()
    model.config.use_cache = False
    tokenize = transformers.AutoTokenizer.from_pretrained(repo)

    def chunks(split, count, spread):
        text = (data / f"wikitext-2/{split}.txt").read_text(encoding="utf-8")
        ids = tokenize(text[: None if spread else 8 * count * _TOKENS], verbose=False).input_ids
        step = len(ids) // count if spread else _TOKENS
        starts = (n * step + spread * sample * _TOKENS for n in range(count))
        return torch.tensor([ids[start:][:_TOKENS] for start in starts], device=DEVICE)

    @torch.no_grad()
    def perplexity(other, test):
        losses = [
            F.cross_entropy(
                other(input_ids=ids)["logits"][:, _TOKENS // 2 : -1].flatten(0, 1).to(DEVICE),
                ids[:, _TOKENS // 2 + 1 :].flatten(),
                reduction="sum",
            )
            for ids in test.split(4)
        ]
        return {"perplexity": math.exp(sum(losses) / test[:, _TOKENS // 2 + 1 :].numel())}

    tuning = [{"input_ids": ids[None]} for ids in chunks("valid", batches or 64, True)]
    return Task(
        model, tuning, functools.partial(perplexity, test=chunks("test", tests or 16, False))
    )
