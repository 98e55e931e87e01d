"""Finding the first and last layers of one run, which a recipe may give more bits."""

from collections.abc import Iterable

from qatsync.capture.graph import Key

# The layers that a value comes from and that no layer has read yet. None if it comes from none.
Origin = frozenset[Key] | None


class FirstAndLast:
    """A first layer has no layer upstream of it, and a last layer has none downstream."""

    def __init__(self) -> None:
        self._first: set[Key] = set()
        self._unread: set[Key] = set()

    def found(self) -> set[Key]:
        return self._first | self._unread

    def unknown(self) -> Origin:
        """The output of a C++ extension, which may depend on any layer that has run so far."""
        return frozenset(self._unread) if self._first else None

    def mixed(self, origins: Iterable[Origin]) -> Origin:
        # Dropping what has been read keeps a residual stream's set from growing with the depth.
        made = [origin & self._unread for origin in origins if origin is not None]
        return frozenset().union(*made) if made else None

    def through_layer(self, key: Key, origin: Origin) -> Origin:
        if origin is None:
            self._first.add(key)
        else:
            self._unread -= origin
        self._unread.add(key)
        return frozenset([key])
