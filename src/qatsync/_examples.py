"""Example inputs: how one becomes a call, and a copy that forward may write to."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from qatsync._trees import map_pytree, parts_of, tensors_within, with_parts


def as_call(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A plain tuple is the arguments, a mapping the keywords, anything else the one argument."""
    # A named tuple, such as a PackedSequence, is one value.
    if isinstance(example, tuple) and not hasattr(example, "_fields"):
        return example, {}
    if isinstance(example, Mapping):
        return (), dict(example)
    return (example,), {}


def copied(inputs: Any) -> Any:
    """Forward may write to its inputs. One tensor passed twice stays one, as attention asks."""
    copies: dict[int, Any] = {}
    originals = []  # a mapping may make its values anew, and their ids must not come again

    def copy(leaf: Any) -> Any:
        if id(leaf) not in copies:
            copies[id(leaf)] = leaf.clone() if isinstance(leaf, Tensor) else leaf
            originals.append(leaf)
            if (parts := parts_of(leaf)) and tensors_within(leaf):
                with suppress(TypeError):  # few models write to their inputs, so this is no error
                    copies[id(leaf)] = with_parts(leaf, map_pytree(copy, parts))
        return copies[id(leaf)]

    return map_pytree(copy, inputs)
