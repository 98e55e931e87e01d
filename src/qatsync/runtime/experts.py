"""The frame of a module with experts. Whatever reads a stack gets it rounded, once in each call."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qatsync import _torch_private as private
from qatsync.backends import dispatch
from qatsync.formats.reference import is_transformed
from qatsync.formats.scaled import StoredScales, WeightFormat
from qatsync.ops import adapters
from qatsync.ops.adapters import LowRank
from qatsync.ops.experts import EXPERTS, StackViews
from qatsync.ops.sites import OpPlan
from qatsync.ops.table import OPS
from qatsync.ops.weight_sources import Stacked
from qatsync.runtime.adapted import AdaptedFrame
from qatsync.runtime.changes import note_trained
from qatsync.runtime.quantizer import stored_scales


def _rounded(
    stacked: Stacked,
    fmt: WeightFormat,
    stored: StoredScales | None,
    weight: Tensor,
    low_ranks: list[LowRank],
) -> Tensor:
    with torch.no_grad():
        rows = stacked.as_rows(adapters.merged(weight, low_ranks))
        rows = dispatch.layer_parameters(rows, None, fmt, None, stored)[0]
        return stacked.as_stack(rows, len(weight))


def _made_again(base: Tensor, make: Callable[[], Tensor]) -> AbstractContextManager[Any]:
    """Of the views of ``base``, autograd keeps only where they lie in what ``make`` returns."""
    known, dtype = id(base), base.dtype  # the hooks live as long as what they have packed

    def pack(tensor: Tensor) -> Any:
        is_view = id(private.base_of(tensor)) == known
        return (tensor.shape, tensor.stride(), tensor.storage_offset()) if is_view else tensor

    def unpack(packed: Any) -> Tensor:
        return packed if isinstance(packed, Tensor) else make().to(dtype).as_strided(*packed)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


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
            self.views.follow(func, args, kwargs, result)
            return result
        if func in OPS:
            self._next_plan(OPS[func])  # it took a number when the model was captured
        self.multiplied.add(product.stack)
        operands, sites = list(args), self.stacks[product.stack][0].inputs
        if sites:
            tokens = operands[product.data].movedim(product.axis, -1)
            operands[product.data] = self.quantize(sites[0], tokens).movedim(-1, product.axis)
        with self._not_keeping(product.stack, operands[product.weight]):
            return func(*operands, **kwargs)

    def _not_keeping(self, name: str, view: Tensor) -> AbstractContextManager[Any]:
        """Backward rounds a frozen or sharded stack again, since keeping it doubles the model.

        A loop over the experts would do that for each of them, so there the stack is kept.
        """
        weight, rounded = getattr(self.module, name), self.in_place_of[name]
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or is_transformed():
            return nullcontext()
        if weight.requires_grad and not self.state.workers.together:
            return nullcontext()
        if private.top_saved_tensors_hooks() is not None or type(view) is not Tensor:
            return nullcontext()
        base = private.base_of(rounded)
        if view.shape.numel() != rounded.numel() or private.base_of(view) is not base:
            return nullcontext()
        plan, stacked = self.stacks[name]
        assert plan.weight is not None
        stored = stored_scales(self, plan.weight, stacked.as_rows(weight))
        again = partial(
            _rounded, stacked, plan.weight.format, stored, weight, self._low_ranks(name)
        )
        return _made_again(base, again)

    def _replaced(self) -> list[str]:
        return [*self.stacks, *super()._replaced()] if self.adapters else list(self.stacks)

    def _replacement(self, name: str, weight: Tensor) -> Tensor:
        weight = super()._replacement(name, weight)
        if name not in self.stacks:
            return weight
        plan, stacked = self.stacks[name]
        assert plan.weight is not None
        self.look_around()
        if self._is_part_of_a_step():
            note_trained(self.root, self.state.plan.token, plan.weight.name)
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
