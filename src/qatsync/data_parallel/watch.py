"""Noticing that any of thousands of containers has changed, without a loop in Python."""

from collections.abc import Collection, Sequence
from itertools import chain
from operator import is_
from typing import Any


class Watch:
    """Remembers which objects some dicts, lists and sets hold.

    Of the dicts whose ids are in ``namespaces``, only the values and the length are compared.
    """

    def __init__(self, containers: Sequence[Any], namespaces: Collection[int] = ()) -> None:
        self.containers = containers
        self.before = [dict(c) if isinstance(c, dict) else list(c) for c in containers]
        self._empty = [c for c in containers if not c]
        self._full = [c for c in containers if c]
        self._lengths = list(map(len, self._full))
        self._views = [c.values() for c in self._full if isinstance(c, dict)]
        self._views += [c for c in self._full if id(c) not in namespaces]
        self._items = list(chain.from_iterable(self._views))

    def changed(self) -> list[int]:
        """The positions of the containers that hold something else now."""
        if (
            not any(self._empty)
            and list(map(len, self._full)) == self._lengths
            and all(map(is_, chain.from_iterable(self._views), self._items))
        ):
            return []
        pairs = enumerate(zip(self.containers, self.before, strict=True))
        return [i for i, (now, before) in pairs if (now or before) and not _same(now, before)]


def _same(now: Any, before: Any) -> bool:
    if len(now) != len(before) or not all(map(is_, now, before)):
        return False
    return not isinstance(now, dict) or all(map(is_, now.values(), before.values()))
