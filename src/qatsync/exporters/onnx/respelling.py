"""Calls that torch's translation to ONNX gets wrong, spelled another way while tracing."""

import math
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from qatsync.exporters.onnx.pooling import ceil_padding

_RANKS = {F.avg_pool2d: 2, F.avg_pool3d: 3}
_POOL = "input kernel_size stride padding ceil_mode count_include_pad divisor_override"
_CONV = "input weight bias stride padding dilation groups"


class Respelling(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _RANKS:
            options = dict(zip(_POOL.split(), args, strict=False)) | kwargs
            if options.get("divisor_override") is not None:  # which the translation ignores
                return _sums(func, options) / options["divisor_override"]
        elif func is F.conv3d:
            options = dict(zip(_CONV.split(), args, strict=False)) | kwargs
            if options.get("bias") is None:  # the translation would add one of the wrong shape
                weight = options["weight"]
                return func(**options | {"bias": weight.new_zeros(weight.shape[0])})
        elif func is F.embedding and kwargs.get("max_norm") is not None:
            args = args[0].long(), *args[1:]  # the translation scatters, which takes no int32
        return func(*args, **kwargs)


def _sums(pool: Any, options: dict[str, Any]) -> Tensor:
    def per_axis(value: Any) -> list[int]:
        values = [value] if isinstance(value, int) else list(value)
        return values * (_RANKS[pool] // len(values))

    kernel = per_axis(options["kernel_size"])
    stride, before = per_axis(options.get("stride") or kernel), per_axis(options.get("padding", 0))
    after = ceil_padding(kernel, stride, before) if options.get("ceil_mode") else before
    padding = [side for pair in reversed(list(zip(before, after, strict=True))) for side in pair]
    return pool(F.pad(options["input"], padding), kernel, stride) * math.prod(kernel)
