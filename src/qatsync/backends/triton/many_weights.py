"""Round the float32 weights of many layers, and fold their batch norms, in one launch each way.

The kernels get a table with a column for each layer. It is an argument, as in torch's foreach
kernels, so no copy to the GPU is needed, and a CUDA graph holds it by value.
"""

import struct
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from qatsync.backends.triton.launch import launch, uniform_integers
from qatsync.backends.triton.rounding import INFINITY, SMALLEST_SCALE, divide, round_half_even
from qatsync.formats.learned import GAIN

MOST_LAYERS = 16
_LAYERS, _BLOCK, _GAIN = tl.constexpr(MOST_LAYERS), tl.constexpr(512), tl.constexpr(GAIN)

# The table's rows. First those of both kernels: sizes, and addresses, of which 0 stands for None.
_END, _WIDTH, _QMAX, _EPS, _RATIO, _PINNED = map(tl.constexpr, range(6))
_WEIGHT, _BIAS, _MEAN, _VAR, _GAMMA, _BETA = map(tl.constexpr, range(6, 12))
# Where the layer's results start in the one output: the weight, and the vectors one after another.
_MATRIX, _VECTORS = map(tl.constexpr, range(12, 14))
# For backward: the place among the log-scale deltas, how many rows add up to the shift's gradient,
# and the addresses of the gradients that are given.
_DELTAS, _SHIFT_ROWS, _GRAD, _GRAD_SHIFT = map(tl.constexpr, range(14, 18))


@triton.jit
def _entry(table: tl.tensor, ROW: tl.constexpr, layer: tl.tensor) -> tl.tensor:
    value = table[ROW * _LAYERS]
    for column in tl.static_range(1, _LAYERS):
        value = tl.where(layer == column, table[ROW * _LAYERS + column], value)
    return (value << 2) >> 3  # undoes uniform_integers


@triton.jit
def _place(table: tl.tensor) -> tl.tensor:
    """This program's layer, its output channel, and how many the layer has."""
    program = tl.program_id(0).to(tl.int64)
    layer, start = program * 0, program * 0
    for column in tl.static_range(_LAYERS):
        end = (table[_END * _LAYERS + column] << 2) >> 3
        layer = tl.where(program >= end, column + 1, layer)
        start = tl.where(program >= end, end, start)
    return layer, program - start, _entry(table, _END, layer) - start


@triton.jit
def _value(table: tl.tensor, ROW: tl.constexpr, place: tl.tensor, default: tl.tensor) -> tl.tensor:
    """This channel's element of a vector."""
    address = _entry(table, ROW, place[0])
    return tl.load(address.to(tl.pointer_type(tl.float32)) + place[1], address != 0, other=default)


@triton.jit
def _channel(table: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Where this channel's weights are, their number, their scale and their largest code."""
    layer = place[0]
    width, qmax = _entry(table, _WIDTH, layer), _entry(table, _QMAX, layer).to(tl.float32)
    row_ptr = _entry(table, _WEIGHT, layer).to(tl.pointer_type(tl.float32)) + place[1] * width
    largest = tl.zeros([_BLOCK], tl.float32)
    for start in range(0, width, _BLOCK):
        column = start + tl.arange(0, _BLOCK)
        largest = tl.maximum(largest, tl.abs(tl.load(row_ptr + column, column < width, other=0.0)))
    ratio = _value(table, _RATIO, place, 1.0)
    own = tl.maximum(divide(tl.max(largest) * ratio, qmax), SMALLEST_SCALE)
    pinned = _value(table, _PINNED, place, 1.0) * ratio
    return row_ptr, width, tl.where(_entry(table, _PINNED, layer) != 0, pinned, own), qmax


@triton.jit
def _rounded(w: tl.tensor, scale: tl.tensor, qmax: tl.tensor) -> tl.tensor:
    """The rounded weights, and where nothing was clipped. NaN and infinity go through."""
    steps = round_half_even(divide(w, scale))
    kept, finite = tl.minimum(tl.maximum(steps, -qmax), qmax), tl.abs(w) < INFINITY
    return tl.where(finite, kept * scale, w), (kept == steps) | ~finite


@triton.jit
def _norm(table: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Whether there is one, its inverse deviation, its factor, and the bias less its mean."""
    folds = _entry(table, _VAR, place[0]) != 0
    eps = _entry(table, _EPS, place[0]).to(tl.int32).to(tl.float32, bitcast=True)
    inverse_std = tl.where(folds, tl.rsqrt(_value(table, _VAR, place, 1.0) + eps), 1.0)
    centred = _value(table, _BIAS, place, 0.0) - _value(table, _MEAN, place, 0.0)
    return folds, inverse_std, inverse_std * _value(table, _GAMMA, place, 1.0), centred


@triton.jit
def _forward(out_ptr: tl.tensor, table: tl.tensor) -> None:
    place = _place(table)
    row_ptr, width, scale, qmax = _channel(table, place)
    folds, _, factor, centred = _norm(table, place)
    shift = centred * factor + _value(table, _BETA, place, 0.0)
    tl.store(out_ptr + _entry(table, _VECTORS, place[0]) + place[1], shift, folds)
    out_ptr += _entry(table, _MATRIX, place[0]) + place[1] * width
    for start in range(0, width, _BLOCK):
        column = start + tl.arange(0, _BLOCK)
        w = tl.load(row_ptr + column, column < width, other=0.0)
        tl.store(out_ptr + column, _rounded(w, scale, qmax)[0] * factor, column < width)


@triton.jit
def _backward(
    out_ptr: tl.tensor, deltas_ptr: tl.tensor, like_ptr: tl.tensor, table: tl.tensor
) -> None:
    place = _place(table)
    layer, channel, channels = place
    row_ptr, width, scale, qmax = _channel(table, place)
    folds, inverse_std, factor, centred = _norm(table, place)
    given, shifts = _entry(table, _GRAD, layer), _entry(table, _GRAD_SHIFT, layer)
    given_width = tl.where(given != 0, width, 0)
    grad_ptr = given.to(like_ptr.dtype) + channel * width
    matrix_ptr = out_ptr + _entry(table, _MATRIX, layer) + channel * width
    products, slopes = tl.zeros([_BLOCK], tl.float32), tl.zeros([_BLOCK], tl.float32)
    for start in range(0, width, _BLOCK):
        column = start + tl.arange(0, _BLOCK)
        w = tl.load(row_ptr + column, column < width, other=0.0)
        grad = tl.load(grad_ptr + column, column < given_width, other=0.0).to(tl.float32)
        rounded, passes = _rounded(w, scale, qmax)
        tl.store(matrix_ptr + column, tl.where(passes, grad * factor, 0.0), column < width)
        products += grad * rounded
        slopes += grad * (rounded - tl.where(passes, w, 0.0))  # dy / dlog(scale)
    row = tl.arange(0, _BLOCK)
    has_row = row < tl.where(shifts != 0, _entry(table, _SHIFT_ROWS, layer), 0)
    shift_ptr = shifts.to(like_ptr.dtype) + channel
    grad_shift = tl.sum(tl.load(shift_ptr + row * channels, has_row, other=0.0).to(tl.float32))
    vector_ptr = out_ptr + _entry(table, _VECTORS, layer) + channel
    tl.store(vector_ptr, (tl.sum(products) + grad_shift * centred) * inverse_std, folds)
    tl.store(vector_ptr + channels, grad_shift, folds)
    tl.store(vector_ptr + 2 * channels, grad_shift * factor, folds)
    if deltas_ptr is not None:
        learns = (_entry(table, _RATIO, layer) != 0) & (given != 0)
        total = tl.sum(slopes) * factor / _GAIN
        tl.atomic_add(deltas_ptr + _entry(table, _DELTAS, layer) + channel, total, learns)


def rows_of(columns: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Part of a table, from each layer's entries. The last layer fills the spare columns."""
    padded = [*columns, *[columns[-1]] * (MOST_LAYERS - len(columns))]
    return uniform_integers([entry for row in zip(*padded, strict=True) for entry in row])


def float_bits(value: float) -> int:
    return struct.unpack("I", struct.pack("f", value))[0]


def forward(out: Tensor, table: tuple[int, ...], channels: int) -> None:
    """Fill ``out`` with each layer's weight and, where a norm is folded in, its bias."""
    launch(_forward, channels, (out, table), ())


def backward(
    out: Tensor, deltas: Tensor | None, like: Tensor, table: tuple[int, ...], channels: int
) -> None:
    """Fill ``out`` with the gradients of each weight, gamma, beta and bias, and add to ``deltas``.

    The gradients that the table points to have the dtype of ``like``.
    """
    launch(_backward, channels, (out, deltas, like, table), ())
