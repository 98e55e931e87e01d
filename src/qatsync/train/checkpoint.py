"""The checkpoint format, described in docs/trainer.md, and writing that loses nothing."""

import copy
import io
import os
import warnings
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

FORMAT = "qatsync-checkpoint"
VERSION = 1
LATEST = "checkpoint.pth"
_ENTRIES = ("args", "progress", "optimizer", "scaler")


@dataclass
class Progress:
    """Where a run stands. Order, augmentation, dropout and learning rate all follow from it."""

    global_batch_size: int
    phase: str = "float"
    epoch: int = 0
    position: int = 0  # images of this epoch that are done
    step: int = 0
    qat_steps: int = 0
    totals: list[float] = field(default_factory=lambda: [0.0] * 3)  # loss, correct, images
    best_top1: float | None = None
    scores: dict[str, dict[str, float]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)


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


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    # A fixed name, so that the next save clears away what a killed one left.
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        kept = "; the previous one is intact" if path.is_file() else ""
        raise OSError(f"cannot write {path}: {error.strerror}{kept}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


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
            raise ValueError(f"{path} {_why_unreadable(path)}") from error


def _why_unreadable(path: Path) -> str:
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
    if content.get("version") != VERSION:
        raise ValueError(
            f"{path} has checkpoint format {content.get('version')}, "
            f"and this qatsync reads format {VERSION}"
        )
    if missing := [entry for entry in ("model", "description") if entry not in content]:
        raise ValueError(f"{path} is damaged: it has no {missing[0]!r}")
    if not zipfile.is_zipfile(path):  # saved again in torch's old format, which has no checksums
        return
    # torch.load ignores the checksums that torch.save writes.
    with zipfile.ZipFile(path) as archive:
        if archive.testzip() is not None:
            raise ValueError(f"{path} is damaged: a checksum does not match")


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
