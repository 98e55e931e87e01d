"""What a site does to a tensor. Calibration and export put their own in place of this one."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from qatsync.model import bias as biases
from qatsync.model.notices import warn_once
from qatsync.model.plan import Site, Step
from qatsync.quant import fake
from qatsync.quant.learned import Clip
from qatsync.quant.reference import Clamp, Norm

if TYPE_CHECKING:
    from qatsync.model.frame import Frame


class Arithmetic:
    """Fake quantization, as in training."""

    # False leaves weights, batch norms and SiLUs exactly as the float model computes them.
    quantizes = True

    def enter(self, root: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Called with the arguments whenever the model, or a part of it, is called from outside."""

    def activation(
        self,
        frame: "Frame",
        site: Site,
        x: Tensor,
        clamp: Clamp | None = None,
        in_place: bool = False,
    ) -> Tensor:
        """Quantize ``x``, after clamping it as a ReLU or hardtanh would."""
        if site.grid.dynamic_dims:
            return fake.dynamic_activation(x, site.grid)
        root = frame.root
        pending = _pending(frame)
        nudge = root.qatsync_nudges[site.row].to(x.device) if site.grid.learned else None
        return fake.activation(
            x,
            root.qatsync_ranges,
            pending,
            site.row,
            site.grid,
            clamp,
            in_place,
            nudge,
            frame.compiled,
        )

    def note_float_input(self, frame: "Frame", step: Step, maker: str) -> None:
        """Called when the op ``maker`` has come between a layer and its input's quantizer."""
        warn_once(f"{frame.state.plan.token}{step.name} input", about_float_input(step, maker))

    def fused_silu(self, frame: "Frame", step: Step, x: Tensor, in_place: bool) -> Tensor | None:
        """A shortcut for the gate and the output of a SiLU, which only training itself takes."""
        gate, output = step.gate, step.output
        if type(self) is not Arithmetic or gate is None or output is None or gate.grid.learned:
            return None
        ranges, rows = frame.root.qatsync_ranges, (gate.row, output.row)
        return fake.fused_silu(
            x, ranges, _pending(frame), rows, gate.grid, in_place, frame.compiled
        )

    def parameters(
        self, frame: "Frame", step: Step, weight: Tensor, bias: Tensor | None, norm: Norm | None
    ) -> tuple[Tensor, Tensor | None]:
        """The weight and bias to compute with. A recurrent op asks once for each of its weights."""
        assert step.weight is not None
        root, site, clip = frame.root, step.bias_site, clip_of(frame, step, weight)
        rounded, bias = fake.layer_parameters(weight, bias, step.weight, norm, clip)
        # Rounding the bias moves one code in thousands: too few to learn from, so a training step
        # saves the launches, but enough to show in the predictions of a deep network.
        if root.training or frame.module.training or site is None or bias is None:
            return rounded, bias
        if weight.numel() == 0:
            return rounded, bias
        scales = biases.weight_scales(weight, step.weight, norm, clip)
        return rounded, biases.rounded(bias, scales, root.qatsync_ranges[site.row], site.grid)


def about_float_input(step: Step, maker: str) -> str:
    return (
        f"{step.name} gets its input in float, from a '{maker}' that prepare did not see there. "
        "Prepare the model with an input that takes this path in more_examples=."
    )


def _pending(frame: "Frame") -> Tensor | None:
    """Where to record what a site sees, if it observes."""
    root = frame.root
    observes = (root.training or frame.module.training) and not frame.state.frozen_ranges
    return root._qatsync_pending if observes else None


def clip_of(frame: "Frame", step: Step, weight: Tensor) -> Clip | None:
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
    nudge = root.qatsync_nudges[first + clips.start : first + clips.stop]
    return Clip(root.qatsync_clips[clips.start : clips.stop], nudge.to(weight.device))
