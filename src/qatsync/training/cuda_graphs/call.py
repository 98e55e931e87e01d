"""The arguments and outputs of one forward, and the settings that it runs under."""

import enum
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from qatsync import _trees as trees
from qatsync._torch_private import tensor_version
from qatsync.runtime import autocast
from qatsync.training.cuda_graphs.refusal import NotReplayable

Forward = Callable[..., Any]


class Call:
    """Calls with equal ``signature`` launch the same kernels, on other ``tensors``."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> None:
        self.arguments, self._device = (args, kwargs), device
        self.tensors, described = self._describe()
        self.signature: Hashable = (described, _settings(device.type))

    def _describe(self) -> tuple[list[Tensor], Hashable]:
        tensors: list[Tensor] = []
        positions: dict[int, int] = {}
        described: list[Any] = []

        def parts(node: Any) -> dict[Any, Any] | None:
            described.append(type(node))
            return trees.parts_of(node)

        for path, leaf in trees.flatten(self.arguments, parts):
            if _is_constant(leaf):
                described.append((path, leaf))
                continue
            self._check(path, leaf)
            # Attention takes another route when its query is its key.
            position = positions.setdefault(id(leaf), len(tensors))
            if position == len(tensors):
                tensors.append(leaf)
            layout = leaf.shape, leaf.stride(), leaf.dtype, leaf.requires_grad
            described.append((path, position, layout))
        return tensors, tuple(described)

    def _check(self, path: trees.Path, leaf: Any) -> None:
        if not is_plain(leaf):
            what = f"is a {type(leaf).__name__}, not a dense tensor, a number or a string"
        elif leaf.device != self._device:
            what = f"is on {leaf.device}, not on {self._device}"
        else:
            return
        raise NotReplayable(f"its argument {trees.label(path[1:])} {what}")

    def run(self, forward: Forward, tensors: list[Tensor] | None = None) -> Any:
        """Call ``forward``, with ``tensors`` in the place of the call's own if they are given."""
        args, kwargs = self.arguments
        if tensors is not None:
            args, kwargs = replaced(self.arguments, self.tensors, tensors)
        return forward(*args, **kwargs)

    def contents(self) -> Hashable:
        """Differs once a forward has written to its arguments."""
        leaves = trees.flatten(self.arguments)
        return tuple((path, id(leaf), _version(leaf)) for path, leaf in leaves)


def is_plain(value: Any) -> bool:
    kind = type(value)
    return kind in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_nested


def _version(value: Any) -> int:
    return tensor_version(value) if isinstance(value, Tensor) else 0


def _is_constant(value: Any) -> bool:
    return type(value) in trees.ATOMS or isinstance(value, enum.Enum | type)


def _settings(kind: str) -> Hashable:
    """The global switches that choose kernels."""
    cudnn, cuda = torch.backends.cudnn, torch.backends.cuda
    return (
        autocast.dtype_on(kind),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        (cudnn.enabled, cudnn.deterministic, cudnn.benchmark),
        (cudnn.conv.fp32_precision, cuda.matmul.fp32_precision),  # type: ignore[attr-defined]
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
    )


def _parts(node: Any) -> dict[Any, Any] | None:
    """Outputs may hold plain objects too, such as the key-value cache of a language model."""
    parts = trees.parts_of(node)
    is_data = parts is None and trees.is_record(node) and not callable(node)
    return dict(vars(node)) if is_data else parts


def output_tensors(output: Any) -> list[Tensor]:
    """Each tensor in a forward's output, once."""
    try:
        found = trees.flatten(output, _parts)
    except ValueError as error:
        raise NotReplayable(f"in its output, {error}") from error
    for _, leaf in found:
        if not (_is_constant(leaf) or is_plain(leaf)):
            raise NotReplayable(f"it returns a {type(leaf).__name__}, which cannot be copied")
    return list({id(leaf): leaf for _, leaf in found if isinstance(leaf, Tensor)}.values())


def replaced(tree: Any, old: Iterable[Tensor], new: Iterable[Tensor]) -> Any:
    """New containers, with each of ``new`` in the place of its counterpart in ``old``."""
    by_id = dict(zip(map(id, old), new, strict=True))
    return trees.walk(tree, lambda _, leaf: by_id.get(id(leaf), leaf), _parts, copy=True)
