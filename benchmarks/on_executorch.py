"""qatsync's .pte file against one from ExecuTorch's own quantizer, and against the ONNX file.

    python -m benchmarks.on_executorch MODEL ... [--data DIR]

With a folder of photos, one row also says how often each file has its model's top-1. Only ResNet-18
has trained weights. The others get random ones, which changes no kernel and no time.
"""

import argparse
import copy
import tempfile
import warnings
from pathlib import Path

import timm
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as stock
from executorch.backends.xnnpack.utils.configs import get_transform_passes
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from executorch.runtime import Runtime
from PIL import Image
from torch.optim.swa_utils import update_bn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchvision import models

import qatsync
from qatsync.exporters.executorch.timing import kernels
from qatsync.exporters.timing import take_turns
from tests.yolo.shapes import stay_offline


def yolo11n():
    stay_offline(Path(tempfile.gettempdir(), "qatsync-yolo"))
    from ultralytics import YOLO

    model = YOLO("yolo11n.yaml").model
    model.model[-1].export = True
    return model


MODELS = {
    "resnet18": (lambda: timm.create_model("resnet18.a1_in1k", pretrained=True), 224),
    "mobilenet_v2": (models.mobilenet_v2, 224),
    "mobilenet_v3": (models.mobilenet_v3_large, 224),
    "efficientnet_b0": (models.efficientnet_b0, 224),
    "vit": (lambda: timm.create_model("vit_tiny_patch16_224", depth=4), 224),
    "yolo11n": (yolo11n, 640),
}


def calibrated(model, images, target):
    model = qatsync.prepare(copy.deepcopy(model), images[:2], target=target)
    with qatsync.calibrate(model):
        model(images)
    return model


def by_executorch(model, images):
    """By XNNPACKQuantizer, with a scale for each channel."""
    config = stock.get_symmetric_quantization_config(is_per_channel=True)
    example = (images[:1],)
    model(*example)  # so that YOLO has its anchors
    graph = torch.export.export(model, example).module()
    graph = prepare_pt2e(graph, stock.XNNPACKQuantizer().set_global(config))
    graph(*example)
    program = torch.export.export(convert_pt2e(graph), example)
    edge = to_edge_transform_and_lower(program, get_transform_passes(), [XnnpackPartitioner()])
    return edge.to_executorch().buffer


def photos(folder):
    transform = models.ResNet18_Weights.DEFAULT.transforms()
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])


def agreement(model, path, images):
    file = qatsync.load(path)
    same = sum((file(x).argmax(1) == model(x).argmax(1)).sum() for x in images.split(16))
    return f"{same} of {len(images)}"


@torch.no_grad()
def row(name, data, folder):
    build, size = MODELS[name]
    torch.manual_seed(0)
    model, is_trained = build().eval(), name == "resnet18" and data is not None
    images = photos(data) if is_trained else torch.rand(2, 3, size, size)
    if not is_trained:
        update_bn([images], model)
    ours = calibrated(model, images[:32], "executorch")
    path, image = qatsync.export(ours, images[:1], folder / "model.pte"), [images[:1]]
    layers = [each.on_integers for each in kernels(path, image) if each.layer]
    count = len(list(qatsync.quantized_weights(ours)))
    theirs = by_executorch(model, images)
    programs = [Runtime.get().load_program(each) for each in (path.read_bytes(), theirs)]
    times = take_turns(
        [lambda p=p: p.load_method("forward").execute(image) for p in programs], 1, 1
    )
    cells = [name, f"{sum(layers)} of {count}", *(f"{each:.1f}" for each in times)]
    if not is_trained:
        return [*cells, "", ""]
    other = calibrated(model, images[:32], "onnxruntime")
    onnx = qatsync.export(other, images[:2], folder / "model.onnx")
    return [*cells, agreement(ours, path, images[32:]), agreement(other, onnx, images[32:])]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", choices=MODELS, metavar="MODEL")
    parser.add_argument("--data", type=Path)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    warnings.filterwarnings("always", "qatsync")
    torch.set_num_threads(1)
    _unsafe_reset_threadpool(1)
    print("| Model | Layers on int8 | ms | ms, ExecuTorch's quantizer | Same top-1 | In ONNX |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            print("|", " | ".join(row(name, options.data, Path(folder))), "|", flush=True)


if __name__ == "__main__":
    main()
