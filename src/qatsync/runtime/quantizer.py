"""What a site does to a tensor. Calibration and export put their own in place of this one."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from qatsync.backends import dispatch
from qatsync.formats.learned import Clip
from qatsync.formats.reference import Clamp, Norm
from qatsync.planning.plan import ActivationSite, OpPlan
from qatsync.runtime import bias as biases
from qatsync.runtime.notices import warn_once

if TYPE_CHECKING:
    from qatsync.runtime.frame import Frame


class Quantizer:
    """Fake quantization, as in training."""

    # False leaves weights, batch norms and SiLUs exactly as the float model computes them.
    quantizes = True

    def enter(self, root: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Called with the arguments whenever the model, or a part of it, is called from outside."""

    def activation(
        self,
        frame: "Frame",
        site: ActivationSite,
        x: Tensor,
        clamp: Clamp | None = None,
        in_place: bool = False,
    ) -> Tensor:
        """Quantize ``x``, after clamping it as a ReLU or hardtanh would."""
        if site.grid.dynamic_dims:
            return dispatch.dynamic_activation(x, site.grid)
        root = frame.root
        pending = _pending(frame)
        log_scale_delta = root.qatsync_nudges[site.row].to(x.device) if site.grid.learned else None
        return dispatch.activation(
            x,
            root.qatsync_ranges,
            pending,
            site.row,
            site.grid,
            clamp,
            in_place,
            log_scale_delta,
            frame.compiled,
        )

    def note_float_input(self, frame: "Frame", step: OpPlan, maker: str) -> None:
        """Called when the op ``maker`` has come between a layer and its input's quantizer."""
        warn_once(f"{frame.state.plan.token}{step.name} input", about_float_input(step, maker))

    def fused_silu(self, frame: "Frame", step: OpPlan, x: Tensor, in_place: bool) -> Tensor | None:
        """A shortcut for the gate and the output of a SiLU, which only training itself takes."""
        gate, output = step.gate, step.output
        if type(self) is not Quantizer or gate is None or output is None or gate.grid.learned:
            return None
        ranges, rows = frame.root.qatsync_ranges, (gate.row, output.row)
        return dispatch.fused_silu(
            x, ranges, _pending(frame), rows, gate.grid, in_place, frame.compiled
        )

    def parameters(
        self, frame: "Frame", step: OpPlan, weight: Tensor, bias: Tensor | None, norm: Norm | None
    ) -> tuple[Tensor, Tensor | None]:
        """The weight and bias to compute with. A recurrent op asks once for each of its weights."""
        assert step.weight is not None
        root, site, clip = frame.root, step.bias_site, clip_of(frame, step, weight)
        rounded, bias = dispatch.layer_parameters(weight, bias, step.weight, norm, clip)
        # Rounding the bias moves one code in thousands: too few to learn from, so a training step
        # saves the launches, but enough to show in the predictions of a deep network.
        if root.training or frame.module.training or site is None or bias is None:
            return rounded, bias
        if weight.numel() == 0:
            return rounded, bias
        scales = biases.weight_scales(weight, step.weight, norm, clip)
        return rounded, biases.rounded(bias, scales, root.qatsync_ranges[site.row], site.grid)


def about_float_input(step: OpPlan, maker: str) -> str:
    return (
        f"{step.name} gets its input in float, from a '{maker}' that prepare did not see there. "
        "Prepare the model with an input that takes this path in more_examples=."
    )


def _pending(frame: "Frame") -> Tensor | None:
    """Where to record what a site sees, if it observes."""
    root = frame.root
    observes = (root.training or frame.module.training) and not frame.state.frozen_ranges
    return root._qatsync_pending if observes else None


def clip_of(frame: "Frame", step: OpPlan, weight: Tensor) -> Clip | None:
    """The learned ratios of a step's weight, if it has any."""
    clips, root = step.clips, frame.root
    if clips is None or step.weight is None:
        return None
    if step.weight.axis is not None and weight.shape[step.weight.axis] != clips.stop - clips.start:
        warn_once(
            f"{frame.state.plan.token}{clips.name} clips",
            f"{clips.name} has another number of channels than prepare saw, so its weight scales "
            "are not learned. Prepare the model after any change to its layers.",
        )
        return None
    first = len(root.qatsync_ranges)
    log_scale_delta = root.qatsync_nudges[first + clips.start : first + clips.stop]
    return Clip(root.qatsync_clips[clips.start : clips.stop], log_scale_delta.to(weight.device))
