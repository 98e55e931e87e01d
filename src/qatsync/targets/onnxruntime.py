"""ONNX Runtime on a CPU, which runs an op on integers when its inputs and output are quantized."""

from dataclasses import dataclass, replace
from typing import ClassVar

from qatsync.capture.graph import Key, Source
from qatsync.formats.integer import Integer
from qatsync.formats.scaled import WeightFormat
from qatsync.formats.specs import Weights
from qatsync.ops.base import Op
from qatsync.ops.layers import Conv, ConvTranspose
from qatsync.targets.base import Target
from qatsync.targets.selection import Selection

# Without VNNI, x86 adds two uint8 x int8 products in 16 bits, and 2 * 255 * 64 just fits.
SAFE_WEIGHT = 64
_INTEGER_KERNELS = frozenset(["add", "avg_pool", "cat", "leaky_relu", "mul", "sigmoid", "silu"])
_ACTIVATION_FUNCTIONS = frozenset(["hardsigmoid", "hardswish", "hardtanh", "relu"])


@dataclass(frozen=True)
class OnnxRuntime(Target):
    weight_limit: int

    signed_activations: ClassVar[bool] = False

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

    def select(self, selection: Selection) -> None:
        """An op between layers runs on integers if what it reads is quantized in any case.

        That keeps masks, residual streams around a layer norm and post-processing in float.
        """
        feeding, layer_inputs = _feeding_layers(selection), selection.layer_inputs()
        for key, node in selection.nodes.items():
            if (fmt := selection.int8_format(key)) is None:
                continue
            if isinstance(node.op, Conv) and key in selection.layers:
                selection.quantize_output(key, fmt)  # it has no kernel with a float output
            elif key.kind in _INTEGER_KERNELS and key in feeding:
                sources = {source for sources in node.inputs for source in sources}
                if all(s in layer_inputs or _follows_a_site(selection, s) for s in sources):
                    selection.run_on_integers(key, fmt)


def _feeding_layers(selection: Selection) -> set[Key]:
    """The ops between layers whose results reach a quantized input."""
    found: set[Key] = set()
    for key, node in reversed(list(selection.nodes.items())):
        is_between = key.kind in _INTEGER_KERNELS or key.kind in _ACTIVATION_FUNCTIONS
        if is_between and any(use in selection.inputs or use.key in found for use in node.users):
            found.add(key)
    return found


def _follows_a_site(selection: Selection, source: Source) -> bool:
    """Whether a value is quantized, or is an activation function of one that is."""
    if source.producer is None or source.producer in selection.outputs:
        return source.producer is not None
    before = selection.nodes[source.producer].inputs[0]
    is_function = source.producer.kind in _ACTIVATION_FUNCTIONS
    return is_function and all(each.producer in selection.outputs for each in before)


TARGETS = OnnxRuntime("onnxruntime", SAFE_WEIGHT), OnnxRuntime("onnxruntime-vnni", 127)
