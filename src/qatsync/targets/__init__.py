"""What each runtime needs from a quantized graph."""

from dataclasses import dataclass, replace

from qatsync.formats.specs import ActivationFormat, Activations, WeightFormat, Weights


@dataclass(frozen=True)
class Target:
    name: str
    # Whether an op becomes an integer kernel only if its output is quantized as well as its inputs.
    both_sides: bool
    signed_activations: bool
    weight_limit: int
    negative_scales: bool = False  # whether a group of weights may have one

    def activation_grid(self, activations: Activations, sample_dims: int) -> ActivationFormat:
        codes = 2**activations.bits
        qmin = -codes // 2 if self.signed_activations else 0
        dynamic_dims = sample_dims if activations.dynamic else 0
        return ActivationFormat(qmin, qmin + codes - 1, activations.learned, dynamic_dims)

    def weight_grid(self, weights: Weights, axis: int, shape: tuple[int, ...]) -> WeightFormat:
        qmax = min(2 ** (weights.bits - 1) - 1, self.weight_limit)
        if weights.per == "tensor":
            return WeightFormat(weights.bits, qmax, None, None, weights.learned)
        size = weights.group_size
        if weights.per == "channel" or len(shape) != 2 or shape[1 - axis] % size:
            return WeightFormat(weights.bits, qmax, axis, None, weights.learned)
        full_range = self.negative_scales and weights.bits < 8
        return WeightFormat(weights.bits, qmax, axis, size, weights.learned, full_range)


# Without VNNI, x86 adds two uint8 x int8 products in 16 bits, and 2 * 255 * 64 just fits.
_ONNX_RUNTIME = Target(
    "onnxruntime", both_sides=True, signed_activations=False, weight_limit=64, negative_scales=True
)
_TARGETS = (
    _ONNX_RUNTIME,
    replace(_ONNX_RUNTIME, name="onnxruntime-vnni", weight_limit=127),
    Target("tensorrt", both_sides=False, signed_activations=True, weight_limit=127),
)
TARGETS = {target.name: target for target in _TARGETS}


def get_target(name: str) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ValueError(f"unknown target {name!r}; the targets are {', '.join(TARGETS)}")
    return TARGETS[name]
