"""``qatsync check package.module:factory``."""

import argparse
import contextlib
import json
import sys
from typing import Any

import torch
from torch import nn

from qatsync._imports import call_factory
from qatsync._terminal import say
from qatsync.checking.verdict import check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "factory",
        metavar="package.module:factory",
        help="takes no arguments, and returns (model, example) or just the model",
    )
    parser.add_argument(
        "--input-shape",
        type=_shape,
        metavar="N,C,H,W",
        help="use a random float tensor of this shape as the example",
    )
    parser.add_argument("--workers", type=int, default=2, help="chunks to split into (default 2)")
    parser.add_argument("--dim", type=int, help="the input's batch axis (default 0)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    """0 if there is no fault and 1 if there is. Bad input raises ValueError."""
    # What the model prints must not get into the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        model, example = _build(args.factory, args.input_shape)
        result = check(model, example, args.workers, dim=args.dim)
    say(*(json.dumps(result.to_dict(), indent=2) if args.json else str(result)).split("\n"))
    return 0 if result.ok else 1


def _build(spec: str, shape: list[int] | None) -> tuple[nn.Module, Any]:
    made = call_factory(spec)
    model, example = made if isinstance(made, (tuple, list)) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise ValueError(f"{spec} must return (model, example), not a {type(model).__name__}")
    if shape is not None:
        example = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    if example is None:
        raise ValueError(f"{spec} gave no example: return (model, example), or pass --input-shape")
    return model, example


def _shape(text: str) -> list[int]:
    sizes = text.replace("x", ",").split(",")
    if not all(size.strip().isdigit() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 4,3,224,224")
    return list(map(int, sizes))
