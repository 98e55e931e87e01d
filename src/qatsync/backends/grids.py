"""The formats that the kernels take, as lists of integers. Any other goes to the reference.

A subclass of a format has other arithmetic, so formats are looked up by their exact type.
"""

from torch import Tensor

from qatsync.backends.triton.layout import WIDEST_ROW, has_dense_rows
from qatsync.formats.fp4 import Float4E2M1
from qatsync.formats.fp8 import Float8E4M3
from qatsync.formats.integer import Integer
from qatsync.formats.numbers import NumberFormat
from qatsync.formats.rounded_scales import MXFP4, NVFP4, GgmlBlocks, HalfSpanTokens, PositiveScales
from qatsync.formats.scaled import ActivationFormat, WeightFormat

# The kernels know a number format by its largest code.
FP8_LARGEST, FP4_LARGEST = 448, 6
# How a weight's scales are chosen and rounded.
PLAIN, GGML, HALF, IN_FP8, POWER_OF_TWO = range(5)
_SCALINGS = {
    WeightFormat: PLAIN,
    GgmlBlocks: GGML,
    PositiveScales: HALF,
    NVFP4: IN_FP8,
    MXFP4: POWER_OF_TWO,
}


def is_plain_integer(fmt: ActivationFormat | WeightFormat) -> bool:
    return type(fmt.number) is Integer and type(fmt) in (ActivationFormat, WeightFormat)


def is_plain_channel(fmt: WeightFormat) -> bool:
    """Whether the kernel that folds can round it too."""
    return is_plain_integer(fmt) and fmt.group_size is None and not fmt.full_range


def _is_known(number: NumberFormat) -> bool:
    if type(number) is Integer:
        return number.qmax not in (FP8_LARGEST, FP4_LARGEST)
    return type(number) in (Float8E4M3, Float4E2M1)


def of_activation(fmt: ActivationFormat) -> list[int] | None:
    """``[qmin, qmax, 1 if the range reaches half a step further]``."""
    half_span = type(fmt) is HalfSpanTokens and fmt.dynamic_dims > 0
    if not (_is_known(fmt.number) and (half_span or type(fmt) is ActivationFormat)):
        return None
    return [int(fmt.number.qmin), int(fmt.number.qmax), int(half_span)]


def of_weight(weight: Tensor, fmt: WeightFormat) -> list[int] | None:
    """``[elements that share a scale, qmin, qmax, scaling]``, if those lie together in memory."""
    scaling, size = _SCALINGS.get(type(fmt)), fmt.group_size
    if scaling is None or fmt.axis != 0 or not _is_known(fmt.number):
        return None
    if scaling == PLAIN and size is None:
        width, fits = weight.numel() // weight.shape[0], has_dense_rows(weight)
    else:
        width = size or weight.shape[-1]
        is_by_rows = scaling != PLAIN or weight.dim() == 2
        fits = is_by_rows and weight.is_contiguous() and weight.shape[-1] % width == 0
    # int() also keeps the compiler from treating the width as a size that varies.
    grid = [int(width), int(fmt.number.qmin), int(fmt.number.qmax), scaling]
    return grid if fits and width <= WIDEST_ROW else None
