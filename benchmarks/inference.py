"""How fast are a vision model's files, beside float and what ONNX Runtime's own quantizer makes?

    python benchmarks/inference.py MODEL[,MODEL...] [int8] [tuned] [w4a4] [peer]

MODEL is yolo11n, thin_cnn, grouped_3d, the name of one of torchvision's, or timm/NAME.
"tuned" has the placement and the float layers that `tune` chooses. "peer" is `quantize_static` on
the float file, in the same formats. The weights are random. The files take turns on one thread.
"""

import argparse
import collections
import os
import tempfile
import warnings
from pathlib import Path

import timm
import torch
from onnxruntime import quantization
from torch import nn
from torchvision import models

import qatsync
from qatsync.algorithms.speed import for_speed
from qatsync.exporters.onnx.timing import measure


def _chain(kind, *layers):
    return nn.Sequential(*(nn.Sequential(kind(*sizes), nn.ReLU()) for sizes in layers))


_OPTIONS = {"input_names": ["x"], "dynamic_axes": {}}
# Models that are slower on integers throughout, with the sizes of their inputs.
_GROUPED = (3, 64, 3, 1, 1), (64, 128, 1), (128, 128, 3, 1, 1, 1, 32), (128, 64, 1)
AWKWARD = {
    "thin_cnn": (_chain(nn.Conv2d, *((n, 16, 3, 2, 1) for n in (3, 16, 16, 16, 16))), (320, 320)),
    "grouped_3d": (_chain(nn.Conv3d, *_GROUPED), (8, 28, 28)),
}


def build(name):
    """With batch norms that have seen data, or the signal would die out."""
    if name == "yolo11n":
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")
        from ultralytics.nn.tasks import DetectionModel

        model, size = DetectionModel("yolo11n.yaml", verbose=False), (640, 640)
        model.model[-1].export, model.model[-1].format = True, "onnx"
    elif name.startswith("timm/"):
        model, size = timm.create_model(name.removeprefix("timm/")), (224, 224)
    else:
        model, size = AWKWARD.get(name) or (models.get_model(name), (224, 224))
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
    images = torch.randn(2, 3, *size)
    model.train()(images)
    return model.eval(), images[:1]


class OneBatch(quantization.CalibrationDataReader):
    def __init__(self, image):
        self.batches = iter([{"x": image.numpy()}])

    def get_next(self):
        return next(self.batches, None)


def write_peer(float_path, path, image):
    folded = path.with_name("folded.onnx")
    quantization.quant_pre_process(float_path, folded, skip_symbolic_shape=True)
    options = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
    quantization.quantize_static(folded, path, OneBatch(image), per_channel=True, **options)


def write(model, image, variant, path):
    """Ranges have no bearing on speed, so those of the example will do."""
    recipe = "w4a4" if variant == "w4a4" else "int8"
    if variant == "tuned":
        recipe, _ = for_speed(qatsync.prepare(model, image)._qatsync.plan, float_if_faster=True)
        qatsync.unprepare(model)
    qatsync.prepare(model, image, recipe)
    if variant == "float":
        with qatsync.disabled(model):
            qatsync.export(model, image, path, **_OPTIONS)
    else:
        qatsync.export(model, image, path, **_OPTIONS)
    qatsync.unprepare(model)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", type=lambda names: names.split(","))
    parser.add_argument("variants", nargs="+", choices=["int8", "tuned", "w4a4", "peer"])
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_flush_denormal(True)  # random attention is full of them, and they are slow
    for name in args.models:
        print(name)
        compare(*build(name), args.variants)


def compare(model, image, variants):
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{name}.onnx") for name in ("float", *variants)}
        for name, path in paths.items():
            if name == "peer":
                write_peer(paths["float"], path, image)
            else:
                write(model, image, name, path)
        times, kernels = measure(list(paths.values()), {"x": image}, threads=1, seconds=2)
    for name, time, own in zip(paths, times, kernels, strict=True):
        totals = collections.Counter()
        for kernel in own:
            totals[kernel.name] += kernel.milliseconds
        longest = ", ".join(f"{kind} {ms:.1f}" for kind, ms in totals.most_common(8))
        print(f"{name}: {time:.2f} ms, speed-up {times[0] / time:.2f} ({longest})", flush=True)


if __name__ == "__main__":
    main()
