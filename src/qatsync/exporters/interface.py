"""How a call of the model maps to the file's inputs and outputs. The file carries this as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from qatsync import _trees as trees
from qatsync.exporters import caches

METADATA_KEY = "qatsync"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Interface:
    """Arguments go by their path: a parameter of ``forward``, then the keys within it."""

    positional: list[str]  # the parameters that can be passed by position
    inputs: dict[str, str]  # the file's input for each tensor
    fixed: dict[str, str]  # the repr of every other value, which the file has built in
    output: dict[str, Any]  # see output_layout.describe
    target: str = "onnxruntime"
    version: int = FORMAT_VERSION
    # The fixed values that a call must repeat, since the model would use others if left out.
    required: list[str] = field(default_factory=list)
    cache: list[str] = field(default_factory=list)  # inputs that are empty if all are left out

    def to_json(self) -> str:
        fields = asdict(self)
        for name in ("required", "cache"):
            if not fields[name]:  # so that versions of qatsync without it can read the file
                del fields[name]
        return json.dumps(fields, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        if fields["version"] > FORMAT_VERSION:
            raise ValueError(
                f"the file has format version {fields['version']}, and this qatsync reads up to "
                f"{FORMAT_VERSION}; upgrade qatsync"
            )
        return cls(**fields)

    def feed(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The file's inputs by name. Keywords may be the model's or the file's."""
        feed: dict[str, Any] = {}
        names = list(dict.fromkeys(self.inputs.values()))
        given = dict(trees.leaves(caches.opened(by_name(self.positional, args, kwargs))))
        for path, value in given.items():
            if path in self.inputs or path in names:
                name = self.inputs.get(path, path)
                if name in feed and not _same(feed[name], value):
                    raise ValueError(f"the file was exported for {path} and {name} being the same")
                feed[name] = value
            elif path in self.fixed and self.fixed[path] != repr(value):
                raise ValueError(
                    f"the file was exported with {path}={self.fixed[path]}, and cannot take another"
                )
            elif path not in self.fixed and value is not None:
                packed = path.partition(".")[2] in (*self.inputs, *names)
                hint = ". Pass a dict of them with **" if packed else ""
                raise TypeError(
                    f"the file has no input {path!r}; it takes {', '.join(names)}{hint}"
                )
        missing = [name for name in names if feed.get(name) is None]
        if missing and missing != self.cache:
            raise TypeError(f"the file also needs {', '.join(missing)}")
        if left_out := [
            f"{path}={self.fixed[path]}" for path in self.required if path not in given
        ]:
            raise TypeError(
                f"the file was exported with {', '.join(left_out)}, which the model does not use "
                "by default. Pass the same, or export again without it."
            )
        return feed


def by_name(positional: list[str], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = [*positional, *(f"input_{index}" for index in range(len(positional), len(args)))]
    named = dict(zip(names, args, strict=False))
    if twice := named.keys() & kwargs.keys():
        raise TypeError(f"got {', '.join(sorted(twice))} both by position and by name")
    return {**named, **kwargs}


def as_input(value: Any, name: str, dtype: torch.dtype) -> Tensor:
    """On the CPU, contiguous and in the file's type, if that loses nothing but precision."""
    tensor = torch.as_tensor(value).detach()
    # Integers for floats are most often images that were not normalised.
    if tensor.is_floating_point() != dtype.is_floating_point or (
        not dtype.is_floating_point and torch.promote_types(tensor.dtype, dtype) != dtype
    ):
        raise TypeError(f"{name} must be {dtype}, not {tensor.dtype}")
    return tensor.to("cpu", dtype).contiguous()


def _same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, Tensor) and isinstance(b, Tensor) and a.equal(b))
