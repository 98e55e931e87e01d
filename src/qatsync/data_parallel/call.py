"""A call's arguments by name, so that it does not matter which were passed by keyword."""

import inspect
from functools import cached_property
from itertools import count
from typing import Any

from torch import Tensor, nn

from qatsync._trees import ATOMS
from qatsync.data_parallel import inputs
from qatsync.data_parallel.split import Layout, Share, cut
from qatsync.data_parallel.structure import AUTO


class Signature:
    def __init__(self, module: nn.Module, in_dims: Any) -> None:
        try:
            parameters = list(inspect.signature(module.forward).parameters.values())
        except (TypeError, ValueError):
            parameters = list(inspect.signature(nn.Module.forward).parameters.values())[1:]
        self._positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._order = {p.name: position for position, p in enumerate(parameters)}
        self.in_dims = self._by_name(in_dims, {p.kind for p in parameters})

    def _by_name(self, in_dims: Any, kinds: set[Any]) -> Any:
        if isinstance(in_dims, (list, tuple)):
            room = len(self._positional)
            if len(in_dims) > room and inspect.Parameter.VAR_POSITIONAL not in kinds:
                raise ValueError(f"in_dims has {len(in_dims)} entries, but forward takes {room}")
            return dict(zip(self._names(len(in_dims)), in_dims, strict=True))
        if isinstance(in_dims, dict) and inspect.Parameter.VAR_KEYWORD not in kinds:
            for name in in_dims.keys() - self._order.keys():
                raise ValueError(f"in_dims names {name!r}, but forward takes {list(self._order)}")
        return AUTO if in_dims is None else in_dims

    def _names(self, given: int) -> list[str]:
        extra = range(len(self._positional), given)
        return self._positional[:given] + [f"args[{position}]" for position in extra]

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """All arguments by name, in the order of forward's parameters."""
        named = dict(zip(self._names(len(args)), args, strict=True))
        for name in sorted(kwargs, key=lambda name: self._order.get(name, len(self._order))):
            if name in named:
                raise TypeError(f"forward() got multiple values for argument {name!r}")
            named[name] = kwargs[name]
        return named


class Call:
    def __init__(
        self, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool
    ) -> None:
        self.training = training
        self._named, self._positional = signature.bind(args, kwargs), len(args)
        self._in_dims = signature.in_dims

    def outline(self) -> list[Any] | None:
        """All that decides how the call is split, if it has only tensors and constants."""
        found: list[Any] = [self.training]
        for name, value in self._named.items():
            if type(value) is not Tensor and type(value) not in ATOMS:
                return None
            found.append((name, type(value), value.shape if type(value) is Tensor else value))
        return found

    @cached_property
    def parts(self) -> list[inputs.Part]:
        return inputs.walk(self._named, self._in_dims)

    @cached_property
    def context(self) -> Any:
        """Flags may change what forward returns. Numbers are left out: they may never repeat."""
        flags = [(k, v if type(v) is bool else type(v)) for k, v in self._named.items()]
        words = [v for v in self._named.values() if type(v) is str and v.isidentifier()]
        ranks = [part.value.dim() for part in self.parts if isinstance(part.value, Tensor)]
        return self.training, *flags, *words, *ranks

    def part(self, layout: Layout, share: Share) -> tuple[list[Any], dict[str, Any]]:
        """One replica's positional and keyword arguments."""
        return self.unbind(self.named_part(layout, share))

    def named_part(self, layout: Layout, share: Share) -> dict[str, Any]:
        return {k: cut(v, layout.axes, share, (k,)) for k, v in self._named.items()}

    def unbind(self, named: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        items = list(named.items())
        return [value for _, value in items[: self._positional]], dict(items[self._positional :])

    def trial_rows(self, layout: Layout, size: int | None = None, avoid: int = 0) -> list[int]:
        """Rows for a trial, of which the last may repeat. By default, no axis has their number."""
        taken = {layout.rows, avoid, *self.other_sizes(layout)}
        size = size or next(size for size in count(2) if size not in taken)
        return [min(row, layout.rows - 1) for row in range(size)]

    def other_sizes(self, layout: Layout) -> set[int]:
        """The sizes of all axes but the batch's."""
        return {
            size
            for path, value, _ in self.parts
            if isinstance(value, Tensor)
            for axis, size in enumerate(value.shape)
            if axis != layout.axes.get(path)
        }
