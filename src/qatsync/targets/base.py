"""What a runtime decides: the exact formats, where sites go, and how biases are rounded."""

from dataclasses import dataclass
from typing import ClassVar

from qatsync.formats.scaled import ActivationFormat, WeightFormat
from qatsync.formats.specs import Activations, Weights, number_format
from qatsync.ops.base import Op
from qatsync.ops.layers import Layer
from qatsync.targets.selection import Selection


@dataclass(frozen=True)
class Target:
    """By default: symmetric formats, sites on the inputs of layers only, and float biases."""

    name: str

    signed_activations: ClassVar[bool] = True

    def activation_format(self, spec: Activations, sample_dims: int) -> ActivationFormat:
        """``sample_dims`` is how many last axes one token or sample has."""
        number = number_format(spec, self.signed_activations)
        return ActivationFormat(number, spec.learned, sample_dims if spec.dynamic else 0)

    def weight_format(self, spec: Weights, axis: int, shape: tuple[int, ...]) -> WeightFormat:
        number = number_format(spec, signed=True).for_weights()
        if spec.per == "tensor":
            return WeightFormat(number, None, None, spec.learned)
        fits = spec.per == "group" and len(shape) == 2 and shape[1 - axis] % spec.group_size == 0
        return WeightFormat(number, axis, spec.group_size if fits else None, spec.learned)

    def quantizes_input(self, op: Op) -> bool:
        return isinstance(op, Layer)

    def select(self, selection: Selection) -> None:
        """Add the tensors that have to be quantized besides the inputs of layers."""

    def bias_gain(self, weight: WeightFormat) -> int | None:
        """For a layer with int8 inputs: ``IntegerBias.gain``, or None for a float bias."""
        return None
