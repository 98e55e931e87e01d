"""SmolLM2-135M with int4 weights: trained on WikiText-2 valid, perplexity on test.

    python -m benchmarks.accuracy.language wikitext-2 --tools qatsync torchao --export

Every model starts from the pretrained weights and takes the same steps. "Rounded" is the
fine-tuned float model, rounded to nearest in the tool's format.
"""

import argparse
import copy
import math
from pathlib import Path

import torch
import transformers
from torch import nn
from torch.nn import functional as F

import qatsync
from benchmarks.accuracy.common import DEVICE, exported, say, shuffled, train

LEARNED = qatsync.Recipe(qatsync.Weights(4, "group", learned=True), None)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(input_ids=tokens, use_cache=False).logits


def ours(recipe):
    def ready(model, example):
        qatsync.prepare(model, example, recipe)
        with qatsync.calibrate(model):
            model(example)
        return model

    return ready


def torchao(model, example):
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    weights = IntxFakeQuantizeConfig(torch.int4, group_size=32)
    quantize_(model, QATConfig(weight_config=weights, step="prepare"))
    return model


TOOLS = {
    "qatsync": ours("int4-weight-only"),
    "learned": ours(LEARNED),
    "torchao": torchao,
}


def cross_entropy(logits, tokens):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


@torch.no_grad()
def perplexity(model, rows):
    total = sum(cross_entropy(model(part), part).item() * len(part) for part in rows.split(4))
    return math.exp(total / len(rows))


def read(args, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer((args.data / name).read_text(), verbose=False).input_ids)
    return tokens.unfold(0, args.length, args.length).to(DEVICE)


def fine_tuned(model, rows, args, teacher=None):
    def loss_of(samples):
        logits = model(tokens := rows[samples])
        if teacher is None:
            return cross_entropy(logits, tokens)
        with torch.no_grad():
            taught = teacher(tokens)
        return qatsync.distillation_loss(logits, taught)

    steps = int(args.epochs * len(rows) / args.batch_size)
    batches = shuffled(len(rows), args.batch_size, steps, args.seed)
    return train(model, loss_of, batches, args.lr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds valid.txt and test.txt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tools", nargs="*", default=["qatsync", "torchao"], choices=TOOLS)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--epochs", type=float, default=2)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--distill", action="store_true", help="from the fine-tuned float model")
    parser.add_argument("--tune", action="store_true", help="test on the last tenth of valid.txt")
    parser.add_argument("--export", action="store_true", help="also test qatsync's ONNX file")
    args = parser.parse_args()
    torch.set_float32_matmul_precision("high")
    rows = read(args, "valid.txt")
    rows, test = rows.split(len(rows) * 9 // 10) if args.tune else (rows, read(args, "test.txt"))
    start = Logits(transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="float32"))
    start, example = start.to(DEVICE), rows[:2, :16]
    tuned = fine_tuned(copy.deepcopy(start), rows, args)
    best = perplexity(tuned, test)
    for tool in args.tools:
        nearest = TOOLS["torchao" if tool == "torchao" else "qatsync"](
            copy.deepcopy(tuned), example
        )
        rounded = perplexity(nearest.eval(), test)
        del nearest
        model = TOOLS[tool](copy.deepcopy(start), example)
        qat = perplexity(fine_tuned(model, rows, args, tuned if args.distill else None), test)
        settings = {"tool": tool, "seed": args.seed, "lr": args.lr, "distill": args.distill}
        won = round((rounded - qat) / (rounded - best), 3)
        say(**settings, float=best, rounded=rounded, qat=qat, won_back=won)
        if args.export and tool != "torchao":
            onnx, size = exported(model, example)
            say(**settings, exported=perplexity(onnx, test), megabytes=size)


if __name__ == "__main__":
    main()
