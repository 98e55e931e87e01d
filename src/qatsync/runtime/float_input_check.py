"""Noticing an op that has come between a quantizer and the layer that relies on it.

Only forwards in eval mode are followed. They are what is exported, dropout and its like are absent
from them, and a training step pays nothing.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from qatsync._torch_private import tensor_version
from qatsync.ops.movers import only_moves_values
from qatsync.runtime.stand_in import is_computed

_CASTS = frozenset("bfloat16 cpu cuda double float half to type type_as".split())  # noqa: SIM905


class FloatInputCheck:
    """One forward's tensors that are not quantized, each with the op that produced it."""

    def __init__(self) -> None:
        self._makers: dict[int, tuple[weakref.ref[Tensor], str]] = {}

    def maker(self, value: Any) -> str | None:
        tensor, name = self._makers.get(id(value), (None, None))
        return name if tensor is not None and tensor() is value else None

    def note(self, result: Any, maker: str | None) -> None:
        for tensor in result if isinstance(result, tuple) else (result,):
            if maker is None:
                self._makers.pop(id(tensor), None)
            elif isinstance(tensor, Tensor):
                self._makers[id(tensor)] = weakref.ref(tensor), maker

    def run(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an op that has no plan."""
        first, name = args[0] if args else None, getattr(func, "__name__", "an op")
        version = _version(first)
        result = func(*args, **kwargs)
        if _version(first) != version and not name.startswith(("squeeze", "unsqueeze")):
            self.note(first, name)
        elif result is not first and isinstance(result, Tensor | tuple):
            keeps = name in _CASTS or only_moves_values(func, kwargs)
            # Tracing in torch 2.11 gives a copy for a dropout that is off.
            keeps = keeps or ("dropout" in name and not kwargs.get("training", True))
            self.note(result, self.maker(first) if keeps else name)
        return result


def _version(value: Any) -> int:
    return tensor_version(value) if is_computed(value) else 0
