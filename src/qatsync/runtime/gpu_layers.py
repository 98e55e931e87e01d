"""The commonest layers in a ``GpuForward``, run straight from their plans and without a frame.

Each function returns None, before it has done anything, for a call that is in any way unusual.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from qatsync import _torch_private as private
from qatsync.backends import linear_choice
from qatsync.distributed.shards import is_zero3
from qatsync.formats.reference import Clamp, Norm
from qatsync.ops.base import LayerCall
from qatsync.ops.sites import ActivationSite, OpPlan
from qatsync.ops.table import OPS
from qatsync.planning.plan import ModulePlan
from qatsync.runtime import folding, fused_linear
from qatsync.runtime.changes import note_trained
from qatsync.runtime.frame import Frame
from qatsync.runtime.gpu_forward import GpuForward, is_ordinary
from qatsync.runtime.lookahead import Source
from qatsync.runtime.stand_in import DeferredBias, DeferredLayer, StandIn
from qatsync.runtime.state import Root

_RELU = 0.0, float("inf")
_CONV: Any = OPS[F.conv2d]
_NO_PLAN = OpPlan("")


def _conv(caller: Frame, gpu: GpuForward, m: Any, plan: OpPlan, x: Tensor) -> Tensor | None:
    own, site, fold = private.module_tables(m)[0], plan.weight, plan.fold
    weight, bias = own.get("weight"), own.get("bias")
    if type(x) is not Tensor or type(weight) is not nn.Parameter or "bias" not in own:
        return None
    if site is None or m.padding_mode != "zeros" or private.has_hooks(m):
        return None
    if private.is_fsdp_managed(m) or is_zero3(weight):  # it is whole only for its own turn
        return None
    note_trained(caller.root, caller.state.plan.token, site.name)
    x = caller.quantize(plan.inputs[0], x) if plan.inputs else x
    args: list[Any] = [x, weight, bias, m.stride, m.padding, m.dilation, m.groups]
    quantizer: Any = caller.state.quantizer
    if fold is not None and x.dim() == 4 and folding.owner_above(caller, fold, 1) is not None:
        call = LayerCall(_CONV, plan, F.conv2d, args, {})
        layer = DeferredLayer(quantizer, caller, call)
        layer.parameters = own
        return layer.stand_in()
    tensors, dtype = (weight, None, None, None, None, None), gpu.autocast_dtype() or weight.dtype
    ready = gpu.weights.take(Source(site, own), tensors, dtype)
    args[1] = (ready or quantizer.weight(caller, site, weight, bias, None))[0]
    y = F.conv2d(*args)
    return y if fold is not None or plan.output is None else caller.quantize(plan.output, y)


def _norm(caller: Frame, gpu: GpuForward, m: Any, plan: OpPlan, x: Tensor) -> Tensor | None:
    own, buffers, _ = private.module_tables(m)
    mean, var = buffers.get("running_mean"), buffers.get("running_var")
    if mean is None or var is None or "weight" not in own or "bias" not in own:
        return None
    norm = Norm(mean, var, own["weight"], own["bias"], m.eps)
    if not m.training:
        return _folded(caller, gpu, m, plan.output, norm, x)
    y = _live(gpu, m, norm, x)
    return y if y is None or plan.output is None else caller.quantize(plan.output, y)


def _live(gpu: GpuForward, m: Any, norm: Norm, x: Tensor) -> Tensor | None:
    buffers = private.module_tables(m)[1]
    count, momentum = buffers.get("num_batches_tracked"), m.momentum
    if type(x) is not Tensor or x.dim() != 4 or count is None or momentum is None:
        return None
    if not (gpu.has_own_statistics and m.track_running_stats and gpu.statistics.covers(buffers)):
        return None
    gpu.counts.append(count)
    return F.batch_norm(x, *norm[:4], True, momentum, norm.eps)


def _folded(
    caller: Frame, gpu: GpuForward, m: Any, site: ActivationSite | None, norm: Norm, x: Tensor
) -> Tensor | None:
    layer = x.unread_layer() if type(x) is StandIn else None
    if layer is None or layer.parameters is None or layer.modes != (True, gpu.autocast_dtype()):
        return None
    call: Any = layer.call
    own, buffers, _ = private.module_tables(m)
    is_quantized = not site.format.learned if site else _has_clamp(caller, call.plan.fold.clamp)
    rows = gpu.sites.bias_rows(call.input, call.weight) if is_quantized else 0
    source = Source(call.plan.weight, layer.parameters, own, buffers, norm.eps, rows)
    tensors, dtype = (call.weight, call.bias, *norm[:4]), layer.modes[1] or call.weight.dtype
    if (ready := gpu.weights.take(source, tensors, dtype)) is None:
        return caller.quantize(site, layer.run(norm))
    if not rows:
        return caller.quantize(site, F.conv2d(call.input, *ready, *call.args[3:]))
    rest = DeferredBias(layer, F.conv2d(call.input, ready[0], None, *call.args[3:]), ready[1])
    return rest.stand_in() if site is None else _with_bias(caller, gpu, site, rest, None, True)


def _has_clamp(caller: Frame, name: str | None) -> bool:
    """Whether the norm's output is sure to come to ``_clamp``, and to nothing else."""
    clamp = None if name is None else private.child_module(caller.module, name)
    return clamp is not None and type(clamp) in (nn.ReLU, nn.ReLU6) and not private.has_hooks(clamp)


def _with_bias(
    caller: Frame,
    gpu: GpuForward,
    site: ActivationSite,
    rest: DeferredBias,
    clamp: Clamp | None,
    in_place: bool,
) -> Tensor:
    y = gpu.sites.activation(rest.input, site.row, site.format, clamp, in_place, rest.bias_rows)
    return caller.quantize(site, rest.run(None), clamp, True) if y is None else y


def _clamp(caller: Frame, gpu: GpuForward, m: Any, plan: OpPlan, x: Tensor) -> Tensor | None:
    if (site := plan.output) is None:
        return None
    bounds = _RELU if type(m) is nn.ReLU else (float(m.min_val), float(m.max_val))
    if type(x) is StandIn and type(rest := x.unread_layer()) is DeferredBias:
        y = _with_bias(caller, gpu, site, rest, bounds, m.inplace)
        x.output = y if m.inplace else None
        return y
    if type(x) is not Tensor or not x.is_floating_point():
        return None
    y = gpu.sites.activation(x, site.row, site.format, bounds, m.inplace)
    return caller.quantize(site, x, bounds, m.inplace) if y is None else y


def _linear(caller: Frame, gpu: GpuForward, m: Any, plan: OpPlan, x: Tensor) -> Tensor | None:
    own, site = private.module_tables(m)[0], plan.weight
    weight = own.get("weight")
    if site is None or type(weight) is not nn.Parameter or "bias" not in own:
        return None
    if site.factors is not None:  # ``Layer.run`` applies them
        return None
    if type(x) is not Tensor or x.is_nested or not weight.dim() or not caller.root.training:
        return None
    # Choosing takes as long as launching, so the last choice stands while its grounds do.
    bias, known = own["bias"], gpu.ways.get(id(plan))
    grounds = linear_choice.traits(x, weight, bias), gpu.autocast_dtype(), gpu.sites.device
    if known is None or known[0] != grounds:
        way = fused_linear.choose(caller, plan, x, weight, bias)
        known = gpu.ways[id(plan)] = grounds, way, plan  # while it lives, its id is its own
    if known[1] is None:
        return None
    y = fused_linear.run_as(known[1], caller, caller, plan, x, weight, bias)
    note_trained(caller.root, caller.state.plan.token, site.name)
    return y if plan.output is None else caller.quantize(plan.output, y)


# For each class: its op's kind, what runs it, its own forward, and the function that this calls.
_LAYERS: dict[type, tuple[str, Callable[..., Tensor | None], Any, str]] = {
    nn.Conv2d: ("conv", _conv, nn.Conv2d.forward, "conv2d"),
    nn.BatchNorm2d: ("batch_norm", _norm, nn.BatchNorm2d.forward, "batch_norm"),
    nn.Linear: ("linear", _linear, nn.Linear.forward, "linear"),
    nn.ReLU: ("relu", _clamp, nn.ReLU.forward, "relu"),
    nn.ReLU6: ("hardtanh", _clamp, nn.ReLU6.forward, "hardtanh"),
}


def run(
    caller: Any, module: nn.Module, root: Root, own: ModulePlan, x: Any, rests: bool = False
) -> Tensor | None:
    """The output of ``module``, if it is such a layer and there is no mode but its caller's frame.

    A frame that ``rests`` is off the stack already.
    """
    cls = type(module)
    if cls not in _LAYERS or type(caller) is not Frame or (gpu := caller.gpu) is None:
        return None
    kind, function, forward, name = _LAYERS[cls]
    if cls.forward is not forward or getattr(F, name) not in OPS:  # someone has replaced it
        return None
    is_alone = private.mode_count() == (0 if rests else 1)
    if caller.root is not root or caller.adapting or not is_alone or not is_ordinary():
        return None
    scope = caller.next_scope(own) if own.name in caller.table.children else own.scope
    table = scope.train if module.training else scope.eval
    if table.problem:
        return None
    series = table.ops.get(kind)
    if not rests:
        private.pop_mode()
    try:
        output = function(caller, gpu, module, (series and series.items[0]) or _NO_PLAN, x)
    finally:
        if not rests:
            private.push_mode(caller)
    if output is not None and own.name in caller.table.children:
        caller.count_child(own)
    return output
