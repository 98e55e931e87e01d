"""The multiply-accumulates of ops outside the table, to say how much of a model is quantized."""

from typing import Any

import torch
from torch import Tensor

from qatsync.ops.layers import BOTH_ACTIVATIONS

# The op table's own are here for the calls that it does not take, such as those with ``out=``.
_PRODUCTS = """
    addbmm addmm baddbmm bmm conv1d conv2d conv3d convolution einsum linalg_matmul linear matmul mm
    tensordot
"""
_COUNTED_BY_TORCH = frozenset(_PRODUCTS.split())
_ATTENTION = "scaled_dot_product_attention"
_ATTENDED = ("query", "key", "value")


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
