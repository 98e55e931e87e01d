"""Taking out the differences between a whole and a split run that are no fault."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qatsync.data_parallel.rules import inherits

_DROPOUTS = {
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout),
    *(torch.dropout, torch.feature_dropout, torch.alpha_dropout),
}
# Each draw is replaced by one value that it could have had, and that drops nothing.
_DRAWS = {
    **dict.fromkeys([torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_], 1.0),
    **dict.fromkeys([torch.rand, torch.rand_like], 0.9),
    **dict.fromkeys([torch.randn, torch.randn_like, Tensor.normal_, Tensor.uniform_], 0.5),
}

Statistics = list[tuple[Tensor, Tensor]]


def steady_layers(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, (nn.RNNBase, nn.MultiheadAttention)):
            module.dropout = 0.0  # they draw inside one operation
        elif inherits(type(module), "FakeQuantizeBase"):
            # It rounds by the range of the rows it sees. That is reported as a written buffer.
            module.get_buffer("fake_quant_enabled").zero_()


class Steady(TorchFunctionMode):
    """Nothing is random, and batch norm uses the whole run's statistics, as if it were synced."""

    def __init__(self, whole: Statistics | None, current_module: Callable[[], str]) -> None:
        self._whole, self._current_module = whole, current_module
        self.statistics: Statistics = []
        self.batch_dependent: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if func is F.batch_norm and kwargs["training"] and args[0].numel():
            return self._batch_norm(args[0], kwargs["weight"], kwargs["bias"], kwargs["eps"])
        if func is F.scaled_dot_product_attention:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            kwargs.pop("dropout_p", None)
        result = func(*args, **kwargs)
        if func in _DRAWS and not isinstance(result, nn.Parameter):
            result.data.fill_(_DRAWS[func])
        return result

    def _batch_norm(self, x: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
        wide = x.detach().to(torch.promote_types(x.dtype, torch.float32))
        variance, mean = torch.var_mean(wide, [0, *range(2, x.dim())], correction=0)
        position = len(self.statistics)
        self.statistics.append((mean, variance))
        whole = self._whole[position] if self._whole and position < len(self._whole) else None
        if whole is not None and whole[0].shape == mean.shape:
            # Standardizing weights with batch_norm gives the same statistics in every run.
            if not (whole[0].equal(mean) and whole[1].equal(variance)):
                self.batch_dependent.append(self._current_module())
            mean, variance = whole
        weight, bias = (None if each is None else each.to(mean) for each in (weight, bias))
        return F.batch_norm(x, mean, variance, weight, bias, False, 0.0, eps)
