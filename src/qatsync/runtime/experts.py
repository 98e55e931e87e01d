"""The frame of a module with experts. Whatever reads a stack gets it rounded, once in each call."""

from typing import Any

from torch import Tensor

from qatsync.ops.experts import EXPERTS, StackViews
from qatsync.ops.sites import OpPlan
from qatsync.ops.table import OPS
from qatsync.ops.weight_sources import Stacked
from qatsync.runtime.adapted import AdaptedFrame
from qatsync.runtime.changes import note_trained


class ExpertsFrame(AdaptedFrame):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.stacks: dict[str, tuple[OpPlan, Stacked]] = {}
        for plan in self.table.ops[EXPERTS.kind].items:
            if plan is not None and plan.weight is not None:
                stacked = plan.weight.sources[0].expression
                assert isinstance(stacked, Stacked)
                self.stacks[stacked.key.rpartition(".")[2]] = plan, stacked
        self.views = StackViews()
        self.multiplied: set[str] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = self._swapped(args), {k: self._swapped(v) for k, v in (kwargs or {}).items()}
        if (product := self.views.product(func, args)) is None:
            result = super().__torch_function__(func, types, args, kwargs)
            self.views.follow(func, args, result)
            return result
        if func in OPS:
            self._next_plan(OPS[func])  # it took a number when the model was captured
        self.multiplied.add(product.stack)
        operands, sites = list(args), self.stacks[product.stack][0].inputs
        if sites:
            tokens = operands[product.data].movedim(product.axis, -1)
            operands[product.data] = self.quantize(sites[0], tokens).movedim(-1, product.axis)
        return func(*operands, **kwargs)

    def _replaced(self) -> list[str]:
        return [*self.stacks, *super()._replaced()] if self.adapters else list(self.stacks)

    def _replacement(self, name: str, weight: Tensor) -> Tensor:
        weight = super()._replacement(name, weight)
        if name not in self.stacks:
            return weight
        plan, stacked = self.stacks[name]
        assert plan.weight is not None
        self.look_around()
        if self.root.training:
            note_trained(self.state.plan.token, plan.weight.name)
        rows = self.quantize_weight(plan.weight, stacked.as_rows(weight))
        rounded = stacked.as_stack(rows, len(weight))
        self.views.add(rounded, name)
        return rounded

    def check_counts(self) -> None:
        super().check_counts()
        for name, (plan, _) in self.stacks.items():
            if plan.inputs and name in self.in_place_of and name not in self.multiplied:
                self.warn_once(
                    f"{plan.name} input",
                    f"{plan.name} gets its input in float, since a kernel that qatsync cannot see "
                    "into multiplies by it. In transformers, choose "
                    "experts_implementation='grouped_mm'.",
                )
