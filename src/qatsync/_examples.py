"""The one convention for example inputs."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from qatsync._containers import parts_of, tensors_within, with_parts
from qatsync._torch_private import tree_leaves, tree_map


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
                    copies[id(leaf)] = with_parts(leaf, tree_map(copy, parts))
        return copies[id(leaf)]

    return tree_map(copy, inputs)


def all_tensors(tree: Any) -> list[Tensor]:
    """The tensors in a model's inputs or outputs, which may be made of any classes."""
    return [tensor for leaf in tree_leaves(tree) for tensor in tensors_within(leaf, depth=6)]
