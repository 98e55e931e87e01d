"""Classes that people keep a batch in. Each takes ``x`` and ``y``, and has them as attributes."""

from collections import UserDict
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass

from torch import Tensor


class OwnDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Mirrored(dict):
    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


class Dotted(dict):
    __getattr__ = dict.__getitem__


class Encoding(UserDict):
    def __getattr__(self, name):
        if name == "data" or name not in self.data:
            raise AttributeError(name)
        return self.data[name]


class ReadOnly(Mapping):
    __slots__ = ("_items",)

    def __init__(self, **items):
        self._items = items

    def __getattr__(self, name):
        if name not in self._items:
            raise AttributeError(name)
        return self._items[name]

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Writable(ReadOnly, MutableMapping):
    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]


@dataclass(frozen=True, slots=True)
class Slotted:
    x: Tensor
    y: Tensor


@dataclass
class Derived:
    x: Tensor

    def __init__(self, x, y):
        self.x, self.y = x, y


CONTAINERS = [OwnDict, Mirrored, Dotted, Encoding, ReadOnly, Writable, Slotted, Derived]
