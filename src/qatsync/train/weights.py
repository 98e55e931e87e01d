"""Float weights, from files as people save them."""

import argparse
import os
import pathlib
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from qatsync._imports import require
from qatsync.train import checkpoint
from qatsync.train.settings import AUGMENTATION

_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".tar", ".safetensors")
_CONTAINERS = ("model", "state_dict", "model_state_dict", "net")
_WRAPPERS = ("module.", "_orig_mod.", "model.")


@dataclass(frozen=True)
class Weights:
    state: dict[str, Tensor]
    source: str
    # Only qatsync's own files say what model they are for, and how it was trained.
    description: dict[str, Any] | None = None
    augmentation: dict[str, Any] = field(default_factory=dict)


def is_file(weights: str | None) -> TypeGuard[str]:
    """Whether ``--weights`` means a file rather than a name."""
    if not weights:
        return False
    return weights.lower().endswith(_SUFFIXES) or os.sep in weights or os.path.isfile(weights)


def read(name: str) -> Weights:
    path = Path(name)
    content: Any
    if path.suffix.lower() == ".safetensors" and path.is_file():
        content = _read_safetensors(path)
    else:
        content = checkpoint.read(path, _harmless())
    if checkpoint.is_ours(content):
        checkpoint.verify(path, content)
        args = content.get("args", {})
        augmentation = {flag: args[flag] for flag in AUGMENTATION if flag in args}
        return Weights(_tensors(content["model"]), name, content["description"], augmentation)
    if isinstance(content, Mapping):
        for state in (*(content.get(key) for key in _CONTAINERS), content):
            if isinstance(state, Mapping) and any(map(torch.is_tensor, state.values())):
                return Weights(_tensors(state), name)
    raise ValueError(f"{path} holds no weights, bare or under one of {', '.join(_CONTAINERS)}")


def _tensors(state: Mapping[Any, Any]) -> dict[str, Tensor]:
    return {str(key): value for key, value in state.items() if torch.is_tensor(value)}


def _harmless() -> list[Any]:
    """Training scripts store their arguments, and scores as NumPy numbers, beside the weights."""
    numpy = require("numpy", "train")
    make_number = numpy.float64().__reduce__()[0]
    names = [(make_number, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    kinds = [type(numpy.dtype(name)) for name in ("float32", "float64", "int32", "int64")]
    return [argparse.Namespace, pathlib.PosixPath, numpy.dtype, *names, *kinds]


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    safetensors = require("safetensors", "train")
    try:
        return require("safetensors.torch", "train").load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or not a safetensors file: {error}") from error


def load_into(model: nn.Module, weights: Weights, head: str | None, spare: tuple[str, ...]) -> bool:
    """Load strictly, but for a ``head`` of another size and keys that start with a ``spare``.

    Returns whether the head was loaded.
    """
    wanted = model.state_dict()
    state = _unwrapped(weights.state, wanted)
    # The ranges in a qatsync checkpoint are no part of the float model.
    extra = [] if weights.description else [key for key in state if key not in wanted]
    extra = [key for key in extra if not key.startswith(spare)]
    unfit = [key for key in wanted if key not in state or state[key].shape != wanted[key].shape]
    new_head = [key for key in unfit if key.rpartition(".")[0] == head]
    old_counters = [key for key in unfit if key.endswith("num_batches_tracked")]
    faults = [
        f"{key} is {_shape(state[key])}, not {_shape(wanted[key])}"
        if key in state
        else f"it lacks {key}"
        for key in unfit
        if key not in new_head + old_counters
    ] + [f"the model has no {key}" for key in extra]
    if faults:
        more = f", and {len(faults) - 1} more" if len(faults) > 1 else ""
        raise ValueError(f"{weights.source} does not fit this --model: {faults[0]}{more}")
    fitting = {key: state[key] for key in wanted if key not in unfit}
    require_numbers(fitting, dict(model.named_parameters()), weights.source)
    model.load_state_dict(wanted | fitting)
    return not new_head


def require_numbers(state: dict[str, Tensor], parameters: Container[str], source: str) -> None:
    for name, tensor in _tensors(state).items():
        if tensor.is_meta:
            raise ValueError(f"{source} has no values in {name}: it was on the meta device")
        # A buffer may be a mask that holds infinities.
        if (~tensor.isfinite() if name in parameters else tensor.isnan()).any():
            raise ValueError(f"{source} has NaN or infinite values in {name}")


def _unwrapped(state: dict[str, Tensor], wanted: Mapping[str, Any]) -> dict[str, Tensor]:
    def bare(key: str) -> str:
        key = key.replace("._orig_mod.", ".")
        while key not in wanted and key.startswith(_WRAPPERS):
            key = key.partition(".")[2]
        return key

    return {bare(key): value for key, value in state.items()}


def _shape(tensor: Tensor) -> str:
    return "x".join(map(str, tensor.shape)) or "a scalar"
