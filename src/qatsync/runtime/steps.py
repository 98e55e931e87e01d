"""How an op runs under its step: one function for each role in the op table."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F

from qatsync import _torch_private as private
from qatsync import ops
from qatsync.backends import dispatch
from qatsync.distributed import batch_norm as synced
from qatsync.formats.reference import Norm
from qatsync.ops import Op, recurrent
from qatsync.planning.plan import ActivationSite, OpPlan
from qatsync.runtime import folding, sync_norm

if TYPE_CHECKING:
    from qatsync.runtime.frame import Frame

Keywords = dict[str, Any]


def quantized(
    frame: "Frame", site: ActivationSite | None, x: Tensor, in_place: bool = False
) -> Tensor:
    quantizer = frame.state.quantizer
    if site is None or quantizer is None:
        return x
    return quantizer.activation(frame, site, x, None, in_place)


def _with_inputs(frame: "Frame", step: OpPlan, op: Op, args: list[Any]) -> list[Any]:
    if not step.inputs:
        return args
    values = ops.activations(op, args)
    for position, site in enumerate(step.inputs[: len(values)]):
        values[position] = quantized(frame, site, values[position])
    return ops.with_activations(op, args, values)


def with_idle_deltas(frame: "Frame", op: Op, args: list[Any]) -> list[Any]:
    """A float layer's arguments, tied to the nudges: DDP waits for every parameter's gradient."""
    deltas = getattr(frame.root, "qatsync_nudges", None)
    if deltas is None or op.role != "weighted" or not torch.is_grad_enabled():
        return args
    args, weight = list(args), args[op.weight]
    # The sum of no elements is zero, and so is its gradient, whatever the loss.
    args[op.weight] = weight + deltas[:0].sum().to(weight)
    return args


def _weighted(
    frame: "Frame", step: OpPlan, op: Op, func: Any, args: list[Any], rest: Keywords
) -> Any:
    if step.weight is None:
        return func(*args, **rest)
    layer = folding.LayerCall(frame, step, op, func, _with_inputs(frame, step, op, args), rest)
    if step.fold is not None:
        return folding.defer(frame, step.fold, layer)
    return quantized(frame, step.output, layer.run(None))


def _recurrent(
    frame: "Frame", step: OpPlan, op: Op, func: Any, args: list[Any], rest: Keywords
) -> Any:
    quantizer = frame.state.quantizer
    if step.weight is not None and quantizer is not None and quantizer.quantizes:
        args = recurrent.with_weights(
            args, lambda weight: quantizer.parameters(frame, step, weight, None, None)[0]
        )
    return func(*args, **rest)


def _clamp(frame: "Frame", step: OpPlan, op: Op, func: Any, args: list[Any], rest: Keywords) -> Any:
    quantizer = frame.state.quantizer
    if step.output is None or quantizer is None:
        return func(*args, **rest)
    clamp, in_place = ops.clamp_of(op, args), ops.writes_to_input(op, args)
    return quantizer.activation(frame, step.output, args[0], clamp, in_place)


def _elementwise(
    frame: "Frame", step: OpPlan, op: Op, func: Any, args: list[Any], rest: Keywords
) -> Any:
    given = args[0]
    args = _with_inputs(frame, step, op, args)
    if not ops.writes_to_input(op, args):
        return quantized(frame, step.output, func(*args, **rest))
    if args[0] is given and not op.saves_result:
        return quantized(frame, step.output, func(*args, **rest), in_place=True)
    if args[0] is given:
        args = [given.clone(), *args[1:]]
    return given.copy_(quantized(frame, step.output, func(*args, **rest)))


def _gated(frame: "Frame", step: OpPlan, op: Op, func: Any, args: list[Any], rest: Keywords) -> Any:
    quantizer = frame.state.quantizer
    if step.gate is None or quantizer is None:
        return func(*args, **rest)
    given, in_place = args[0], ops.writes_to_input(op, args)
    x = _with_inputs(frame, step, op, args)[0]
    if (y := quantizer.fused_silu(frame, step, x, in_place and x is given)) is not None:
        return given.copy_(y) if in_place and y is not given else y
    if in_place and x is given:
        x = x.clone()
    gate = quantized(frame, step.gate, torch.sigmoid(x))
    y = quantized(frame, step.output, x * gate if quantizer.quantizes else F.silu(x))
    return given.copy_(y) if in_place else y


BY_ROLE: dict[str, Callable[..., Any]] = {
    "weighted": _weighted,
    "recurrent": _recurrent,
    "clamp": _clamp,
    "integer": _elementwise,
    "gated": _gated,
    "curve": _elementwise,
}


def batch_norm(frame: "Frame", step: OpPlan | None, args: list[Any]) -> Tensor:
    x, mean, var, gamma, beta, training, _, eps = args
    if training and _is_per_sample(frame, step, x, mean):
        y = F.batch_norm(*args)
    elif training and (mean is None or not frame.state.frozen_batch_norm):
        y = _live_batch_norm(frame, [folding.settle(x), *args[1:]])
    elif (layer := folding.deferred_layer(frame, x)) is not None:
        y = layer.run(Norm(mean, var, gamma, beta, eps))
    else:
        y = F.batch_norm(x, mean, var, gamma, beta, False, 0.0, eps)
    return quantized(frame, None if step is None else step.output, y)


def _is_per_sample(frame: "Frame", step: OpPlan | None, x: Tensor, mean: Tensor | None) -> bool:
    """Whether the batch is folded into the channels, as AdaIN and weight standardization have it.

    A worker's share of a real batch can be one row too, so what ``prepare`` saw comes first.
    """
    if sync_norm.is_stock(frame.module):
        return False
    if step is not None and step.per_sample is not None:
        return step.per_sample and x.shape[0] == 1
    return mean is None and not isinstance(frame.module, private.BatchNorm) and x.shape[0] == 1


def _live_batch_norm(frame: "Frame", args: list[Any]) -> Tensor:
    x, mean, var, gamma, beta, _, momentum, eps = args
    if not frame.module.training:
        # A layer with no running statistics uses the batch's in eval mode too, where one worker
        # may be running alone.
        return F.batch_norm(*args)
    like = mean if mean is not None else x if gamma is None else gamma
    y, batch = synced.batch_norm(x, gamma, beta, eps, frame.state.workers, like, frame.name)
    if mean is not None and batch is not None and not _recomputing():
        dispatch.move_statistics(mean, var, batch, momentum)
    return y


def _recomputing() -> bool:
    return not torch.compiler.is_compiling() and private.in_backward()


def is_idle_batch_count(frame: "Frame", tensor: Any) -> bool:
    """Whether ``tensor`` counts the batches of a batch norm whose statistics are not moving."""
    return (
        isinstance(frame.module, private.BatchNorm)
        and tensor is frame.module.num_batches_tracked
        and (frame.state.frozen_batch_norm or _recomputing())
    )
