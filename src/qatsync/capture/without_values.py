"""Running a model whose weights are not here: they are on the meta device, or sharded.

A run on the meta device fails wherever a model looks at a value, as transformers do at masks and
mixtures of experts at their routing. So only the weights are hollow. A layer that meets one gives
made-up values of the right shape, and everything else runs as it always does.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from qatsync import _torch_private as private
from qatsync import _trees as trees
from qatsync.distributed import shards, unsharded

_PERIOD = 4099  # a prime, so that the rows of a made-up tensor differ


class Hollow(Tensor):
    """A tensor with a shape, a dtype and a device, but no memory."""

    __torch_function__ = private.no_subclass_function

    def __new__(cls, like: Tensor, device: torch.device) -> Self:
        return private.wrapper_subclass(
            cls, like.shape, strides=like.stride(), dtype=like.dtype, device=device
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Hollow({tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        with private.no_torch_function():
            return _run(func, args, kwargs or {})


def _run(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = trees.tensors_in((args, kwargs))
    device = kwargs.get("device") or next(t.device for t in given if type(t) is Hollow)
    on_meta = {id(t): _on_meta(t) for t in given}
    try:
        meta_args, meta_kwargs = _replaced((args, kwargs), on_meta)
        result = func(
            *meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {})
        )
    except (NotImplementedError, RuntimeError):  # the op needs values, or else it fails again
        real = {id(t): made_up(t, t.device) if type(t) is Hollow else t for t in given}
        args, kwargs = _replaced((args, kwargs), real)
        return func(*args, **kwargs)
    written = {id(on_meta[id(t)]): t for t in given}
    meets_data = any(type(t) is not Hollow and t.dim() > 0 for t in given)

    def output(value: Any) -> Any:
        if not isinstance(value, Tensor) or id(value) in written:
            return written.get(id(value), value)
        return made_up(value, device) if meets_data else Hollow(value, device)

    return private.tree_map(output, result)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _replaced(operands: Any, by_id: dict[int, Tensor]) -> Any:
    return private.tree_map(lambda value: by_id.get(id(value), value), operands)


def made_up(like: Tensor, device: torch.device) -> Tensor:
    """Floats are positive, as variances must be, and differ, so that routers use all branches."""
    values = torch.empty_like(_on_meta(like), device="cpu")
    if not (like.is_floating_point() and like.element_size() > 1):
        return values.zero_().to(device)
    # A short run repeats, since drawing all values would take most of a large model's time.
    flat = values.as_strided((values.numel(),), (1,))
    run = flat.new_empty(_PERIOD).uniform_(0.5, 1, generator=torch.Generator().manual_seed(0))
    whole, rest = divmod(len(flat), _PERIOD)
    flat[: whole * _PERIOD].view(whole, _PERIOD).copy_(run)
    flat[whole * _PERIOD :] = run[:rest]
    return values.to(device)


def lacks_values(model: nn.Module) -> bool:
    tensors = chain(model.parameters(), model.buffers())
    return any(tensor.is_meta for tensor in tensors) or shards.has_shards(model)


@contextmanager
def runnable(model: nn.Module, examples: Sequence[Any]) -> Iterator[list[Any]]:
    """Inside, the model runs on this worker alone, as if whole, on the examples that this gives."""
    tensors = chain(trees.all_tensors(examples), model.parameters())
    device = next((t.device for t in tensors if not t.is_meta), torch.device("cpu"))

    def stand_in(_path: str, _name: str, tensor: Tensor) -> Tensor:
        if not (tensor.is_meta or shards.is_sharded(tensor)):
            return tensor
        like = torch.empty(shards.shape_of(tensor), dtype=tensor.dtype, device="meta")
        if not isinstance(tensor, nn.Parameter):
            return made_up(like, device)
        new = Hollow(like, device) if like.dim() > 1 else made_up(like, device)
        return nn.Parameter(new, tensor.requires_grad)

    def real(tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        # Ones are a fine mask, and nearly always a fine index.
        return (
            made_up(tensor, device)
            if tensor.is_floating_point()
            else made_up(tensor, device) + True
        )

    with unsharded.with_tensors(model, stand_in):
        yield [trees.map_tensors(real, example) for example in examples]
