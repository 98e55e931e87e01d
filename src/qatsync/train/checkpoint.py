"""The checkpoint format, described in docs/trainer.md."""

import copy
import dataclasses
import io
import pickle
import warnings
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from qatsync._files import write_atomically
from qatsync.train import flags, schema
from qatsync.train.data.preprocessing import Preprocessing
from qatsync.train.settings import Settings, StoredRecipe, as_recipe

FORMAT = "qatsync-checkpoint"
VERSION = 1
LATEST = "checkpoint.pth"
_ENTRIES = ("args", "progress", "optimizer", "scaler")


@dataclass(frozen=True)
class Description:
    model: str
    options: dict[str, Any]
    classes: list[str]
    preprocessing: Preprocessing
    recipe: StoredRecipe
    target: str

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Description":
        return cls(**{**values, "preprocessing": Preprocessing(**values["preprocessing"])})


@dataclass
class Progress:
    """Where a run stands. Order, augmentation, dropout and learning rate all follow from it."""

    global_batch_size: int
    phase: Literal["float", "qat"] = "float"
    epoch: int = 0
    position: int = 0  # images of this epoch that are done
    step: int = 0
    qat_steps: int = 0
    totals: list[float] = field(default_factory=lambda: [0.0] * 3)  # loss, correct, images
    best_top1: float | None = None
    scores: dict[str, dict[str, float]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)


_KINDS: dict[str, Any] = {
    "description": Description,
    "progress": Progress,
    "args": Settings,
    "model": dict[str, Any],
    "teacher": dict[str, Any],
    "optimizer": dict[str, Any],
    "scaler": dict[str, float],
    "validation": str | None,
}
_LEGACY_START = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)


def save(content: dict[str, Any], paths: Iterable[Path]) -> None:
    # Serialised in memory, because torch.save reports a full disk as an internal error.
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, "version": VERSION, **_on_cpu(content)}, buffer)
    for path in paths:
        write_atomically(path, buffer.getbuffer())


def _on_cpu(value: Any) -> Any:
    """So that the file opens on a machine without a GPU."""
    if isinstance(value, dict):
        result = copy.copy(value)  # which keeps the layers' versions in a state dict
        result.update({key: _on_cpu(item) for key, item in value.items()})
        return result
    if isinstance(value, list):
        return list(map(_on_cpu, value))
    return value.cpu() if isinstance(value, torch.Tensor) else value


def read(path: Path, harmless: Iterable[Any] = ()) -> Any:
    """Load any .pth file onto the CPU, running no code from it."""
    if not path.is_file():
        raise ValueError(f"{path} is a folder" if path.is_dir() else f"{path} does not exist")
    with open(path, "rb") as file:
        try:
            # torch's warnings would only add lines to the error.
            quiet = warnings.catch_warnings(action="ignore")
            with quiet, torch.serialization.safe_globals(list(harmless)):
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # Unpickling damaged bytes can raise nearly anything.
            raise ValueError(f"{path} {_why_unreadable(path, error)}") from error


def _why_unreadable(path: Path, error: Exception) -> str:
    with open(path, "rb") as file:
        is_legacy = file.read(len(_LEGACY_START)) == _LEGACY_START
    if is_legacy and "zipfile format" in str(error):
        return (
            "is in the format from before torch 1.6, which this torch cannot read safely. If you "
            "trust it, load it with torch.load(..., weights_only=False) and save it again"
        )
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            return "is a TorchScript archive; save its state_dict() and pass that as --weights"
    with suppress(Exception):
        if classes := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            return (
                f"is no qatsync checkpoint and holds Python objects ({min(classes)}) that are "
                "unsafe to load; save the model's state_dict() alone and pass that as --weights"
            )
    return "is truncated, damaged or not a PyTorch checkpoint"


def is_ours(content: Any) -> bool:
    return isinstance(content, dict) and content.get("format") == FORMAT


def verify(path: Path, content: dict[str, Any]) -> None:
    if type(content.get("version")) is not int or content["version"] != VERSION:
        raise ValueError(
            f"{path} has checkpoint format {content.get('version')}, "
            f"and this qatsync reads format {VERSION}"
        )
    if missing := [entry for entry in ("model", "description") if entry not in content]:
        raise ValueError(f"{path} is damaged: it has no {missing[0]!r}")
    try:
        _check_entries(content)
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not zipfile.is_zipfile(path):  # saved again in torch's old format, which has no checksums
        return
    # torch.load ignores the checksums that torch.save writes.
    with zipfile.ZipFile(path) as archive:
        if archive.testzip() is not None:
            raise ValueError(f"{path} is damaged: a checksum does not match")


def _check_entries(content: dict[str, Any]) -> None:
    for name, kind in _KINDS.items():
        if name in content:
            # Settings ignores flags that it does not know, and has a default for each.
            schema.check(content[name], kind, name, strict=kind is not Settings)
    description = content["description"]
    flags.check_stored(description["preprocessing"], "description.preprocessing")
    flags.check_stored(content.get("args", {}), "args")
    if isinstance(description["recipe"], dict):
        as_recipe(description["recipe"])
    if len(description["classes"]) < 2:
        raise ValueError("description.classes has fewer than two names")
    if "progress" in content:
        _check_progress(Progress(**content["progress"]))


def _check_progress(progress: Progress) -> None:
    least = {"global_batch_size": 1, "epoch": 0, "position": 0, "step": 0, "qat_steps": 0}
    for name, bound in least.items():
        if getattr(progress, name) < bound:
            raise ValueError(f"progress.{name} is {getattr(progress, name)}")
    if len(progress.totals) != 3:
        raise ValueError("progress.totals does not have three numbers")
    for row, score in progress.scores.items():
        if score and not ("top1" in score and type(score.get("images")) is int):
            raise ValueError(f"progress.scores.{row} lacks its top1 or its number of images")


def load(path: Path) -> dict[str, Any]:
    """Load a checkpoint that a run can continue from."""
    content = read(path)
    advice = "to start from its weights, use qatsync train --weights"
    if not is_ours(content):
        raise ValueError(f"{path} is not a qatsync checkpoint; {advice}")
    verify(path, content)
    if missing := [entry for entry in _ENTRIES if entry not in content]:
        raise ValueError(f"{path} is not a whole checkpoint (it has no {missing[0]!r}); {advice}")
    return content


def load_calibrated(path: Path) -> dict[str, Any]:
    """Load a checkpoint whose model has ranges."""
    content = load(path)
    if content["progress"]["phase"] == "float":
        raise ValueError(
            f"{path} was saved before calibration; "
            f"finish the run with qatsync train --resume {path}"
        )
    return content
