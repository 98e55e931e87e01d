"""The one convention for example inputs."""

from collections.abc import Mapping
from typing import Any


def as_call(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A plain tuple is the arguments, a mapping the keywords, anything else the one argument."""
    # A named tuple, such as a PackedSequence, is one value.
    if isinstance(example, tuple) and not hasattr(example, "_fields"):
        return example, {}
    if isinstance(example, Mapping):
        return (), dict(example)
    return (example,), {}
