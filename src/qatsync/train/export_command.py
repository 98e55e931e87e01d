"""``qatsync export``."""

import argparse
from pathlib import Path

from qatsync._files import check_writable
from qatsync._imports import require
from qatsync._terminal import say
from qatsync.exporters import suffix_of
from qatsync.train import checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a file that qatsync train wrote")
    parser.add_argument(
        "-o", "--output", type=Path, help="default: its name, ending in .onnx or .pte"
    )


def run(args: argparse.Namespace) -> int:
    saved = checkpoint.load_calibrated(args.checkpoint)
    suffix = suffix_of(saved["description"]["target"])
    path = args.output or args.checkpoint.with_suffix(suffix)
    if path.suffix != suffix:
        raise ValueError(f"the output's name must end in {suffix}, got {path}")
    for file in (path, path.with_suffix(".json")):
        check_writable(file)
    for package in ("torchvision", "onnx", "onnxruntime"):
        require(package, "train")
    from qatsync.train import classifier, shipping

    shipping.export(classifier.restore(saved), path)
    say(f"Wrote {path} ({shipping.megabytes(path):.2f} MB) and {path.with_suffix('.json')}")
    return 0
