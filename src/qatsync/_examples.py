"""The one convention for example inputs."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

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
    tensors = {id(leaf): leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)}
    copies = {key: tensor.clone() for key, tensor in tensors.items()}
    return tree_map(lambda leaf: copies.get(id(leaf), leaf), inputs)
