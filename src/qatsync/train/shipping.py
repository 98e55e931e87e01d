"""The exported file: writing it, and measuring it on its runtime."""

import dataclasses
import json
import logging
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim.swa_utils import update_bn

import qatsync
from qatsync._files import write_atomically
from qatsync._random_state import random_state_kept
from qatsync.exporters import suffix_of
from qatsync.exporters.onnx.runtime import Exported
from qatsync.exporters.onnx.timing import Timed
from qatsync.exporters.timing import take_turns
from qatsync.train.classifier import Classifier, noise

_TIMING_SECONDS = 1.0


def _is_pte(path: Path) -> bool:
    return path.suffix == ".pte"


def export(classifier: Classifier, path: Path) -> None:
    """Write the model, and beside it what a program needs in order to call it."""
    # A .pte file has one shape, and an app has one image at a time.
    example = classifier.example()[: 1 if _is_pte(path) else None]
    try:
        qatsync.export(classifier.model, example, path)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"{classifier.description.model} cannot be exported: {error}") from error
    description = classifier.description
    how = dataclasses.asdict(description.preprocessing)
    del how["train_crop_size"]
    text = json.dumps({"classes": description.classes, **how}, indent=2)
    write_atomically(path.with_suffix(".json"), f"{text}\n".encode())


def rehearse(classifier: Classifier) -> None:
    """Export a copy that is calibrated on noise, to raise before training and not after."""
    description = classifier.description
    with (
        tempfile.TemporaryDirectory(prefix="qatsync-") as scratch,
        warnings.catch_warnings(action="ignore"),
        random_state_kept([], []),
    ):
        model = classifier.float_copy()
        images = noise(model, description.preprocessing.val_crop_size, count=8)
        update_bn([images], model)  # With its initial statistics, a deep model's signal dies out.
        copy = Classifier(model, description, alone=True)
        with qatsync.calibrate(model):
            model(images)
        try:
            export(copy, Path(scratch, f"model{suffix_of(description.target)}"))
        except ValueError as error:
            raise ValueError(f"{error} (--no-export trains all the same)") from error


def export_float(classifier: Classifier, path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    model, image = classifier.float_copy(), classifier.example()[:1].cpu()
    with warnings.catch_warnings(action="ignore"):
        if _is_pte(path):
            with qatsync.disabled(classifier.model):
                qatsync.export(classifier.model, image, path)
        else:
            torch.onnx.export(
                model, (image,), path, dynamo=True, external_data=False, verbose=False
            )


def megabytes(path: Path) -> float:
    return path.stat().st_size / 1e6


def runner(path: Path, threads: int) -> Callable[[Tensor], Any]:
    """ExecuTorch chooses its number of threads itself."""
    return qatsync.load(path) if _is_pte(path) else Exported(path, threads=threads)


def latencies(paths: list[Path], image: Tensor) -> list[float]:
    """Median milliseconds on one thread."""
    if _is_pte(paths[0]):
        from qatsync.exporters.executorch.timing import measure

        return measure(paths, image, threads=1, seconds=_TIMING_SECONDS)[0]
    runs = [Timed(path, image, threads=1).run for path in paths]
    return take_turns(runs, threads=1, seconds=_TIMING_SECONDS)
