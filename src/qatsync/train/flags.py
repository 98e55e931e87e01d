"""The flags of ``qatsync train``. A flag that was not typed stays out of the namespace."""

import argparse
import functools
import math
from collections.abc import Callable
from typing import Any

from qatsync.algorithms.calibration import METHODS
from qatsync.formats.recipe import RECIPES
from qatsync.train.settings import Settings

QBACKENDS = {
    "qnnpack": "onnxruntime-vnni",
    "onednn": "onnxruntime-vnni",
    "fbgemm": "onnxruntime",
    "x86": "onnxruntime",
}
INTERPOLATIONS = ("nearest", "nearest-exact", "bilinear", "bicubic", "box", "hamming", "lanczos")
AUGMENTATIONS = ("resized-crop", "pad-crop-flip", "pad-crop", "none")
CROP_MODES = ("center", "squash", "border")


def _number(kind: type, wanted: str, accept: Callable[[float], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and accept(value)):
            raise argparse.ArgumentTypeError(f"expected {wanted}, got {text!r}")
        return value

    return parse


count = _number(int, "a whole number, 0 or more", lambda value: 0 <= value < 2**63)
size = _number(int, "a whole number, 1 or more", lambda value: 1 <= value < 2**63)
real = _number(float, "a number", lambda value: True)
# Beyond this, an optimizer's step overflows float32 and raises.
LARGEST = 1e36
amount = _number(float, "a number, 0 or more, up to 1e36", lambda value: 0 <= value <= LARGEST)
positive = _number(float, "a number above 0", lambda value: value > 0)
share = _number(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)
seconds = _number(float, "a number above 0, up to 1e9", lambda value: 0 < value <= 1e9)
switch = argparse.BooleanOptionalAction


def _group(parser: argparse.ArgumentParser, title: str) -> Callable[..., None]:
    group = parser.add_argument_group(title)

    def add(names: str, kind: Any, text: str, **options: Any) -> None:
        """``kind`` is a parser of values, a tuple of choices, ``bool`` or ``switch``."""
        if kind is bool or kind is switch:
            options["action"] = "store_true" if kind is bool else kind
        elif isinstance(kind, tuple):
            options.update(choices=kind, type=str.lower)
        else:
            options = {"type": kind, "metavar": "N" if kind in (count, size) else "X", **options}
        action = group.add_argument(*names.split(), default=argparse.SUPPRESS, **options)
        default = getattr(Settings, action.dest, None)
        shown = default not in (None, "") and not isinstance(default, bool)
        action.help = f"{text} (default: {default})" if shown else text

    return add


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--data-path DIR] [--model NAME] [--weights NAME|FILE] [options]"
    parser.epilog = (
        "Without --data-path it runs a small job on scikit-learn's digits. A recipe below 8 bits "
        "has other defaults: AdamW on a cosine, distillation, nothing frozen, and re-estimation."
    )
    _model(_group(parser, "model"))
    _data(_group(parser, "data"))
    _quantization(_group(parser, "quantization"))
    _optimization(_group(parser, "optimization"))
    _float_epochs(_group(parser, "float epochs, run before calibration"))
    _hardware(_group(parser, "workers and speed"))
    _output(_group(parser, "output"))
    _compatibility(_group(parser, "accepted for torchvision's command lines"))


def check_stored(values: dict[str, Any], where: str) -> None:
    """Hold values from a file to the rules of the flags that have their names."""
    for name, value in values.items():
        if value is None or (action := _actions().get(name)) is None or action.type is None:
            continue
        items = value if isinstance(value, list | tuple) else [value]
        length = 3 if action.nargs == 3 else 2 if items is value else 1  # two: height and width
        try:
            for item in items:
                action.type(str(item))
        except argparse.ArgumentTypeError as error:
            raise ValueError(f"{where}.{name}: {error}") from error
        if len(items) != length or (action.choices and value not in action.choices):
            raise ValueError(f"{where}.{name} cannot be {value!r}")


@functools.cache
def _actions() -> dict[str, Any]:
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    return {action.dest: action for action in parser._actions}


def _model(add: Callable[..., None]) -> None:
    add("--model", str, "from torchvision, timm/NAME, or package.module:factory", metavar="NAME")
    add("--weights", str, "a name such as DEFAULT, or a .pth or .safetensors file", metavar="W")


def _data(add: Callable[..., None]) -> None:
    add("--data-path", str, "holds train/CLASS/ and val/CLASS/ (or valid, test)", metavar="DIR")
    add("--holdout", count, "validate on N of the training images, which are not trained on")
    add("--cache-dataset", switch, "decode once, keep in memory, and augment on the device")
    add("-j --workers", count, "decoding processes per worker, at most its cores")
    add("--augment", AUGMENTATIONS, "resized-crop is for photos, pad-crop-flip for small images")
    add("--random-erase", share, "chance of blanking a patch of a training image")
    add("--image-size", size, "sets the next three together")
    add("--train-crop-size", size, "training input size (default: the model's, or 224)")
    add("--val-resize-size", size, "short side before the crop (default: the model's, or 256)")
    add("--val-crop-size", size, "evaluation input size (default: the model's, or 224)")
    add("--crop-mode", CROP_MODES, "as in timm (default: the model's, or center)")
    add("--interpolation", INTERPOLATIONS, "(default: the model's, or bilinear)")
    add("--mean", real, "RGB means (default: the model's, or ImageNet's)", nargs=3)
    add("--std", positive, "RGB deviations (default: the model's, or ImageNet's)", nargs=3)


def _quantization(add: Callable[..., None]) -> None:
    add("--recipe", str, f"{', '.join(RECIPES)}, or a JSON file", metavar="NAME|FILE")
    add("--target", str, "onnxruntime, onnxruntime-vnni, tensorrt or executorch", metavar="NAME")
    add("--tune", switch, "qatsync.tune before QAT (default: if the float model is trained)")
    add("--float-if-faster", switch, "tuning keeps slow integer layers in float (default: on)")
    add("--calibration", METHODS, "calibrate this way, and do not tune")
    add("--num-calibration-batches", size, "training batches to tune or calibrate on")
    add("--num-observer-update-epochs", count, "epochs before ranges freeze")
    add("--num-batch-norm-update-epochs", count, "epochs before batch norm freezes")
    add("--distill", share, "share of the QAT loss that comes from the float model's outputs")
    add("--distill-temperature", positive, "softens both models' outputs for --distill")
    add("--reestimate-batches", count, "batches to measure batch norm on again, at the end")
    add("--post-training-quantize", bool, "calibrate and export, without QAT")
    add("--test-only", bool, "evaluate, and write nothing")


def _optimization(add: Callable[..., None]) -> None:
    add("--epochs", count, "epochs of QAT")
    add("--start-epoch", count, "number of the first epoch")
    add("-b --batch-size", size, "images per worker and forward pass")
    add("--global-batch-size", size, "images per optimizer step on all workers; replaces -b")
    add("--accumulation-steps", size, "forward passes per optimizer step")
    add("--eval-batch-size", size, "images per worker in evaluation")
    add("--drop-last", switch, "leave out each epoch's last, smaller batch")
    add("--opt", ("sgd", "sgd_nesterov", "adamw"), "optimizer")
    add("--lr", amount, "learning rate of QAT")
    add("--momentum", share, "of SGD")
    add("--weight-decay --wd", amount, "adamw spares biases and norms")
    add("--lr-scheduler", ("step", "cosine"), "schedule of QAT")
    add("--lr-step-size", size, "epochs between drops of the step schedule")
    add("--lr-gamma", amount, "factor of each drop")
    add("--lr-warmup-epochs", amount, "linear warm-up of QAT")
    add("--label-smoothing", share, "of the training loss")
    add("--clip-grad-norm", positive, "largest gradient norm")
    add("--seed", count, "of initial weights, order, augmentation and dropout")


def _float_epochs(add: Callable[..., None]) -> None:
    add("--float-epochs", count, "epochs in float, on a cosine schedule")
    add("--float-lr", amount, "their peak learning rate (default: 0.01, or 0.001 for adamw)")
    add("--float-warmup-epochs", amount, "their linear warm-up (default: a tenth of them)")


def _hardware(add: Callable[..., None]) -> None:
    add("--device", str, "cpu or cuda (default: cuda if there is one)", metavar="NAME")
    add("--nproc", size, "workers to start on this machine; not needed under torchrun")
    add("--amp", ("bf16", "fp16", "off"), "mixed precision; alone: bf16", nargs="?", const="bf16")
    add("--compile", switch, "torch.compile the model (default: for long runs on a GPU)")
    add("--cuda-graph", switch, "replay steps from CUDA graphs (default: on GPUs)")
    add("--channels-last", switch, "channels-last memory format (default: on a GPU)")
    add("--find-unused-parameters", bool, "for models that skip parameters, on several workers")
    add("--dist-timeout", seconds, "seconds to wait for another worker")
    add("--dist-url", str, "where workers meet", metavar="URL")
    add("--world-size", size, "number of workers under srun; torchrun sets its own")


def _output(add: Callable[..., None]) -> None:
    add("--output-dir", str, "for checkpoints, metrics and the exported model", metavar="DIR")
    add("--resume", str, "a checkpoint; auto takes --output-dir's if it has one", metavar="FILE")
    add("--checkpoint-every", count, "steps between saves within an epoch; 0 for none")
    add("--print-freq", size, "steps between log lines")
    add("--export", switch, "end by writing and testing the ONNX file (default: on)")


def _compatibility(add: Callable[..., None]) -> None:
    add("--qbackend", tuple(QBACKENDS), "fbgemm and x86 are --target onnxruntime, the rest -vnni")
    add("--backend", (*QBACKENDS, "pil", "tensor"), "old name of --qbackend; else no effect")
    add("--sync-bn", bool, "no effect: batch norm is always synced")
    add("--use-v2", bool, "no effect")
    add("--local-rank --local_rank", count, "no effect: LOCAL_RANK is read")
