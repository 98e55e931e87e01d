"""Inference inside ``qatsync.cached`` with few frames, for models whose only sites are weights.

For one token of a language model, passing every op through a frame takes a third as long again as
the ops. A module with nothing to quantize needs a frame only to warn of layers that ``prepare`` did
not meet, so after the block's first forwards it runs without one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qatsync import _torch_private as private
from qatsync.interception.forwards import original
from qatsync.ops.sites import OpPlan
from qatsync.planning.plan import ModulePlan
from qatsync.runtime.frame import Frame
from qatsync.runtime.quantizer import Quantizer
from qatsync.runtime.state import Root
from qatsync.runtime.weight_cache import cache_of

_WATCHED = 2  # forwards that have all their frames: a prompt's, and one token's
_LINEAR_FORWARD = nn.Linear.forward


def direct(module: nn.Module, root: Root, plan: ModulePlan) -> Callable[..., Any] | None:
    """What can run for the forward of a module that is called under no frame."""
    if (cache := cache_of(root)) is None or torch.is_grad_enabled() or module.training:
        return None
    if cache.state is not root._qatsync:
        cache.state, cache.forwards, cache.calls = root._qatsync, 0, {}
    if module in cache.calls:
        return cache.calls[module]
    cache.forwards += 1
    if cache.forwards <= _WATCHED:
        return None
    cache.calls[module] = _choose(module, root, plan)
    return cache.calls[module]


def _choose(module: nn.Module, root: Root, plan: ModulePlan) -> Callable[..., Any] | None:
    state, table = root._qatsync, plan.scope.eval
    if type(state.quantizer) is not Quantizer or not state.plan.rounds_only_weights:
        return None
    if table.problem or table.children:
        return None
    if type(module) is nn.Linear and nn.Linear.forward is _LINEAR_FORWARD:
        op = table.ops["linear"].items[0] if "linear" in table.ops else None
        is_plain = op is not None and (op.weight is None or op.weight.factors is None)
        return _Linear(module, root, plan, op) if op is not None and is_plain else None
    has_weights = any(p.dim() > 1 for p in module.parameters(recurse=False))
    return None if table.ops or has_weights else original(module, "forward", None)


class _Linear:
    def __init__(self, module: nn.Module, root: Root, plan: ModulePlan, op: OpPlan) -> None:
        self._module, self._site = module, op.weight
        self._frame = Frame(module, plan.name, root, root._qatsync, plan.scope.eval, None)
        self._tables = private.module_tables(root)[1]
        self._known: tuple[Any, ...] = None, None, None

    def __call__(self, input: Tensor) -> Tensor:
        weight: Any = self._module.weight
        if self._site is not None:
            scales = self._tables.get("qatsync_scales"), self._tables.get("qatsync_clips")
            versions = private.tensor_versions([t for t in (weight, *scales) if t is not None])
            stamp = weight.data_ptr(), versions, private.is_any_autocast_enabled()
            if weight is not self._known[0] or stamp != self._known[1] or stamp[2]:
                self._known = weight, stamp, self._frame.quantize_weight(self._site, weight)
            weight = self._known[2]
        return F.linear(input, weight, self._module.bias)  # type: ignore[arg-type]
