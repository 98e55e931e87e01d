"""Counting multiply-accumulates, to say how much of a model is quantized."""

from typing import Any

from torch import Tensor

from qatsync.model.ops import Op

_PRODUCTS = ("addbmm", "addmm", "addmv", "baddbmm", "bilinear", "bmm", "einsum", "tensordot")
_ATTENTION = "scaled_dot_product_attention"
BOTH_ACTIVATIONS = "both of its operands are activations"


def of_layer(op: Op, args: list[Any], weights: list[Tensor], result: Any) -> int:
    x, weight = args[op.data[0]], weights[0]
    if op.role == "recurrent":
        return x.shape[:-1].numel() * sum(w.numel() for w in weights)
    if op.kind == "conv":
        return result.numel() * weight.shape[1:].numel()
    if op.kind == "conv_transpose":
        return x.numel() * weight.shape[1:].numel()
    return result.numel() * x.shape[-1]


def of_other(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    name = getattr(func, "__name__", "")
    if name == _ATTENTION:
        query, key, value = [
            *args,
            *(kwargs.get(k) for k in ("query", "key", "value")[len(args) :]),
        ][:3]
        return query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    if name not in _PRODUCTS:
        return 0
    from torch.utils.flop_counter import FlopCounterMode  # slow to import, and rarely needed

    with FlopCounterMode(display=False) as counter:
        func(*args, **kwargs)
    return counter.get_total_flops() // 2


def why_float(op_name: str, has_weight: bool) -> str:
    return f"'{op_name}' has no quantized form" if has_weight else BOTH_ACTIVATIONS
