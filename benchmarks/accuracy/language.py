"""SmolLM2-135M with int4 weights: trained on WikiText-2 valid, perplexity on test.

    python -m benchmarks.accuracy.language wikitext-2 --tool qatsync torchao --export

The float model is fine-tuned first, and "rounded" is that model in the tool's format. With
`--loss teacher`, QAT starts there and distils from it: the same steps would leave the float model
as it is. With `--loss labels`, QAT takes the place of the fine-tuning, with the same settings.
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
from benchmarks.accuracy.common import DEVICE, combinations, exported, say, train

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
    tokens = tokenizer((args.data / name).read_text(), verbose=False).input_ids
    return torch.tensor(tokens, device=DEVICE)


def trained(model, text, args, epochs, lr, seed, teacher=None):
    """On windows that start anywhere in the text."""
    windows = text.unfold(0, args.length, 1)

    def loss_of(starts):
        logits = model(tokens := windows[starts])
        if teacher is None:
            return cross_entropy(logits, tokens)
        with torch.no_grad():
            taught = teacher(tokens)
        return qatsync.distillation_loss(logits, taught)

    shape = int(epochs * len(text) / args.length / args.batch_size), args.batch_size
    starts = torch.randint(len(windows), shape, generator=torch.Generator().manual_seed(seed))
    return train(model, loss_of, starts.to(DEVICE), lr)


def run(args):
    text = read(args, "valid.txt")
    text, test = (
        text.split(len(text) * 9 // 10) if args.held_out else (text, read(args, "test.txt"))
    )
    test = test.unfold(0, args.length, args.length)
    start = Logits(transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="float32"))
    start, example, to_export = start.to(DEVICE), test[:2, :16], None
    tuned = trained(copy.deepcopy(start), text, args, args.float_epochs, args.float_lr, 0)
    say(float=(best := perplexity(tuned, test)))
    rounded = {
        tool: perplexity(TOOLS[tool](copy.deepcopy(tuned), example).eval(), test)
        for tool in args.tool
    }
    for case in combinations(args, "tool", "loss", "epochs", "lr", "seed"):
        tool, loss, epochs, lr, seed = case.values()
        model = TOOLS[tool](copy.deepcopy(tuned if loss == "teacher" else start), example)
        if loss == "teacher":
            trained(model, text, args, epochs, lr, seed + 1, tuned)
        else:
            trained(model, text, args, args.float_epochs, args.float_lr, seed)
        qat = perplexity(model, test)
        won_back = (rounded[tool] - qat) / (rounded[tool] - best)
        say(**case, rounded=rounded[tool], qat=qat, won_back=won_back)
        to_export = to_export or (args.export and tool == "qatsync" and (case, model))
    if to_export:
        torch.cuda.empty_cache()
        onnx, size = exported(to_export[1], example)
        say(**to_export[0], exported=perplexity(onnx, test.cpu()), mb=size)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds valid.txt and test.txt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--float-lr", type=float, default=1e-4)
    parser.add_argument("--float-epochs", type=float, default=2)
    parser.add_argument("--tool", nargs="*", default=["qatsync"], choices=TOOLS)
    parser.add_argument("--loss", nargs="+", default=["teacher"], choices=["teacher", "labels"])
    parser.add_argument("--lr", nargs="+", type=float, default=[3e-4])
    parser.add_argument("--epochs", nargs="+", type=float, default=[3])
    parser.add_argument("--seed", nargs="+", type=int, default=[0])
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--held-out", action="store_true", help="test on the end of valid.txt")
    parser.add_argument("--export", action="store_true", help="also test qatsync's first ONNX file")
    torch.set_float32_matmul_precision("high")
    run(parser.parse_args())


if __name__ == "__main__":
    main()
