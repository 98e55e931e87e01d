"""ONNX Runtime on a CPU, which runs an op on integers when its inputs and output are quantized."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from qatsync.capture.graph import Node
from qatsync.formats.integer import Integer
from qatsync.formats.scaled import WeightFormat
from qatsync.formats.specs import Weights
from qatsync.ops.base import Op
from qatsync.ops.layers import Conv, ConvTranspose
from qatsync.targets.base import Target
from qatsync.targets.between_layers import BetweenLayers
from qatsync.targets.selection import Selection

# Without VNNI, x86 adds two uint8 x int8 products in 16 bits, and 2 * 255 * 64 just fits.
SAFE_WEIGHT = 64
_INTEGER_KERNELS = frozenset(["add", "avg_pool", "cat", "leaky_relu", "mul", "sigmoid", "silu"])
_ACTIVATION_FUNCTIONS = frozenset(["hardsigmoid", "hardswish", "hardtanh", "relu"])


def is_stem(channels: int, kernel: Sequence[int]) -> bool:
    """Whether a convolution's windows are made of short runs of values, as an image's are."""
    return channels <= 3 and channels * kernel[-1] < 32


@dataclass(frozen=True)
class OnnxRuntime(Target):
    weight_limit: int

    signed_activations: ClassVar[bool] = False
    scales_inputs: ClassVar[bool] = True

    def weight_format(self, spec: Weights, axis: int, shape: tuple[int, ...]) -> WeightFormat:
        fmt = super().weight_format(spec, axis, shape)
        if not isinstance(fmt.number, Integer):
            return fmt
        qmax = min(fmt.number.qmax, self.weight_limit)
        # It takes negative scales for groups, so those can use the lowest code too.
        full_range = fmt.group_size is not None and spec.bits < 8
        return replace(fmt, number=Integer(-qmax - full_range, qmax))

    def quantizes_input(self, op: Op) -> bool:
        return super().quantizes_input(op) and not isinstance(op, ConvTranspose)

    def bias_gain(self, weight: WeightFormat) -> int | None:
        """The power of two by which a file widens narrow codes, to give the bias finer steps."""
        if not isinstance(weight.number, Integer) or weight.group_size is not None:
            return None
        return 2 ** max((SAFE_WEIGHT // weight.number.qmax).bit_length() - 1, 0)

    def time_saved(self, conv: Node, can_pad: bool) -> float:
        """With VNNI. benchmarks/layer_rules.py sets these rules beside measurements."""
        assert conv.weight_shape is not None
        outputs, per_group, *kernel = conv.weight_shape
        channels, window = conv.input_shape[-1 - len(kernel)], math.prod(kernel)
        products = per_group * window  # all figures are for one output value
        if is_stem(channels, kernel):  # it visits each place of a window for up to 64 outputs
            saved = products - (600 if len(kernel) > 2 else 100) * window / min(outputs, 64)
        elif per_group == 1:
            is_aligned = outputs == channels and (can_pad or channels % 16 == 0)
            saved = -12 * window if not is_aligned else -5 * window if channels < 32 else 0
        elif per_group < min(channels, 32):  # each group gathers its windows by itself
            saved = -products * (64 / per_group if per_group < 16 else 0.4)
        else:  # a concatenation, which is what prevents padding, is slower on integers too
            saved = products * (0.7 if outputs >= 32 else 0.35) - (0 if can_pad else 12)
        return saved * conv.outputs

    def conversion_time(self, entering: int, leaving: int) -> float:
        """Besides rounding, the two kinds of kernel lay out their channels differently."""
        return 45.0 * entering + 35.0 * leaving

    def select(self, selection: Selection) -> None:
        """An op between layers runs on integers if what it reads is quantized in any case.

        That keeps masks, residual streams around a layer norm and post-processing in float.
        """
        kernels = _INTEGER_KERNELS | {"hardswish"} if selection.placement > 1 else _INTEGER_KERNELS
        between = BetweenLayers(selection, kernels, _ACTIVATION_FUNCTIONS)
        for key, node in selection.nodes.items():
            if (fmt := selection.int8_format(key)) is None:
                continue
            if isinstance(node.op, Conv) and key in selection.layers:
                selection.quantize_output(key, fmt)  # it has no kernel with a float output
            elif not between.can_run_on_integers(key):
                continue
            elif key.kind == "silu" and selection.placement > 1:
                selection.run_between_sites(key, fmt)  # faster than a table and a product
            else:
                selection.run_on_integers(key, fmt)


TARGETS = OnnxRuntime("onnxruntime", SAFE_WEIGHT), OnnxRuntime("onnxruntime-vnni", 127)
