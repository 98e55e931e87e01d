"""The arithmetic of a trace: it leaves a marker wherever training rounds, to be lowered later."""

import math
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset21
from torch import Tensor

from qatsync.backends import dispatch
from qatsync.formats import reference
from qatsync.formats.reference import Clamp, Norm
from qatsync.formats.scaled import ActivationFormat, StoredScales, WeightFormat
from qatsync.ops.base import LayerCall
from qatsync.ops.sites import ActivationSite, OpPlan, WeightSite
from qatsync.runtime.notices import some
from qatsync.runtime.quantizer import Context, Quantizer, about_float_input, fits, scales_in
from qatsync.runtime.state import Root
from qatsync.targets import TARGETS
from qatsync.targets.base import Target

DOMAIN = "qatsync"
ACTIVATION, WEIGHT = "Activation", "Weight"


@dataclass(frozen=True)
class ActivationMark:
    name: str
    target: Target
    format: ActivationFormat
    scale: float
    zero_point: int
    clamp: Clamp | None


@dataclass(frozen=True)
class WeightMark:
    name: str
    target: Target
    format: WeightFormat
    eps: float | None  # of the batch norm to fold in
    stored: StoredScales | None = field(compare=False)
    model: int  # tells apart the sites of several prepared models


class Marks:
    """What the markers stand for. Each has its place in ``items`` as its attribute ``index``."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self.without_range: dict[str, bool] = {}  # whether each has seen data, all of it zeros
        self.float_inputs: dict[str, str] = {}
        self.provisional: set[str] = set()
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
        return notes

    def index(self, mark: ActivationMark | WeightMark) -> int:
        if mark not in self._indices:
            self._indices[mark] = len(self.items)
            self.items.append(mark)
        return self._indices[mark]


# torch.onnx.ops.symbolic would lose the strides, which a later view may rely on.
@torch.library.custom_op("qatsync::mark_activation", mutates_args=())
def _mark_activation(x: Tensor, index: int) -> Tensor:
    return x.clone()


_mark_activation.register_fake(lambda x, index: torch.empty_like(x))


def _activation_node(x: Any, index: int) -> Any:
    marked: Any = opset21.Identity(x)
    node = marked.producer()
    node.domain, node.op_type, node.version = DOMAIN, ACTIVATION, 1
    node.attributes["index"] = ir.AttrInt64("index", index)
    return marked


TRANSLATIONS: dict[Any, Any] = {torch.ops.qatsync.mark_activation.default: _activation_node}


class Marking(Quantizer):
    def __init__(self, root: Root, marks: Marks) -> None:
        plan = root._qatsync.plan
        self.marks, self.target = marks, plan.target
        marks.uncalibrated |= bool(plan.sites) and not root.qatsync_updates.any()
        # Read now, since buffers have no values while tracing.
        self._updates = root.qatsync_updates.tolist()
        self._stored = {
            site.name: scales_in(root, site, torch.device("cpu")) for site in plan.weights
        }
        self._scales = [
            [x.item() for x in reference.scale_and_zero_point(span, site.format)]
            for site, span in zip(plan.sites, root.qatsync_ranges, strict=False)
        ]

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
            y = _mark_activation(x.float(), self.marks.index(mark)).to(x.dtype)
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
        mark = WeightMark(site.name, self.target, site.format, eps, stored, id(context.root))
        inputs = [weight] if norm is None else [weight, bias, *norm[:4]]
        shapes = [weight.shape] if norm is None else [weight.shape, weight.shape[:1]]
        outputs = torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::{WEIGHT}",
            inputs,
            {"index": self.marks.index(mark)},
            dtypes=[weight.dtype] * len(shapes),
            shapes=shapes,
            version=1,
        )
        return outputs[0], bias if norm is None else outputs[1]
