"""The op table: one row for each torch function that quantization cares about."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Role = Literal[
    "weighted",  # multiplies data by a weight
    "recurrent",  # several weights inside one op
    "norm",  # batch norm
    "clamp",  # costs nothing when a quantizer follows
    "integer",  # has an integer kernel, which is used if its inputs are quantized anyway
    "gated",  # x * sigmoid(x): the same, as two kernels
    "curve",  # an activation function that stays in float
]
Span = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)
_DENSE = (torch.strided, torch.jagged)


@dataclass(frozen=True)
class Op:
    kind: str  # part of site names, and so of the stored format
    role: Role
    # The leading parameters and their defaults. Calls are normalised to pass these by position.
    params: dict[str, Any] = field(default_factory=lambda: {"input": None})
    data: tuple[int, ...] = (0,)  # which parameters are activations
    listed: bool = False  # the first parameter is a list of activations
    weight: int = 1
    bias: int | None = None
    axis: int = 0  # the weight's axis of output channels
    needs_output: bool = False  # a both-sides target has no kernel for it with a float output
    has_kernel: bool = True  # a both-sides target has an integer kernel for it
    clamp: Span = UNBOUNDED
    limits: Span = UNBOUNDED  # beyond these inputs the result is constant, to 8 bits
    in_place: bool = False
    saves_result: bool = False  # autograd keeps the result, which so must not be overwritten


_LAYER = {"input": None, "weight": None, "bias": None}
_PAIR = {"input": None, "other": None}
_FLAGGED = {"input": None, "inplace": False}
_BOUNDS = {"input": None, "min_val": -1.0, "max_val": 1.0}
_NORM = {"input": None, "running_mean": None, "running_var": None, "weight": None, "bias": None}

CONV = Op("conv", "weighted", _LAYER, bias=2, needs_output=True)
CONV_TRANSPOSE = Op("conv_transpose", "weighted", _LAYER, bias=2, axis=1, has_kernel=False)
LINEAR = Op("linear", "weighted", _LAYER, bias=2)
ADDMM = Op("addmm", "weighted", dict.fromkeys(["input", "mat1", "mat2"]), (1,), weight=2, axis=1)
_MATMUL = Op("matmul", "weighted", _PAIR, axis=1)
_LSTM, _GRU, _RNN = (Op(kind, "recurrent") for kind in ("lstm", "gru", "rnn"))
_BATCH_NORM = Op("batch_norm", "norm", {**_NORM, "training": False, "momentum": 0.1, "eps": 1e-5})
_RELU = Op("relu", "clamp", clamp=(0.0, math.inf))
_HARDTANH = Op("hardtanh", "clamp", _BOUNDS)
_ADD = Op("add", "integer", _PAIR, (0, 1))
_MUL = Op("mul", "integer", _PAIR, (0, 1))
_SIGMOID = Op("sigmoid", "integer", limits=(-7.0, 7.0), saves_result=True)
_LEAKY_RELU = Op("leaky_relu", "integer", saves_result=True)


def _in_place(op: Op) -> Op:
    return replace(op, in_place=True)


_ROWS: list[tuple[Op, Sequence[Callable[..., Any]]]] = [
    (CONV, [F.conv1d, F.conv2d, F.conv3d]),
    (CONV_TRANSPOSE, [F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d]),
    (LINEAR, [F.linear]),
    (ADDMM, [torch.addmm, Tensor.addmm]),
    (_MATMUL, [torch.matmul, Tensor.matmul, Tensor.__matmul__]),
    (replace(_MATMUL, params={"input": None, "mat2": None}), [torch.mm, Tensor.mm]),
    (_LSTM, [torch.lstm, torch.lstm_cell]),
    (_GRU, [torch.gru, torch.gru_cell]),
    (_RNN, [torch.rnn_tanh, torch.rnn_relu, torch.rnn_tanh_cell, torch.rnn_relu_cell]),
    (_BATCH_NORM, [F.batch_norm]),
    (_RELU, [torch.relu, Tensor.relu]),
    (_in_place(_RELU), [torch.relu_, Tensor.relu_]),
    (replace(_RELU, params=_FLAGGED), [F.relu]),
    (Op("hardtanh", "clamp", _FLAGGED, clamp=(0.0, 6.0)), [F.relu6]),
    (replace(_HARDTANH, params={**_BOUNDS, "inplace": False}), [F.hardtanh]),
    (_in_place(_HARDTANH), [F.hardtanh_]),
    (_ADD, [torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__]),
    (_in_place(_ADD), [Tensor.add_, Tensor.__iadd__]),
    (_MUL, [torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__]),
    (_in_place(_MUL), [Tensor.mul_, Tensor.__imul__]),
    (
        Op("cat", "integer", {"tensors": ()}, listed=True),
        [torch.cat, torch.concat, torch.concatenate],
    ),
    (_SIGMOID, [torch.sigmoid, Tensor.sigmoid]),
    (_in_place(_SIGMOID), [torch.sigmoid_, Tensor.sigmoid_]),
    (
        replace(_LEAKY_RELU, params={"input": None, "negative_slope": 0.01, "inplace": False}),
        [F.leaky_relu],
    ),
    (_in_place(_LEAKY_RELU), [F.leaky_relu_]),
    (Op("avg_pool", "integer"), [F.avg_pool2d, F.adaptive_avg_pool2d]),
    (Op("silu", "gated", _FLAGGED, limits=(-7.0, math.inf)), [F.silu]),
    (Op("hardswish", "curve", _FLAGGED, limits=(-4.0, math.inf)), [F.hardswish]),
    (Op("hardsigmoid", "curve", _FLAGGED, limits=(-4.0, 4.0)), [F.hardsigmoid]),
]
OPS = {func: op for op, funcs in _ROWS for func in funcs}

# The op that each stock layer runs, for layers that no example reaches.
MODULES: list[tuple[tuple[type, ...], Op]] = [
    ((nn.Conv1d, nn.Conv2d, nn.Conv3d), CONV),
    ((nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), CONV_TRANSPOSE),
    ((nn.Linear,), LINEAR),
    ((nn.LSTM, nn.LSTMCell), _LSTM),
    ((nn.GRU, nn.GRUCell), _GRU),
    ((nn.RNN, nn.RNNCell), _RNN),
]

# Ops whose results hold only values of their first argument, so that what was quantized still is.
# Dropout counts, since placement follows the eval-mode graph.
_MOVERS = """
    channel_shuffle clone contiguous detach expand expand_as flatten flip max_pool1d max_pool2d
    max_pool3d movedim permute pixel_shuffle pixel_unshuffle reshape reshape_as squeeze transpose
    unflatten unsqueeze view view_as
"""
_PART_NAMES = frozenset(["__getitem__", "chunk", "narrow", "select", "split", "unbind"])
_MOVER_NAMES = _PART_NAMES.union(_MOVERS.split())


def only_moves_values(func: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    if func is F.pad:
        return not kwargs.get("value")
    if func is F.interpolate:
        return kwargs.get("mode", "nearest") == "nearest"
    return getattr(func, "__name__", "") in _MOVER_NAMES


def with_values_read(func: Callable[..., Any], tensors: list[Any]) -> list[Any]:
    """Of what stands for an op's tensors, those that give more than a shape, dtype or device."""
    name = getattr(func, "__name__", "")
    if name in ("to", "type_as"):
        return tensors[:1]
    return tensors[1:] if name.startswith("new_") or name.endswith("_like") else tensors


def can_fold_batch(func: Callable[..., Any]) -> bool:
    """Whether an op can move the samples of a batch to another axis than the first."""
    names = ("__getitem__", "permute", "reshape", "transpose", "unflatten", "unsqueeze", "view")
    return getattr(func, "__name__", "") in names


def takes_a_part(func: Callable[..., Any]) -> bool:
    return getattr(func, "__name__", "") in _PART_NAMES


def bind(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The same call, with all of the op's leading parameters passed by position."""
    if len(args) >= len(op.params):
        return list(args), kwargs
    rest = dict(kwargs)
    missing = list(op.params.items())[len(args) :]
    return [*args, *[rest.pop(name, default) for name, default in missing]], rest


def activations(op: Op, args: list[Any]) -> list[Any]:
    return list(args[0]) if op.listed else [args[position] for position in op.data]


def with_activations(op: Op, args: list[Any], values: list[Any]) -> list[Any]:
    if op.listed:
        return [values, *args[1:]]
    args = list(args)
    for position, value in zip(op.data, values, strict=True):
        args[position] = value
    return args


def counts(op: Op, args: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a call takes a number in its module. Index and scalar arithmetic does not.

    Parameters count like any float tensor, which is what replicas and ``functional_call`` see.
    """
    if "out" in kwargs or "alpha" in kwargs or "beta" in kwargs:
        return False
    return all(map(is_dense_float, activations(op, args)))


def is_dense_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.layout in _DENSE


def has_weight(op: Op, args: list[Any]) -> bool:
    """Whether a call is a layer. Matrix products are also used on two activations."""
    if op.kind in ("matmul", "addmm"):
        return isinstance(args[op.weight], nn.Parameter)
    return op.role in ("weighted", "recurrent")


def writes_to_input(op: Op, args: list[Any]) -> bool:
    return op.in_place or ("inplace" in op.params and bool(args[len(op.params) - 1]))


def clamp_of(op: Op, args: list[Any]) -> Span:
    return (float(args[1]), float(args[2])) if "min_val" in op.params else op.clamp
