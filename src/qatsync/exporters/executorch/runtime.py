"""A .pte file as a callable."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from qatsync.exporters import output_layout
from qatsync.exporters.interface import Interface, as_input
from qatsync.exporters.verify import FLOAT_NOISE

with warnings.catch_warnings(action="ignore"):  # it says that it is experimental
    from executorch.runtime import Runtime

__all__ = ["METADATA_METHOD", "Input", "Metadata", "Program", "Runtime"]

METADATA_METHOD = "get_qatsync_metadata"


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    shape: list[int]
    dynamic: list[int]  # the axes that may be shorter


@dataclass(frozen=True)
class Metadata:
    """What a constant method of the file returns, as JSON."""

    interface: Interface
    inputs: list[Input]
    outputs: list[str]
    rows_are_independent: bool  # so that a batch can be run in parts
    layers: list[str | None]  # the name of each convolution and linear layer, as XNNPACK runs them

    def to_json(self) -> str:
        return json.dumps(asdict(self) | {"interface": json.loads(self.interface.to_json())})

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        interface = Interface.from_json(json.dumps(fields["interface"]))
        inputs = [Input(**each) for each in fields["inputs"]]
        return cls(**fields | {"interface": interface, "inputs": inputs})


class Program:
    """Takes the model's arguments and returns its outputs. ``method`` is ExecuTorch's own."""

    noise = FLOAT_NOISE

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise FileNotFoundError(f"there is no file at {path}")
        try:
            # From bytes, since a file that is mapped could be neither replaced nor deleted.
            self._program = Runtime.get().load_program(path.read_bytes())
            if METADATA_METHOD not in self._program.method_names:
                raise ValueError("qatsync did not write it; use executorch.runtime")
            (text,) = self._program.load_method(METADATA_METHOD).execute([])
            self.metadata = Metadata.from_json(text)
            self.method = self._program.load_method("forward")
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"cannot load {path.name}: {error}") from error
        self.output_names = self.metadata.outputs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self._in_order(args, kwargs)
        outputs = self._run_in_parts(inputs) if self._needs_parts(inputs) else self.run(inputs)
        moved = (each.to(inputs[0].device) for each in outputs)
        return output_layout.rebuild(self.metadata.interface.output, moved)

    def inputs(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        """What ``method`` takes for these arguments of the model."""
        return list(map(_checked, self._in_order(args, kwargs), self.metadata.inputs))

    def _in_order(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        # No axis can be empty here, so a cache has to be passed.
        feed = replace(self.metadata.interface, cache=[]).feed(args, kwargs)
        return [torch.as_tensor(feed[each.name]) for each in self.metadata.inputs]

    def _needs_parts(self, inputs: Sequence[Tensor]) -> bool:
        sizes = {len(x) if x.dim() else 0 for x in inputs}
        if not self.metadata.rows_are_independent or len(sizes) > 1 or 0 in sizes:
            return False
        return not all(_takes(each, 0, len(inputs[0])) for each in self.metadata.inputs)

    def _run_in_parts(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The last part is filled up with the last row."""
        count, size = len(inputs[0]), self.metadata.inputs[0].shape[0]
        rows = torch.arange(-(-count // size) * size).clamp(max=count - 1)
        parts = [self.run([x[part] for x in inputs]) for part in rows.split(size)]
        return [torch.cat(outputs)[:count] for outputs in zip(*parts, strict=True)]

    def run(self, inputs: Sequence[Any]) -> list[Tensor]:
        """The file's own outputs for its own inputs, both in the file's order."""
        tensors = [_checked(*pair) for pair in zip(inputs, self.metadata.inputs, strict=True)]
        try:
            return list(self.method.execute(tensors))
        except RuntimeError as error:
            shapes = ", ".join(str(list(x.shape)) for x in tensors)
            raise RuntimeError(f"ExecuTorch fails on {shapes}: {error}") from error


def _takes(wanted: Input, dim: int, size: int) -> bool:
    return 0 < size <= wanted.shape[dim] if dim in wanted.dynamic else size == wanted.shape[dim]


def _checked(value: Any, wanted: Input) -> Tensor:
    x = as_input(value, wanted.name, getattr(torch, wanted.dtype))
    if x.dim() != len(wanted.shape) or not all(
        _takes(wanted, *axis) for axis in enumerate(x.shape)
    ):
        sizes = (f"{'up to ' * (dim in wanted.dynamic)}{n}" for dim, n in enumerate(wanted.shape))
        raise ValueError(
            f"{wanted.name} must have shape [{', '.join(sizes)}], not {list(x.shape)}; export's "
            "dynamic_axes= says which axes may be shorter than the example's"
        )
    # ExecuTorch reads the layout from the strides, which say nothing on an axis of size 1.
    return x.flatten().view(x.shape)
