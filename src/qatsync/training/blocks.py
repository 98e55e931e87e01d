"""Context managers that notice when they are called without ``with``."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec

P = ParamSpec("P")


def block(function: Callable[P, Iterator[None]]) -> "Callable[P, _Block]":
    """As ``contextmanager``, under which a plain call would do nothing, and in silence."""
    start = contextmanager(function)

    @functools.wraps(function)
    def make(*args: P.args, **kwargs: P.kwargs) -> _Block:
        return _Block(start(*args, **kwargs), function.__name__)

    return make


class _Block:
    _used = True  # for the blank instances that torch.compile makes

    def __init__(self, inner: Any, name: str) -> None:
        self._inner, self._name, self._used = inner, name, False

    def __call__(self, decorated: Any) -> Any:
        self._used = True
        return self._inner(decorated)

    def __enter__(self) -> None:
        self._used = True
        self._inner.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        return self._inner.__exit__(*error)

    def __del__(self) -> None:
        if not self._used:
            warnings.warn(
                f"qatsync: {self._name} did nothing, since it was called without `with`. Run the "
                f"model inside `with qatsync.{self._name}(model):`.",
                stacklevel=2,
            )
