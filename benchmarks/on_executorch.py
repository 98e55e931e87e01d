"""qatsync's .pte file against one from ExecuTorch's own quantizer, and against the ONNX file.

    python -m benchmarks.on_executorch MODEL ... --data DIR [--yolo WEIGHTS] [--tune]

The classifiers are timm's, pretrained, and DIR has photos for them. The weights of yolo11n come
from benchmarks/yolo.py. It gets its generated shapes, tiled to 640 pixels, and its top-1 is the
class of each box in which the model has some confidence.
"""

import argparse
import copy
import tempfile
import warnings
from pathlib import Path

import numpy as np
import timm
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as stock
from executorch.backends.xnnpack.utils.configs import get_transform_passes
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from executorch.runtime import Runtime
from PIL import Image
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchvision.utils import make_grid

import qatsync
from qatsync.exporters.executorch import passes
from qatsync.exporters.executorch.timing import kernels
from qatsync.exporters.timing import take_turns
from tests.yolo import shapes

CLASSIFIERS = {
    "resnet18": "resnet18.a1_in1k",
    "mobilenet_v2": "mobilenetv2_100.ra_in1k",
    "mobilenet_v3": "mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
    "vit": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}
CALIBRATING, COMPARED, BATCH = 32, 256, 4
CONFIDENT = 0.05


def classifier(name, folder):
    """The model, its recipe, the images to calibrate on, and those to compare on."""
    model = timm.create_model(CLASSIFIERS[name], pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    chosen = np.random.default_rng(0).permutation(paths)[: CALIBRATING + COMPARED]
    images = torch.stack([transform(Image.open(path).convert("RGB")) for path in chosen])
    return model, "int8", images[:CALIBRATING], images[CALIBRATING:]


def detector(weights):
    shapes.stay_offline(Path(tempfile.gettempdir(), "qatsync-yolo"))
    from ultralytics import YOLO

    from examples.with_ultralytics import RECIPE

    model, rng = YOLO(weights).model.eval(), np.random.default_rng(1)
    model.model[-1].export = True
    tiles = np.stack([shapes.draw(rng, 64)[0] for _ in range(800)])
    tiles = torch.from_numpy(tiles).movedim(3, 1) / 255
    images = torch.stack([make_grid(each, nrow=10, padding=0) for each in tiles.split(100)])
    return model, RECIPE, images[:4], images[4:]


def calibrated(model, recipe, images, target, tunes):
    model = qatsync.prepare(copy.deepcopy(model), images[:2], recipe, target=target)
    if tunes:
        qatsync.tune(model, images.split(BATCH), progress=False)
        return model
    with qatsync.calibrate(model):
        model(images)
    return model


def by_executorch(model, image):
    """By XNNPACKQuantizer, with a scale for each channel."""
    config = stock.get_symmetric_quantization_config(is_per_channel=True)
    model(image)  # so that YOLO has its anchors
    graph = torch.export.export(model, (image,)).module()
    graph = prepare_pt2e(graph, stock.XNNPACKQuantizer().set_global(config))
    graph(image)
    program = torch.export.export(convert_pt2e(graph), (image,))
    with passes.only_with_work():  # the same file, sooner
        edge = to_edge_transform_and_lower(program, get_transform_passes(), [XnnpackPartitioner()])
    return edge.to_executorch().buffer


def scores(model, images):
    """A row for each image, or for each box."""
    output = torch.cat([model(x) for x in images.split(BATCH)])
    return output if output.dim() == 2 else output[:, 4:].mT.flatten(0, 1)


def agreement(file, expected, is_detector):
    counted = expected.amax(1) > (CONFIDENT if is_detector else -torch.inf)
    same = (file.argmax(1) == expected.argmax(1))[counted]
    return f"{same.sum()} of {len(same)}"


@torch.no_grad()
def row(name, options, folder):
    is_detector = name == "yolo11n"
    made = detector(options.yolo) if is_detector else classifier(name, options.data)
    model, recipe, calibrating, compared = made
    image, in_float = compared[:1], scores(model, compared)
    ours, theirs, onnx = (folder / f"{name}{end}" for end in (".pte", "-stock.pte", ".onnx"))
    with_model, with_float = [], []
    for target, path in ("executorch", ours), ("onnxruntime", onnx):
        prepared = calibrated(model, recipe, calibrating, target, options.tune)
        qatsync.export(prepared, compared[: 1 if path is ours else BATCH], path, dynamic_axes={})
        file = scores(qatsync.load(path), compared)
        with_model.append(agreement(file, scores(prepared, compared), is_detector))
        with_float.append(agreement(file, in_float, is_detector))
    layers = [each.on_integers for each in kernels(ours, [image]) if each.layer]
    count = sum(isinstance(each, torch.nn.Conv2d | torch.nn.Linear) for each in model.modules())
    if not theirs.exists():
        theirs.write_bytes(by_executorch(model, image))
    programs = [Runtime.get().load_program(each.read_bytes()) for each in (ours, theirs)]
    methods = [each.load_method("forward") for each in programs]
    times = take_turns([lambda m=m: m.execute([image]) for m in methods], 1, 1)
    cells = f"{sum(layers)} of {count}", *(f"{each:.2f}" for each in times)
    return [name, *cells, *with_model, *with_float]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", choices=[*CLASSIFIERS, "yolo11n"], metavar="MODEL")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--yolo", type=Path, metavar="WEIGHTS")
    parser.add_argument("--tune", action="store_true", help="in place of calibrating")
    parser.add_argument("--keep", type=Path, help="for the files; ExecuTorch's are made only once")
    options = parser.parse_args()
    for name in options.models:
        if vars(options)[needed := "yolo" if name == "yolo11n" else "data"] is None:
            parser.error(f"{name} needs --{needed}")
    warnings.simplefilter("ignore")
    warnings.filterwarnings("always", "qatsync")
    torch.set_num_threads(1)
    _unsafe_reset_threadpool(1)
    print(
        "| Model | Layers on int8 | ms | ms, ExecuTorch's quantizer "
        "| Top-1 as the prepared model | In ONNX | Top-1 as float | In ONNX |"
    )
    print("|---|" + "--:|" * 7)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name in options.models:
            print("|", " | ".join(row(name, options, folder)), "|", flush=True)


if __name__ == "__main__":
    main()
