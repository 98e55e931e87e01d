"""The other source of ``qatsync report`` and ``qatsync benchmark``: a function of the user's."""

from pathlib import Path
from typing import Any

from torch import nn

from qatsync._imports import call_factory


def is_factory(source: str) -> bool:
    return ":" in source and not Path(source).exists()


def model_and(inputs: str, spec: str) -> tuple[nn.Module, Any]:
    """What the factory returns. ``inputs`` says in a word what comes after the model."""
    made = call_factory(spec)
    if not (isinstance(made, tuple) and len(made) == 2 and isinstance(made[0], nn.Module)):
        raise ValueError(f"{spec} must return (prepared model, {inputs})")
    return made
