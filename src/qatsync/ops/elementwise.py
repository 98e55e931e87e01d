"""The ops between layers, whose inputs and output a target may quantize."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from qatsync.ops.base import FLAGGED, Function, Keywords, Op, Rows, Runner
from qatsync.ops.sites import OpPlan, Span


@dataclass(frozen=True)
class Elementwise(Op):
    saves_result: bool = False  # autograd keeps the result, which so must not be overwritten

    def run(
        self, runner: Runner, plan: OpPlan, func: Function, args: list[Any], rest: Keywords
    ) -> Any:
        if plan.incoming is not None:
            args = [
                runner.quantize(plan.incoming, args[0], None, self.writes_to_input(args)),
                *args[1:],
            ]
        return self._run(runner, plan, func, args, rest)

    def _run(
        self, runner: Runner, plan: OpPlan, func: Function, args: list[Any], rest: Keywords
    ) -> Any:
        given = args[0]
        args = self.with_quantized_inputs(runner, plan, args)
        if not self.writes_to_input(args):
            return runner.quantize(plan.output, func(*args, **rest))
        if args[0] is given and not self.saves_result:
            return runner.quantize(plan.output, func(*args, **rest), None, True)
        if args[0] is given:
            args = [given.clone(), *args[1:]]
        return given.copy_(runner.quantize(plan.output, func(*args, **rest)))


@dataclass(frozen=True)
class Arithmetic(Elementwise):
    """A sum or a product. With a constant for each channel, it may be half of a frozen norm."""


@dataclass(frozen=True)
class Concatenation(Elementwise):
    def activations(self, args: list[Any]) -> list[Any]:
        return list(args[0])

    def with_activations(self, args: list[Any], values: list[Any]) -> list[Any]:
        return [values, *args[1:]]


@dataclass(frozen=True)
class Gated(Elementwise):
    """On integers it is two kernels, ``x * gate(x)``, with a site between them."""

    def gate(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def fused(self, runner: Runner, plan: OpPlan, x: Tensor, in_place: bool) -> Tensor | None:
        return None

    def _run(
        self, runner: Runner, plan: OpPlan, func: Function, args: list[Any], rest: Keywords
    ) -> Any:
        if not plan.inner:
            return super()._run(runner, plan, func, args, rest)
        given, in_place = args[0], self.writes_to_input(args)
        x = self.with_quantized_inputs(runner, plan, args)[0]
        if (y := self.fused(runner, plan, x, in_place and x is given)) is not None:
            return given.copy_(y) if in_place and y is not given else y
        if in_place and x is given:
            x = x.clone()
        gate = runner.quantize(plan.inner[0], self.gate(x))
        y = runner.quantize(plan.output, x * gate if runner.quantizes() else func(x))
        return given.copy_(y) if in_place else y


@dataclass(frozen=True)
class SiLU(Gated):
    def gate(self, x: Tensor) -> Tensor:
        return torch.sigmoid(x)

    def inner_sites(self, span: Span) -> dict[str, Span]:
        low, high = (0.5 + math.tanh(end / 2) / 2 for end in span)
        return {"gate": (low, high)}

    def fused(self, runner: Runner, plan: OpPlan, x: Tensor, in_place: bool) -> Tensor | None:
        return runner.fused_silu(plan, x, in_place)

    def run(
        self, runner: Runner, plan: OpPlan, func: Function, args: list[Any], rest: Keywords
    ) -> Any:
        if torch.compiler.is_compiling():
            y = runner.rounded_silu(plan, args[0], self.writes_to_input(args))
            if y is not None:
                return y
        return super().run(runner, plan, func, args, rest)


@dataclass(frozen=True)
class Hardswish(Gated):
    def gate(self, x: Tensor) -> Tensor:
        return F.hardsigmoid(x)

    def inner_sites(self, span: Span) -> dict[str, Span]:
        low, high = (min(max(0.5 + end / 6, 0.0), 1.0) for end in span)
        return {"gate": (low, high)}


_PAIR = dict.fromkeys(["input", "other"])
_SLOPED = {"input": None, "negative_slope": 0.01, "inplace": False}
_ADD, _MUL = (Arithmetic(kind, _PAIR, (0, 1)) for kind in ("add", "mul"))
_SIGMOID = Elementwise("sigmoid", limits=(-7.0, 7.0), saves_result=True)
_LEAKY_RELU = Elementwise("leaky_relu", saves_result=True)

ROWS: Rows = [
    (_ADD, [torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__]),
    (_ADD.as_in_place(), [Tensor.add_, Tensor.__iadd__]),
    (_MUL, [torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__]),
    (_MUL.as_in_place(), [Tensor.mul_, Tensor.__imul__]),
    (Concatenation("cat", {"tensors": ()}), [torch.cat, torch.concat, torch.concatenate]),
    (_SIGMOID, [torch.sigmoid, Tensor.sigmoid]),
    (_SIGMOID.as_in_place(), [torch.sigmoid_, Tensor.sigmoid_]),
    (replace(_LEAKY_RELU, params=_SLOPED), [F.leaky_relu]),
    (_LEAKY_RELU.as_in_place(), [F.leaky_relu_]),
    (Elementwise("avg_pool"), [F.avg_pool2d, F.adaptive_avg_pool2d]),
    (SiLU("silu", FLAGGED, limits=(-7.0, math.inf)), [F.silu]),
    (Hardswish("hardswish", FLAGGED, limits=(-4.0, math.inf)), [F.hardswish]),
    (Elementwise("hardsigmoid", FLAGGED, limits=(-4.0, 4.0)), [F.hardsigmoid]),
]
