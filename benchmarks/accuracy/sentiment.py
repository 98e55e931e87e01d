"""DistilBERT on SST-2 in int8, distilled from the float model, with accuracy on the dev split.

python -m benchmarks.accuracy.sentiment sst2 --tool qatsync torchao --seed 0 1 2
"""

import argparse
import copy
from pathlib import Path

import torch
import transformers

import qatsync
from benchmarks.accuracy.common import DEVICE, combinations, exported, say, shuffled, train

LENGTH = 64  # tokens; the longest dev sentence has 55


def read(args, name):
    pairs = [line.split("\t") for line in (args.data / name).read_text().splitlines()[1:]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    options = {"padding": "max_length", "truncation": True, "max_length": LENGTH}
    tokens = tokenizer([text for text, _ in pairs], return_tensors="pt", **options).to(DEVICE)
    labels = torch.tensor([int(label) for _, label in pairs], device=DEVICE)
    return {key: tokens[key] for key in ("input_ids", "attention_mask")}, labels


def pick(inputs, samples):
    return {key: value[samples] for key, value in inputs.items()}


@torch.no_grad()
def accuracy(model, inputs, labels):
    parts = torch.arange(len(labels), device=DEVICE).split(64)
    logits = torch.cat([model(**pick(inputs, part))["logits"] for part in parts])
    return 100 * (logits.argmax(1) == labels).float().mean().item()


def ours(model, batches):
    qatsync.prepare(model, batches[0])
    with qatsync.calibrate(model, "mse"):
        for batch in batches:
            model(**batch)
    qatsync.freeze(model)
    return model


def torchao(model, batches):
    """Its activations have a dynamic range for each token, which is the easier job."""
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig as Config
    from torchao.quantization.qat import QATConfig

    inputs = Config(torch.int8, "per_token", is_symmetric=False)
    weights = Config(torch.int8, "per_channel")
    quantize_(model, QATConfig(activation_config=inputs, weight_config=weights, step="prepare"))
    return model


def distilled(model, teacher, batches, lr):
    def loss_of(batch):
        with torch.no_grad():
            taught = teacher(**batch).logits
        # In eval mode, since dropout would add far more noise than rounding does.
        return qatsync.distillation_loss(model.eval()(**batch).logits, taught, 2.0)

    return train(model, loss_of, batches, lr)


def run(args):
    (inputs, labels), dev = read(args, "train.tsv"), read(args, "dev.tsv")
    auto = transformers.AutoModelForSequenceClassification
    teacher = auto.from_pretrained(args.model, dtype="float32").to(DEVICE).eval()
    for case in combinations(args, "tool", "seed"):
        batches = [pick(inputs, s) for s in shuffled(len(labels), 64, args.steps, case["seed"])]
        ready = ours if case["tool"] == "qatsync" else torchao
        model = ready(copy.deepcopy(teacher), batches[:8])
        result = {"float": accuracy(teacher, *dev), "before": accuracy(model.eval(), *dev)}
        result["qat"] = accuracy(distilled(model, teacher, batches, args.lr), *dev)
        if ready is ours:
            onnx, result["mb"] = exported(model, pick(inputs, slice(2)))
            result["exported"] = accuracy(onnx, *dev)
        say(**case, **result)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds train.tsv and dev.tsv")
    parser.add_argument(
        "--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    parser.add_argument("--tool", nargs="+", default=["qatsync"], choices=["qatsync", "torchao"])
    parser.add_argument("--seed", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--lr", type=float, default=5e-6)
    run(parser.parse_args())


if __name__ == "__main__":
    main()
