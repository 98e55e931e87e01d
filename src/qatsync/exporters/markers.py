"""The arithmetic of a trace: it leaves a marker op wherever training rounds.

The markers belong to no runtime. An exporter traces a call inside ``marking``, and then replaces
each marker by what its runtime needs, from the mark that the marker's ``index`` points to.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qatsync.backends import dispatch
from qatsync.formats import reference
from qatsync.formats.reference import Clamp, Norm
from qatsync.formats.scaled import ActivationFormat, StoredScales, WeightFormat
from qatsync.ops.base import Keywords, LayerCall, WeightedOp
from qatsync.ops.sites import ActivationSite, OpPlan, WeightSite
from qatsync.runtime.notices import some
from qatsync.runtime.quantizer import Context, Quantizer, about_float_input, fits, scales_in
from qatsync.runtime.state import Root, computing_with, roots
from qatsync.runtime.tables import Tables
from qatsync.targets import TARGETS
from qatsync.targets.base import Target


@dataclass(frozen=True)
class ActivationMark:
    name: str
    target: Target
    format: ActivationFormat
    scale: float
    zero_point: int
    clamp: Clamp | None

    def code_limits(self) -> tuple[float, float]:
        """Rounding is monotonic, so clamping before it is clamping to the codes of the two ends."""
        number = self.format.number
        ends = torch.tensor(self.clamp or (-math.inf, math.inf), dtype=torch.float32)
        codes = number.round(ends / self.scale) + self.zero_point
        low, high = codes.clamp(number.qmin, number.qmax).tolist()
        return low, high


@dataclass(frozen=True)
class WeightMark:
    name: str
    target: Target
    format: WeightFormat
    eps: float | None  # of the batch norm to fold in
    stored: StoredScales | None = field(compare=False)
    model: int  # tells apart the sites of several prepared models
    axis: int = 0  # of the channels that the batch norm scales
    has_input_site: bool = True  # or else the recipe has its layer compute in float


def not_constant(mark: WeightMark) -> ValueError:
    return ValueError(
        f"the weight of {mark.name} depends on the input or its size, so it cannot be stored as "
        "integers. Fix that size with dynamic_axes=, or keep the module in float with "
        "Recipe(overrides=...)."
    )


class Marks:
    """What the markers stand for. Each has its place in ``items`` as its ``index``."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self.without_range: dict[str, bool] = {}  # whether each has seen data, all of it zeros
        self.float_inputs: dict[str, str] = {}
        self.provisional: set[str] = set()
        self.too_wide: set[str] = set()  # layers whose sums an integer kernel could not hold
        self.uncalibrated = False
        self._indices: dict[Any, int] = {}

    def target(self) -> str:
        """The target. If parts of the model differ, that which asks most of ONNX Runtime."""
        names = (mark.target.name for mark in self.items)
        return max(names, key=list(TARGETS).index, default="onnxruntime")

    def notes(self) -> list[str]:
        notes = list(self.float_inputs.values())
        if self.uncalibrated:
            notes.append(
                "the model was neither calibrated nor trained, so the file has the ranges of "
                "prepare's example. Run some batches inside `with qatsync.calibrate(model):` first."
            )
        elif self.provisional:
            notes.append(
                f"{some(sorted(self.provisional))} were neither calibrated nor trained, so the "
                "file has the ranges of prepare's example there. Calibrate with inputs that reach "
                "every branch."
            )
        if names := [name for name, has_data in self.without_range.items() if not has_data]:
            notes.append(
                f"{some(names)} saw no data, so the file has float there, as training does. "
                "Calibrate with inputs that reach every branch."
            )
        if names := [name for name, has_data in self.without_range.items() if has_data]:
            notes.append(
                f"{some(names)} saw only zeros, so the file has float there, as training does. "
                "That costs only speed, and is to be expected of a dead ReLU or a zero query."
            )
        if self.too_wide:
            notes.append(
                f"{some(sorted(self.too_wide))} add up so many products that an int32 could "
                "overflow, so the file runs them in float, with the same values. That costs only "
                "speed. Fewer inputs for each output, or fewer bits for their weights, avoid it."
            )
        return notes

    def index(self, mark: ActivationMark | WeightMark) -> int:
        if mark not in self._indices:
            self._indices[mark] = len(self.items)
            self.items.append(mark)
        return self._indices[mark]


@torch.library.custom_op("qatsync::mark_activation", mutates_args=())
def mark_activation(x: Tensor, index: int) -> Tensor:
    """``x``, to be clamped and quantized. It keeps its strides, which a later view may rely on."""
    return x.clone()


@torch.library.custom_op("qatsync::mark_weight", mutates_args=())
def mark_weight(weight: Tensor, index: int) -> Tensor:
    """``weight``, to be quantized."""
    return weight.clone(memory_format=torch.contiguous_format)


@torch.library.custom_op("qatsync::mark_folded", mutates_args=())
def mark_folded(
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    index: int,
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a layer whose weight is quantized, and then absorbs a batch norm."""
    raise NotImplementedError("this marker has a shape and no values: replace it before running")


mark_activation.register_fake(lambda x, index: torch.empty_like(x))
mark_weight.register_fake(lambda weight, index: weight.new_empty(weight.shape))
mark_folded.register_fake(lambda w, _, mean, *__: (w.new_empty(w.shape), w.new_empty(mean.shape)))


@contextmanager
def marking(model: nn.Module, marks: Marks) -> Iterator[None]:
    """Have the prepared models in ``model`` leave markers. Those that are disabled stay so."""
    with ExitStack() as stack:
        for root in roots(model):
            if root._qatsync.quantizer is not None:
                stack.enter_context(computing_with(root, Marking(root, marks)))
        yield


class Marking(Quantizer):
    folds_transposed = True

    def __init__(self, root: Root, marks: Marks) -> None:
        plan = root._qatsync.plan
        self.marks, self.target = marks, plan.target
        marks.uncalibrated |= bool(plan.sites) and not root.qatsync_updates.any()
        # Read now, since buffers have no values while tracing.
        self._updates = root.qatsync_updates.tolist()
        self._stored = {
            site.name: scales_in(root, site, torch.device("cpu")) for site in plan.weights
        }
        self._axes = {
            own.weight.name: op.axis
            for key, own in plan.ops.items()
            if own.weight and isinstance(op := plan.graph.nodes[key].op, WeightedOp)
        }
        self._with_input_sites = {
            own.weight.name
            for own in plan.ops.values()
            if own.weight and (own.inputs or own.rounded_before)
        }
        self._scales = [
            [x.item() for x in reference.scale_and_zero_point(span, site.format)]
            for site, span in zip(plan.sites, root.qatsync_ranges, strict=False)
        ]

    def enter(self, root: Tables, args: tuple[object, ...], kwargs: Keywords) -> None:
        """This tracer is our own, so there is nothing to warn of."""

    def activation(
        self,
        context: Context,
        site: ActivationSite,
        x: Tensor,
        clamp: Clamp | None = None,
        in_place: bool = False,
    ) -> Tensor:
        if site.format.dynamic_dims:  # QuantizeLinear has no such form, so this is plain arithmetic
            return dispatch.dynamic_activation(x, site.format)
        scale, zero_point, usable = self._scales[site.row]
        if usable and math.isfinite(zero_point):
            mark = ActivationMark(
                site.name, self.target, site.format, scale, int(zero_point), clamp
            )
            y = mark_activation(x.float(), self.marks.index(mark)).to(x.dtype)
            if not self._updates[site.row]:
                self.marks.provisional.add(site.name)
        else:
            self.marks.without_range[site.name] = self._updates[site.row] > 0
            y = reference.clamped(x, clamp)
        return x.copy_(y) if in_place and y is not x else y

    def note_float_input(self, context: Context, plan: OpPlan, maker: str) -> None:
        self.marks.float_inputs[plan.name] = about_float_input(plan, maker)

    def bias(self, context: Context, call: LayerCall, bias: Tensor, norm: Norm | None) -> Tensor:
        return bias  # the exporter rounds it

    def weight(
        self,
        context: Context,
        site: WeightSite,
        weight: Tensor,
        bias: Tensor | None,
        norm: Norm | None,
    ) -> tuple[Tensor, Tensor | None]:
        if weight.numel() == 0:
            return reference.layer_parameters(weight, bias, site.format, norm)
        stored = self._stored[site.name] if fits(site, weight) else None
        eps = None if norm is None else norm.eps
        mark = WeightMark(
            site.name,
            self.target,
            site.format,
            eps,
            stored,
            id(context.root),
            axis=self._axes[site.name],
            has_input_site=site.name in self._with_input_sites,
        )
        if norm is None:
            return mark_weight(weight, self.marks.index(mark)), bias
        return mark_folded(weight, bias, *norm[:4], self.marks.index(mark))
