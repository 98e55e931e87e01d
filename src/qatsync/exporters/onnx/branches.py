"""Python control flow on tensors: the model is traced once for each way that it can go."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qatsync.exporters import sources
from qatsync.exporters.onnx import editing
from qatsync.exporters.sources import Line

MOST_PATHS = 16
_MOST_DECISIONS = 256


class ControlFlowError(ValueError):
    def __init__(self, line: Line | None, problem: str) -> None:
        super().__init__(
            f"cannot export {line or 'the model'}: {problem}. Export keeps every branch of "
            f"`if tensor:`, up to {MOST_PATHS} paths through the model. Use that, torch.where or "
            "torch.cond, with no .item(), int() or float() in the condition. If the line is in "
            "post-processing that you cannot change, export a module that holds the model and "
            "calls only the parts before it."
        )


@dataclass(frozen=True)
class Path:
    """One way through the model. The graph's last outputs are the conditions that lead there."""

    model: ir.Model
    choices: list[bool]


class Recording(TorchFunctionMode):
    """Notes how each line last decided, so that the first trace goes the example's way."""

    def __init__(self) -> None:
        self.habits: dict[Line | None, bool] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is Tensor.__bool__:
            self.habits[sources.running_line()] = result
        return result


class Deciding(TorchFunctionMode):
    """Answers for tensors that have no values: first as it is told, and then from habit."""

    def __init__(self, told: Sequence[bool], habits: Mapping[Line | None, bool]) -> None:
        self.told, self.habits = told, habits
        self.choices: list[bool] = []
        self.conditions: list[Tensor] = []
        self.lines: list[Line | None] = []

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is not Tensor.__bool__:
            return func(*args, **(kwargs or {}))
        line, depth = sources.running_line(), len(self.choices)
        if depth == _MOST_DECISIONS:
            raise ControlFlowError(line, "how often it runs depends on the data")
        habit = self.habits.get(line, False)
        self.choices.append(self.told[depth] if depth < len(self.told) else habit)
        self.conditions.append(args[0].to(torch.bool, copy=True).reshape(()))
        self.lines.append(line)
        return self.choices[-1]


def explore(
    trace: Callable[[Deciding], ir.Model], habits: Mapping[Line | None, bool]
) -> list[Path]:
    """All paths, except those on which the model raises an error of its own."""
    paths: list[Path] = []
    waiting: list[list[bool]] = [[]]
    rejections: list[Exception] = []
    while waiting:
        mode = Deciding(waiting.pop(), habits)
        try:
            path = Path(trace(mode), mode.choices)
            known = _constant_conditions(path)
        except Exception as error:
            if not mode.choices or not sources.is_deliberate(error):
                raise
            path, known = None, [None] * len(mode.choices)
            rejections.append(error)
        for depth, (choice, value) in enumerate(zip(mode.choices, known, strict=True)):
            if depth >= len(mode.told) and value != choice:
                waiting.append([*mode.choices[:depth], not choice])
            if value not in (None, choice):
                path = None
                break
        if path is not None:
            paths.append(path)
        if len(paths) > MOST_PATHS:
            raise ControlFlowError(mode.lines[-1], "the data can take too many paths from there")
    if not paths:
        raise rejections[0]
    return paths


def _constant_conditions(path: Path) -> list[bool | None]:
    """The value of each condition that reads only parameters and buffers."""
    outputs = list(path.model.graph.outputs)
    values = map(editing.constant, outputs[len(outputs) - len(path.choices) :])
    return [None if value is None else bool(value) for value in values]
