"""``qatsync report``."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

import qatsync
from qatsync._files import check_writable
from qatsync._imports import require
from qatsync._terminal import say
from qatsync.reporting.result import PRINTED_ROWS
from qatsync.train import checkpoint, factory
from qatsync.train.data.preprocessing import Preprocessing
from qatsync.train.settings import Settings

_BATCH = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="CHECKPOINT|package.module:factory",
        help="a file from qatsync train, or a function that returns (prepared model, batches)",
    )
    parser.add_argument("--data-path", help="default: the checkpoint's")
    parser.add_argument("--images", type=int, default=32, help="validation images (default 32)")
    parser.add_argument(
        "--rows", type=int, default=PRINTED_ROWS, help="rows to print (default %(default)s)"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        action="append",
        default=[],
        help="save all rows as .json or .html; may be given twice",
    )


def run(args: argparse.Namespace) -> int:
    if args.images < 1 or args.rows < 1:
        raise ValueError("--images and --rows must be at least 1")
    for path in args.output:
        if path.suffix.lower() not in (".json", ".html"):
            raise ValueError(f"the output's name must end in .json or .html, got {path}")
        check_writable(path)
    is_factory = factory.is_factory(args.source)
    report = qatsync.report(*(_from_factory(args.source) if is_factory else _from_checkpoint(args)))
    say(*report.table(args.rows).split("\n"))
    for path in args.output:
        report.save(path)
        say(f"Wrote {path}")
    return 0


def _from_factory(spec: str) -> tuple[nn.Module, Any]:
    model, batches = factory.model_and("batches", spec)
    if isinstance(batches, torch.Tensor | Mapping) or not isinstance(batches, Iterable):
        raise ValueError(f"{spec} must return a list of batches, not a {type(batches).__name__}")
    return model, batches


def _from_checkpoint(args: argparse.Namespace) -> tuple[nn.Module, Any]:
    saved = checkpoint.load_calibrated(Path(args.source))
    require("torchvision", "train")
    from qatsync.train import classifier
    from qatsync.train.data.splits import find_images

    settings = Settings.from_dict(saved["args"])
    path = os.path.expanduser(args.data_path) if args.data_path else settings.data_path
    settings = dataclasses.replace(settings, data_path=path, test_only=True)
    _, _, images = find_images(settings, saved, lambda text: say(text, file=sys.stderr))
    restored = classifier.restore(saved)
    chosen = _spread(images, args.images, restored.description.preprocessing)
    return restored.model, chosen.to(restored.example()).split(_BATCH)


def _spread(images: Any, count: int, how: Preprocessing) -> torch.Tensor:
    """Normalised images from all over a split, which is sorted by class."""
    from qatsync.train.data import reader

    total = len(images.labels)
    samples = torch.linspace(0, total - 1, min(count, total), dtype=torch.float64).long().numpy()
    (part,) = reader.read(images, [samples], reader.ValidationView(how), 0)
    for name, fault in part.faults.items():
        say(f"Skipping {name}: {fault}", file=sys.stderr)
    if not len(part.pixels):
        raise ValueError("none of the chosen validation images can be read")
    pixels = (part.pixels / 255 - torch.tensor(how.mean)) / torch.tensor(how.std)
    return pixels.permute(0, 3, 1, 2).contiguous()
