"""Context managers that notice when they are called without ``with``."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ParamSpec

P = ParamSpec("P")


def block(function: Callable[P, Iterator[None]]) -> Callable[P, AbstractContextManager[None]]:
    """As ``contextmanager``, under which a plain call would do nothing, and in silence."""
    start = contextmanager(function)

    @functools.wraps(function)
    def make(*args: P.args, **kwargs: P.kwargs) -> AbstractContextManager[None]:
        return _Block(start(*args, **kwargs), function.__name__)

    return make


class _Block:
    def __init__(self, inner: AbstractContextManager[None], name: str) -> None:
        self._inner, self._name, self._entered = inner, name, False

    def __enter__(self) -> None:
        self._entered = True
        self._inner.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        return self._inner.__exit__(*error)

    def __del__(self) -> None:
        if not self._entered:
            warnings.warn(
                f"qatsync: {self._name} did nothing, since it was called without `with`. Run the "
                f"model inside `with qatsync.{self._name}(model):`.",
                stacklevel=2,
            )
