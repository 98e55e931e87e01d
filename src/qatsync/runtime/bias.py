"""The bias as an integer kernel holds it: in steps of the input's scale times the weight's."""

import torch
from torch import Tensor

from qatsync.formats import reference
from qatsync.formats.learned import Clip
from qatsync.formats.reference import Norm
from qatsync.formats.specs import ActivationFormat, WeightFormat
from qatsync.targets import TARGETS

SAFE_WEIGHT = TARGETS["onnxruntime"].weight_limit
_FINEST = 2**23  # with more steps than this, float32 has nothing to round


def gain_of(grid: WeightFormat) -> int:
    """The power of two by which a file widens narrow codes, to give the bias finer steps."""
    return 2 ** max((SAFE_WEIGHT // grid.qmax).bit_length() - 1, 0)


def weight_scales(
    weight: Tensor, grid: WeightFormat, norm: Norm | None, clip: Clip | None
) -> Tensor:
    """Those of the file, for each output channel or for all."""
    # A weight's largest values have the scales of the whole, and are far quicker to round.
    others = list(range(1, weight.dim()))
    largest = weight.detach().abs().amax(others, keepdim=True)
    _, scale = reference.quantize_weight(largest, grid, None if clip is None else clip.ratio)
    scale = scale.flatten() / gain_of(grid)
    return scale if norm is None else scale * reference.fold(None, norm)[0].detach().abs()


def rounded(bias: Tensor, scales: Tensor, span: Tensor, grid: ActivationFormat) -> Tensor:
    """For an input that is quantized to ``grid`` over ``span``. The gradient passes."""
    input_scale, _, usable = reference.scale_and_zero_point(span.to(bias.device), grid)
    given, step = bias.detach(), input_scale * scales
    steps = given / step
    change = torch.where(usable & (steps.abs() < _FINEST), steps.round() * step - given, 0.0)
    return bias + change.to(bias.dtype)
