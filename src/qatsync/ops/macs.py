"""Counting multiply-accumulates, to say how much of a model is quantized, and why no more."""

from typing import Any

import torch
from torch import Tensor

from qatsync._torch_private import in_functorch_transform
from qatsync.ops import Op

# The op table's own are here for the calls that it does not take, such as those with ``out=``.
_PRODUCTS = """
    addbmm addmm baddbmm bmm conv1d conv2d conv3d convolution einsum linalg_matmul linear matmul mm
    tensordot
"""
_COUNTED_BY_TORCH = frozenset(_PRODUCTS.split())
_ATTENTION = "scaled_dot_product_attention"
_ATTENDED = ("query", "key", "value")
BOTH_ACTIVATIONS = "both of its operands are activations"
BOTH_CONSTANTS = "both of its operands are constants"


def of_layer(op: Op, args: list[Any], weights: list[Tensor], result: Any) -> int:
    x, weight = args[op.data[0]], weights[0]
    if op.role == "recurrent":
        return x.shape[:-1].numel() * sum(w.numel() for w in weights)
    if op.kind == "conv":
        return result.numel() * weight.shape[1:].numel()
    if op.kind == "conv_transpose":
        return x.numel() * weight.shape[1:].numel()
    return result.numel() * x.shape[-1]


def of_other(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    name = getattr(func, "__name__", "")
    operands = [*args, *kwargs.values()]
    if any(isinstance(x, Tensor) and (x.layout != torch.strided or x.is_nested) for x in operands):
        return 0
    if name == _ATTENTION:
        query, key, value = [*args[:3], *[kwargs[k] for k in _ATTENDED[len(args) :]]]
        return query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    if name == "bilinear":
        return result.numel() * operands[2].shape[1:].numel()
    if name == "deform_conv2d":
        return result.numel() * operands[1].shape[1:].numel()
    if "grouped_mm" in name:  # a mixture of experts
        return result.numel() * operands[0].shape[-1]
    if name not in _COUNTED_BY_TORCH:
        return 0
    from torch.utils.flop_counter import FlopCounterMode  # slow to import, and rarely needed

    with FlopCounterMode(display=False) as counter:
        func(*args, **{key: value for key, value in kwargs.items() if key != "out"})
    return counter.get_total_flops() // 2


def why_float(op_name: str, has_weight: bool) -> str:
    return f"'{op_name}' has no quantized form" if has_weight else BOTH_ACTIVATIONS


def why_no_layer(
    op: Op, data: frozenset[str] | None, weights: list[frozenset[str] | None], weight: Tensor
) -> str:
    """Why an op of the table has no weight to quantize, or "" if it has.

    ``data`` and ``weights`` name the parameters that those are made of, if they are constants.
    """
    if in_functorch_transform():
        return "it runs inside a torch.func transform"
    is_product = op.kind in ("matmul", "addmm")
    if is_product and data is not None and None not in weights:
        return BOTH_CONSTANTS  # as in making a weight from low-rank factors
    if all(weights):
        is_matrix = weight.dim() == 2 or (op.kind.startswith("conv") and weight.dim() > 2)
        return "" if is_matrix and weight.layout == torch.strided else "its weight is no matrix"
    if is_product and data:
        return "its weight is the left operand"
    if is_product and data is None and None in weights:
        return BOTH_ACTIVATIONS
    return "its weight is not a learned constant"
