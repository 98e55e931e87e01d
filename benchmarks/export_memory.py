"""How much memory does export take beside the model, and how much does it keep?

    python benchmarks/export_memory.py [--model distilbert] [--recipe int8] [--dtype float32]

Both figures are resident memory above that just before the call, as multiples of the model's
weights. The weights are random. A tiny model is exported first, so that imports are not counted.
Needs Linux, and transformers or torchvision for their models.
"""

import argparse
import re
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch import nn

import qatsync


def mlp():
    layers = [each for _ in range(24) for each in (nn.Linear(2048, 2048), nn.LayerNorm(2048))]
    return nn.Sequential(*layers), torch.randn(2, 3, 2048)


def distilbert():
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    return DistilBertForSequenceClassification(DistilBertConfig()), torch.randint(999, (2, 8))


def resnet50():
    from torchvision.models import resnet50

    return resnet50(), torch.randn(2, 3, 32, 32)


MODELS = {build.__name__: build for build in (mlp, distilbert, resnet50)}


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def calibrated(model, example, recipe):
    qatsync.prepare(model.eval(), example, recipe)
    with qatsync.calibrate(model):
        model(example)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", choices=MODELS, default="distilbert")
    parser.add_argument("--recipe", default="int8")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    torch.manual_seed(0)
    model, example = MODELS[args.model]()
    model = calibrated(model, example, args.recipe).to(getattr(torch, args.dtype))
    weights = sum(parameter.nbytes for parameter in model.parameters())
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path, x = Path(folder, "model.onnx"), torch.randn(2, 4)
        qatsync.export(calibrated(nn.Linear(4, 4), x, args.recipe), x, path)
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
        before, start = resident("VmRSS"), time.process_time()
        qatsync.export(model, example, path)
        peak, kept = ((resident(field) - before) / weights for field in ("VmHWM", "VmRSS"))
        print(
            f"{args.model} {args.recipe} {args.dtype}: weights {weights / 1e6:.0f} MB, file "
            f"{path.stat().st_size / 1e6:.0f} MB, peak {peak:.2f}x, kept {kept:.2f}x, "
            f"{time.process_time() - start:.0f} CPU seconds"
        )


if __name__ == "__main__":
    main()
