"""Any layer as a matrix product in each of its groups: rows of inputs times rows of weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from qatsync.ops import layers
from qatsync.ops.base import LayerCall, WeightedOp

_CONV = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_TRANSPOSED = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}


def is_convolution(op: WeightedOp) -> bool:
    return isinstance(op, layers.Conv | layers.ConvTranspose)


def groups_of(call: LayerCall) -> int | None:
    """None for a grouped transposed convolution, whose groups share their scales."""
    groups = _options(call)["groups"] if is_convolution(call.op) else 1
    return None if groups > 1 and isinstance(call.op, layers.ConvTranspose) else groups


def channel_axis(call: LayerCall) -> int:
    """Of the input and of the output, counted from the end."""
    return 1 - call.weight.dim() if is_convolution(call.op) else -1


def along(values: Tensor, axis: int) -> Tensor:
    """A vector, shaped to broadcast along an axis that is counted from the end."""
    return values.view(-1, *[1] * (-1 - axis))


def other_axes(x: Tensor, axis: int) -> list[int]:
    return [each for each in range(x.dim()) if each != axis % x.dim()]


class Layout(NamedTuple):
    """How a weight becomes ``(groups, outputs, inputs)``, and back."""

    shape: tuple[int, ...]
    axis: int  # of the output channels
    groups: int

    def matrices(self, weight: Tensor) -> Tensor:
        moved = weight.movedim(self.axis, 0)
        return moved.reshape(self.groups, len(moved) // self.groups, -1)

    def weight(self, matrices: Tensor) -> Tensor:
        """``matrices`` may have one row in each group, which then stands for all."""
        shape = list(self.shape)
        outputs = shape.pop(self.axis)
        rows = matrices.expand(self.groups, outputs // self.groups, -1)
        return rows.reshape(outputs, *shape).movedim(0, self.axis)

    def columns(self, by_channel: Tensor) -> Tensor:
        """A value for each input channel, as one row in each group."""
        kernel = torch.Size(self.shape[2:]).numel()
        return by_channel.repeat_interleave(kernel).view(self.groups, 1, -1)


def input_rows(call: LayerCall, limit: int, seed: int) -> Tensor:
    """At most ``limit`` of a call's input vectors or patches, as ``(groups, rows, inputs)``."""
    x = _patches(call) if is_convolution(call.op) else call.input.reshape(-1, call.input.shape[-1])
    places = x.shape[: x.dim() - call.weight.dim() + 1]
    if (count := places.numel()) > limit:
        # One from each of so many equal stretches, which covers all samples and needs no sort.
        generator = torch.Generator().manual_seed(seed)
        within = torch.randint(count // limit, (limit,), generator=generator, device="cpu")
        chosen = torch.arange(limit, device="cpu") * count // limit + within
        x, count = x[torch.unravel_index(chosen.to(x.device), places)], limit
    return x.reshape(count, groups_of(call) or 1, -1).transpose(0, 1)


def _options(call: LayerCall) -> dict[str, Any]:
    defaults = _TRANSPOSED if isinstance(call.op, layers.ConvTranspose) else _CONV
    return defaults | dict(zip(defaults, call.args[3:], strict=False)) | call.rest


def _patches(call: LayerCall) -> Tensor:
    """A view of the shape ``(samples, *positions, channels, *kernel)``."""
    kernel, options = call.weight.shape[2:], _options(call)
    x = call.input if call.input.dim() == call.weight.dim() else call.input[None]

    def each_axis(value: Any) -> list[int]:
        values = [value] if isinstance(value, int) else list(value)
        return values * (len(kernel) // len(values))

    strides, dilations = each_axis(options["stride"]), each_axis(options["dilation"])
    spans = [dilation * (size - 1) for dilation, size in zip(dilations, kernel, strict=True)]
    if options["padding"] == "same":
        pads = [(span // 2, span - span // 2) for span in spans]
    else:
        pads = [
            (pad, pad) for pad in each_axis(options["padding"] != "valid" and options["padding"])
        ]
    if transposed := isinstance(call.op, layers.ConvTranspose):
        # It is a convolution with the mirrored kernel, over an input with zeros in between.
        extras = zip(spans, pads, each_axis(options["output_padding"]), strict=True)
        pads = [(span - pad, span - pad + extra) for span, (pad, _), extra in extras]
        x, strides = _spread(x, strides), [1] * len(kernel)
    x = F.pad(x, [int(side) for pair in reversed(pads) for side in pair])
    axes = list(range(2, x.dim()))
    if transposed:  # mirroring the input mirrors each patch, and their order does not matter
        x = x.flip(axes)
    for axis, span, stride, dilation in zip(axes, spans, strides, dilations, strict=True):
        x = x.unfold(axis, span + 1, stride)[..., ::dilation]
    return x.movedim(1, len(kernel) + 1)


def _spread(x: Tensor, strides: list[int]) -> Tensor:
    sizes = [(size - 1) * stride + 1 for size, stride in zip(x.shape[2:], strides, strict=True)]
    spread = x.new_zeros(*x.shape[:2], *sizes)
    spread[tuple(slice(None, None, stride) for stride in (1, 1, *strides))] = x
    return spread
