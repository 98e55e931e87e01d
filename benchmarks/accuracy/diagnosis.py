"""What the check for ruinous ranges adds to calibrate and export, in CPU time.

    python -m benchmarks.accuracy.diagnosis DATA resnet18 resnet50 vit distilbert smollm2 --export

DATA holds imagenet-sample/CLASS/*, sst2/dev.tsv and wikitext-2/{valid,test}.txt.
"""

import argparse
import math
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

import qatsync
from qatsync._examples import as_call
from qatsync.algorithms import diagnosis

MODELS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "vit": "google/vit-base-patch16-224",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
BATCH, TOKENS = 8, 128


def load(name, data, batches):
    """A pretrained model, and so many batches of real data for it."""
    import timm
    import transformers

    repo, count = MODELS[name], batches * BATCH
    if name == "smollm2":
        model = transformers.AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32)
        model.config.use_cache = False
        return model, [{"input_ids": chunk[None]} for chunk in _chunks(data, "valid", batches)]
    if name == "distilbert":
        tokenize = transformers.AutoTokenizer.from_pretrained(repo)
        lines = (data / "sst2/dev.tsv").read_text(encoding="utf-8").splitlines()[1:]
        texts = [max(line.split("\t"), key=len) for line in lines]
        parts = [texts[start : start + BATCH] for start in range(0, count, BATCH)]
        model = transformers.AutoModelForSequenceClassification.from_pretrained(repo)
        return model, [dict(tokenize(part, padding=True, return_tensors="pt")) for part in parts]
    if name == "vit":
        model = transformers.AutoModelForImageClassification.from_pretrained(repo)
        return model, _photos(data, count, mean=[0.5] * 3, std=[0.5] * 3)
    return timm.create_model(f"hf_hub:{repo}", pretrained=True).eval(), _photos(data, count)


def _photos(data, count, **normalization):
    import timm
    from PIL import Image

    transform = timm.data.create_transform(224, **normalization)
    paths = sorted(data.glob("imagenet-sample/*/*"))
    chosen = paths[:: len(paths) // count][:count]
    return torch.stack([transform(Image.open(path).convert("RGB")) for path in chosen]).split(BATCH)


def _chunks(data, split, count):
    import transformers

    tokenize = transformers.AutoTokenizer.from_pretrained(MODELS["smollm2"])
    text = (data / f"wikitext-2/{split}.txt").read_text(encoding="utf-8")[: 8 * count * TOKENS]
    return tokenize(text, return_tensors="pt").input_ids[0, : count * TOKENS].view(count, TOKENS)


@torch.no_grad()
def perplexity(model, data):
    ids = _chunks(data, "test", 6).view(3, -1)
    return math.exp(model(input_ids=ids, labels=ids).loss)


def calibrate(model, batches):
    with qatsync.calibrate(model):
        for args, kwargs in map(as_call, batches):
            model(*args, **kwargs)


@contextmanager
def _timed(label):
    """Prints the time of the block, and how much of it went to the check."""
    check, spent = diagnosis._note, []

    def timed_check(*args):
        start = time.process_time()
        note = check(*args)
        spent.append(time.process_time() - start)
        return note

    start = time.process_time()
    with mock.patch.object(diagnosis, "_note", timed_check):
        yield
    total = time.process_time() - start
    print(f"{label}: {total - sum(spent):.2f} s without the check, {total:.2f} s with", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--batches", type=int, default=8)
    parser.add_argument("--export", action="store_true")
    args = parser.parse_args()
    for name in args.models:
        model, batches = load(name, args.data, args.batches)
        qatsync.prepare(model, batches[0])
        with _timed(f"{name}, calibrate"):
            calibrate(model, batches)
        if args.export:
            with tempfile.TemporaryDirectory() as folder, _timed(f"{name}, export"):
                qatsync.export(model, batches[0], Path(folder, "model.onnx"))


if __name__ == "__main__":
    main()
