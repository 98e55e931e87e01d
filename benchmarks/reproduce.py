"""Check that a refactor changes no result: record at one commit, and compare at another.

    PYTHONPATH=OLD_CHECKOUT/src python -m benchmarks.reproduce record results.pt
    python -m benchmarks.reproduce compare results.pt

Each case is a kind of model, a recipe and a target. Its results are the losses of a few steps, the
state dict after them, and the outputs of the model and of its file. They must match bit for bit.
"""

import argparse
import contextlib
import fnmatch
import itertools
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn

import qatsync
from qatsync import Activations, Recipe, Weights
from tests.models import KINDS, Kind, Residual, logits, step

RECIPES = {
    **{name: name for name in ("int8", "w4a8", "w4a4", "int4-weight-only")},
    "dynamic": Recipe(Weights(6, "tensor"), Activations(dynamic=True)),
    "wide": Recipe(Weights(3, "group", 16, learned=True), Activations(16)),
}
TARGETS = ("onnxruntime", "onnxruntime-vnni", "tensorrt")


class Gated(nn.Module):
    """The ops that the other models lack."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Sigmoid())
        self.side = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Hardswish(), nn.Conv2d(8, 8, 1))
        self.up = nn.Sequential(nn.Conv2d(16, 8, 1), nn.LeakyReLU(), nn.ConvTranspose2d(8, 2, 2, 2))

    def forward(self, x):
        x = self.stem(x)
        return self.up(torch.cat([x * self.gate(x), self.side(x) + x], dim=1))


def _images(batch, size):
    return (torch.randn(batch, 3, 8, 8),), {}


MODELS = {
    "residual": Kind(Residual, _images),
    "gated": Kind(Gated, _images),
    **{name: KINDS[name] for name in ("mobilenet_v2", "bert", "gpt2", "lstm", "encoder_layer")},
}


def results_of(kind, recipe, target, exports):
    torch.manual_seed(0)
    model, (args, kwargs) = kind.build(), kind.inputs(4, 1)
    qatsync.prepare(model, kwargs or args, recipe, target=target)
    results = {f"prepared {key}": value.clone() for key, value in model.state_dict().items()}
    with qatsync.calibrate(model):
        model(*args, **kwargs)
    losses = [step(model.train(), *args, **kwargs) for _ in range(2)]
    qatsync.freeze(model, ranges=False)
    losses += [step(model, *args, **kwargs) for _ in range(2)]
    results |= {"losses": torch.tensor(losses, dtype=torch.float64), **model.state_dict()}
    results["output"] = logits(model.eval()(*args, **kwargs)).detach()
    if exports:
        # TensorRT cannot take every recipe.
        refusals = [ValueError] if target == "tensorrt" else []
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(*refusals):
            path = qatsync.export(model, kwargs or args, Path(folder, "m.onnx"), dynamic_axes={})
            results["exported output"] = logits(qatsync.load(path)(*args, **kwargs))
    return results


def differences(actual, expected, exports):
    keys = [key for key in {**expected, **actual} if exports or key != "exported output"]
    return [
        key
        for key in keys
        if key not in actual or key not in expected or not torch.equal(actual[key], expected[key])
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("path")
    parser.add_argument("--cases", default="*", help="a glob over MODEL/RECIPE/TARGET")
    parser.add_argument("--no-export", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    recorded = torch.load(options.path) if options.action == "compare" else {}
    cases = fnmatch.filter(
        map("/".join, itertools.product(MODELS, RECIPES, TARGETS)), options.cases
    )
    changed = 0
    for case in cases:
        model, recipe, target = case.split("/")
        results = results_of(MODELS[model], RECIPES[recipe], target, not options.no_export)
        if options.action == "record":
            recorded[case] = results
        elif keys := differences(results, recorded[case], not options.no_export):
            changed += 1
            print(f"{case} differs in {len(keys)} results: {', '.join(keys[:4])}", flush=True)
    if options.action == "record":
        torch.save(recorded, options.path)
    print(f"{len(cases)} cases, {changed} changed")
    sys.exit(bool(changed or not cases))


if __name__ == "__main__":
    main()
