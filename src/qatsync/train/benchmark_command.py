"""``qatsync benchmark``."""

import argparse
from pathlib import Path
from typing import Any

from torch import nn

import qatsync
from qatsync._imports import require
from qatsync._terminal import say
from qatsync.reporting.speed import PRINTED_ROWS
from qatsync.train import checkpoint, factory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="CHECKPOINT|package.module:factory",
        help="a file from qatsync train, or a function that returns (prepared model, example)",
    )
    parser.add_argument("--threads", type=int, default=1, help="default %(default)s")
    parser.add_argument(
        "-b", "--batch-size", type=int, default=1, help="for a checkpoint (default %(default)s)"
    )
    parser.add_argument(
        "--rows", type=int, default=PRINTED_ROWS, help="layers to print (default %(default)s)"
    )


def run(args: argparse.Namespace) -> int:
    if min(args.threads, args.batch_size, args.rows) < 1:
        raise ValueError("--threads, --batch-size and --rows must be at least 1")
    if factory.is_factory(args.source):
        model, example = factory.model_and("example", args.source)
    else:
        model, example = _from_checkpoint(args)
    say(*qatsync.benchmark(model, example, threads=args.threads).table(args.rows).split("\n"))
    return 0


def _from_checkpoint(args: argparse.Namespace) -> tuple[nn.Module, Any]:
    saved = checkpoint.load_calibrated(Path(args.source))
    require("torchvision", "train")
    from qatsync.train import classifier

    restored = classifier.restore(saved)
    size = restored.description.preprocessing.val_crop_size
    return restored.model, classifier.noise(restored.model, size, count=args.batch_size)
