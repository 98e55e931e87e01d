"""Training under a DeepSpeed engine, whose optimizer holds flat copies of the parameters.

No hook sees an engine wrap a model, so a model looks for one among its callers.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import handle_torch_function, has_torch_function_variadic

from qatsync.distributed import shards, unsharded
from qatsync.ops.layers import LINEAR
from qatsync.ops.table import OPS
from qatsync.runtime.state import Root
from qatsync.runtime.tables import log_scale_deltas
from qatsync.training import commit, learned_sync

stepping: "weakref.WeakSet[Root]" = weakref.WeakSet()  # models whose engine is inside its step
_adopted: "weakref.WeakKeyDictionary[Any, weakref.WeakSet[Root]]" = weakref.WeakKeyDictionary()


def look_for_engine(root: Root) -> None:
    """Called before every forward."""
    if "deepspeed.runtime.engine" not in sys.modules:
        return
    expose_linear()
    engine = _calling_engine()
    if engine is not None and root not in _adopted.setdefault(engine, weakref.WeakSet()):
        if any(module is root for module in engine.modules()):  # and not, say, its teacher
            _adopt(engine, root)
        _adopted[engine].add(root)


def _calling_engine() -> Any:
    module = sys.modules["deepspeed.runtime.engine"]
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals is vars(module) and frame.f_code.co_name == "forward":
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None


def _adopt(engine: Any, root: Root) -> None:
    unsharded.check_tensor_parallelism(root)
    if (
        root._qatsync.plan.learns_scales
        and engine.fp16_enabled()
        and not engine.zero_optimization()
    ):
        raise ValueError(
            "qatsync cannot learn scales under DeepSpeed's fp16 optimizer without ZeRO, which "
            "hides their float32 copy. Use ZeRO stage 1 to 3, or bf16."
        )
    learned_sync.averaged.add(root)
    engine.step = functools.partial(_step, engine, engine.step, root)


def _step(engine: Any, step: Callable[..., Any], root: Root, *args: Any, **kwargs: Any) -> Any:
    stepping.add(root)
    try:
        result = step(*args, **kwargs)
    finally:
        stepping.discard(root)
    if engine.was_step_applied():
        with torch.no_grad():
            _commit(engine, root)
    return result


def _commit(engine: Any, root: Root) -> None:
    deltas = log_scale_deltas(root)
    held = {id(parameter) for parameter in root.parameters()}
    if deltas is None or not deltas.requires_grad:
        return commit.after_step(root, engine.optimizer, held)
    deepspeed = sys.modules["deepspeed"]
    # The commit zeroes the deltas. So that they stay zero, their float32 copy must be as well.
    with deepspeed.zero.GatheredParameters(deltas, 0, enabled=shards.is_zero3(deltas)):
        commit.after_step(root, engine.optimizer, held)
    utils = deepspeed.utils
    if shards.is_zero3(deltas):  # there, setting the whole fails unless the shards are equal
        own = utils.safe_get_local_fp32_param(deltas)
        utils.safe_set_local_fp32_param(deltas, torch.zeros_like(own))
    else:
        utils.safe_set_full_fp32_param(deltas, torch.zeros_like(deltas, dtype=torch.float32))


def expose_linear() -> None:
    """ZeRO-3 replaces ``F.linear`` by an autograd function, in which no layer can be recognised."""
    if F.linear not in OPS and F.linear.__module__.startswith("deepspeed."):
        F.linear = _visible(F.linear)


@functools.cache
def _visible(replacement: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if has_torch_function_variadic(input, weight, bias):
            return handle_torch_function(linear, (input, weight, bias), input, weight, bias)
        return replacement(input, weight, bias)

    OPS[linear] = LINEAR
    return linear
