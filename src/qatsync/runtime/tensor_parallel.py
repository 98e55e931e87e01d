"""Quantizing DTensors, so that tensor parallelism gives the codes of the whole tensors.

Each worker rounds its own shard, on the ordinary paths. Static ranges need nothing more, since the
commit merges all workers' extremes. A scale that follows from the values may span shards. Then the
extremes of the whole are appended to each shard, and cut off again after rounding. For any other
kind of scale the tensor is gathered.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qatsync.distributed import shards
from qatsync.formats.reference import Clamp
from qatsync.formats.rounded_scales import HalfSpanTokens, has_local_scales
from qatsync.formats.scaled import ActivationFormat
from qatsync.ops.base import LayerCall
from qatsync.ops.sites import ActivationSite, Stretch, WeightSite
from qatsync.runtime.module_call import ModuleCall
from qatsync.runtime.quantizer import Quantizer

_PER_TOKEN = ActivationFormat, HalfSpanTokens  # their ranges follow from a token's extremes
DTensor = Any  # importing it takes a second, which other jobs should not pay


def activation(
    frame: ModuleCall,
    quantizer: Quantizer,
    site: ActivationSite,
    x: DTensor,
    clamp: Clamp | None = None,
    in_place: bool = False,
) -> DTensor:
    given, x, fmt = x, _summed(x), site.format
    axis = _split_axis(x)
    if (
        not fmt.dynamic_dims
        or _is_whole(x)
        or (axis is not None and axis < x.dim() - fmt.dynamic_dims)
    ):
        y = _like(x, quantizer.activation(frame, site, x.to_local(), clamp))
    elif axis is not None and fmt.dynamic_dims == 1 and type(fmt) in _PER_TOKEN:
        padded = _with_extremes(x, axis, [axis])
        y = _like(x, _cut(quantizer.activation(frame, site, padded, clamp), axis))
    else:
        y = _split_like(x, quantizer.activation(frame, site, x.full_tensor(), clamp))
    return given.copy_(y) if in_place and x is given else y


def weight(frame: ModuleCall, quantizer: Quantizer, site: WeightSite, whole: DTensor) -> DTensor:
    _note_mesh(frame, whole)
    fmt, axis = site.format, _split_axis(whole)

    def rounded(site: WeightSite, part: Tensor) -> Tensor:
        return quantizer.weight(frame, site, part, None, None)[0]

    is_plain = type(quantizer) is Quantizer and has_local_scales(fmt)
    if is_plain and axis is not None and whole.dim() == 2:
        part = whole.to_local()
        if axis == fmt.axis and (site.pinned is None or axis == 0):
            return _like(whole, rounded(_own_channels(site, whole), part))
        if site.pinned is None and fmt.group_size is None:
            padded = _with_extremes(whole, axis, [0, 1] if fmt.axis is None else [axis])
            return _like(whole, _cut(rounded(site, padded), axis))
        if site.pinned is None and fmt.group_size and part.shape[axis] % fmt.group_size == 0:
            return _like(whole, rounded(site, part))
    return _split_like(whole, rounded(site, whole.full_tensor()))


def layer(frame: ModuleCall, quantizer: Quantizer, call: LayerCall) -> DTensor:
    """A layer whose weight is a DTensor. No batch norm is folded into it."""
    site, bias = call.plan.weight, call.bias
    assert site is not None
    if type(quantizer).layer is not Quantizer.layer:  # it wants to see the input with the weight
        args = [arg.full_tensor() if shards.is_dtensor(arg) else arg for arg in call.args]
        whole = LayerCall(call.op, call.plan, call.func, args, call.rest)
        mine: DTensor = call.weight
        return type(mine).from_local(quantizer.layer(frame, whole, None), mine.device_mesh)
    if not quantizer.quantizes and site.clips is None:
        _note_mesh(frame, call.weight)
        return call.compute(call.weight, bias)
    if bias is not None and call.plan.bias is not None and not frame.is_training():
        bias = _rounded_bias(frame, quantizer, call)
    return call.compute(weight(frame, quantizer, site, call.weight), bias)


def _rounded_bias(frame: ModuleCall, quantizer: Quantizer, call: LayerCall) -> DTensor:
    """Its steps follow from each channel's largest weight, so only those are gathered."""
    weight: DTensor = call.weight
    bias: DTensor = call.bias
    largest = weight.detach().abs().amax(list(range(1, weight.dim())), keepdim=True)
    args = list(call.args)
    args[call.op.weight] = largest.full_tensor().expand(weight.shape)
    whole = LayerCall(call.op, call.plan, call.func, args, call.rest)
    return _split_like(bias, quantizer.bias(frame, whole, bias.full_tensor(), None))


def _note_mesh(frame: ModuleCall, weight: DTensor) -> None:
    workers = frame.state.workers
    if workers.tensor_mesh is None:
        workers.tensor_mesh = weight.device_mesh


def _own_channels(site: WeightSite, weight: DTensor) -> WeightSite:
    """The site of this worker's output channels, with their part of the stored scales."""
    mesh = weight.device_mesh

    def own(whole: Stretch | None) -> Stretch | None:
        if whole is None:
            return None
        size = whole.size // mesh.size()
        start = whole.start + size * mesh.get_local_rank()
        return Stretch(whole.name, start, start + size)

    shape = tuple(weight.to_local().shape)
    return replace(site, shape=shape, clips=own(site.clips), pinned=own(site.pinned))


def _is_whole(x: DTensor) -> bool:
    return all(placement.is_replicate() for placement in x.placements)


def _split_axis(x: DTensor) -> int | None:
    """The axis along which ``x`` is cut into equal runs, if that is how it is split."""
    (placement, *others), size = x.placements, x.device_mesh.size()
    if others or type(placement).__name__ != "Shard" or x.shape[placement.dim] % size:
        return None
    return placement.dim % x.dim() if x.numel() else None


def _summed(x: DTensor) -> DTensor:
    """A row-wise layer leaves each worker a term of its output, and only their sum is rounded."""
    if not any(placement.is_partial() for placement in x.placements):
        return x
    from torch.distributed.tensor import Replicate

    return x.redistribute(placements=[Replicate() if p.is_partial() else p for p in x.placements])


def _with_extremes(x: DTensor, axis: int, over: list[int]) -> Tensor:
    """The local shard, two longer on ``axis``: the whole's minimum and maximum ``over`` axes."""
    part = x.to_local()
    ends = [-part.detach().amin(over, keepdim=True), part.detach().amax(over, keepdim=True)]
    both = torch.stack(ends)
    dist.all_reduce(both, dist.ReduceOp.MAX, x.device_mesh.get_group())
    shape = [1 if index == axis else size for index, size in enumerate(part.shape)]
    return torch.cat([part, -both[0].expand(shape), both[1].expand(shape)], axis)


def _cut(padded: Tensor, axis: int) -> Tensor:
    return padded.narrow(axis, 0, padded.shape[axis] - 2).contiguous()


def _like(x: DTensor, part: Tensor) -> DTensor:
    # Rounding keeps a dense tensor's strides, and makes any other dense.
    stride = x.stride() if part.stride() == shards.local(x).stride() else _dense_strides(x)
    return type(x).from_local(part, x.device_mesh, x.placements, shape=x.shape, stride=stride)


def _dense_strides(x: DTensor) -> tuple[int, ...]:
    return torch.empty(x.shape, device="meta").stride()


def _split_like(x: DTensor, whole: Tensor) -> DTensor:
    return type(x).from_local(whole, x.device_mesh).redistribute(placements=x.placements)
