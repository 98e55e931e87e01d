"""What in a transformers model would otherwise go around the rounding.

TRL's fused loss replaces ``forward``, calls the backbone, and multiplies by the weight of
``get_output_embeddings()`` itself. It is given the rounded weight, and the head's quantized input.
"""

import inspect
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qatsync.distributed import shards
from qatsync.interception import modes
from qatsync.interception.forwards import original
from qatsync.ops import adapters
from qatsync.ops.base import LayerCall
from qatsync.ops.layers import LINEAR
from qatsync.ops.sites import OpPlan
from qatsync.planning.plan import ModulePlan
from qatsync.runtime.frame import Frame
from qatsync.runtime.method import Method
from qatsync.runtime.quantizer import factors_in
from qatsync.runtime.state import MARK, Root, is_prepared

_HAD_KERNELS = "_kernels_before_qatsync"


def is_pretrained(module: nn.Module) -> bool:
    return hasattr(type(module), "get_output_embeddings") and hasattr(
        type(module), "save_pretrained"
    )


@contextmanager
def hub_kernels_off(model: nn.Module) -> Iterator[None]:
    """Until ``unprepare``, unless the block raises.

    They hide ops, and transformers sets their modules' ``forward`` anew at each ``train()``.
    """
    with ExitStack() as undo:
        for module in filter(is_pretrained, model.modules()):
            if getattr(module, "use_kernels", False):
                module.use_kernels = False  # type: ignore[assignment]
                vars(module)[_HAD_KERNELS] = True
                undo.callback(hub_kernels_on, module)
        yield
        undo.pop_all()


def hub_kernels_on(module: Any) -> None:
    """If ``prepare`` turned them off."""
    if vars(module).pop(_HAD_KERNELS, False):
        module.use_kernels = True


def save_pretrained(
    model: Any, root: Root, _: ModulePlan, name: str, shadowed: Any, /, *args: Any, **kw: Any
) -> Any:
    """A Trainer's checkpoints are for resuming, which needs exactly the unrounded weights."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(inspect.currentframe()))
    if "_save_checkpoint" in callers:
        # Trainer resumes by the model's own keys, and would skip experts that are saved apart.
        if "save_original_format" in inspect.signature(type(model).save_pretrained).parameters:
            kw.setdefault("save_original_format", False)
    elif root._qatsync.quantizer is not None:
        warnings.warn(
            "qatsync: save_pretrained writes the unrounded weights, which from_pretrained loads as "
            "another model than the one that was trained. To ship that, call qatsync.export. To "
            "save the float model on purpose, do it inside `with qatsync.disabled(model):`.",
            stacklevel=2,
        )
    return original(model, name, shadowed)(*args, **kw)


def get_output_embeddings(
    model: nn.Module, root: Root, _: ModulePlan, name: str, shadowed: Any, /
) -> Any:
    head = original(model, name, shadowed)()
    if modes.is_inside_a_forward():  # the model's own forward, which calls its head
        return head
    if (frame := _head_frame(root, head)) is None or not _is_in_another_forward(root):
        return head
    weight = head.weight.full_tensor() if shards.is_dtensor(head.weight) else head.weight
    if (call := frame.stop_at_product(weight.new_empty(0, head.in_features), weight)) is None:
        return head
    assert call.plan.weight is not None
    rounded = frame.quantize_weight(call.plan.weight, call.weight)
    factors = factors_in(root, call.plan.weight)
    return _RoundedHead(head, rounded if factors is None else rounded * factors.to(rounded))


def as_input_of_the_head(root: Any, output: Any) -> None:
    """``output`` is from a part of the model that was called from outside its own forward."""
    if not (hasattr(output, "last_hidden_state") and is_pretrained(root)):
        return
    if torch.compiler.is_compiling() and type(vars(root).get("forward")) is Method:
        return  # spares the graph a break
    head = type(root).get_output_embeddings(root)
    if (frame := _head_frame(root, head)) is not None and _is_in_another_forward(root):
        call = frame.stop_at_product(output.last_hidden_state, head.weight)
        if call is not None and call.plan.weight is not None:
            # Without the input factors, since the loss may take the head's weight as it is.
            x, factors = call.input, factors_in(root, call.plan.weight)
            output.last_hidden_state = x if factors is None else x / factors.to(x)


class _RoundedHead(nn.Module):
    def __init__(self, head: Any, weight: Tensor) -> None:
        super().__init__()
        vars(self).update(weight=weight, bias=head.bias, forward=head.__call__)


class _HeadFrame(Frame):
    call: LayerCall | None = None

    def stop_at_product(self, x: Tensor, weight: Tensor) -> LayerCall | None:
        """The head's call, with its input quantized, unless the head is in float."""
        plan = self.table.ops[LINEAR.kind].at(0)
        # ZeRO-3 gathers the weight only later. The optimizer's hook then warns that it is in float.
        if plan is not None and plan.weight is not None and weight.numel():
            self.run_only_op(F.linear, (x, weight, None))
        return self.call

    def fused_linear(self, plan: OpPlan, args: list[Any]) -> None:
        """It would hide the quantized input."""

    def run_layer(self, call: LayerCall) -> Tensor:
        self.call = call
        return call.input


def _head_frame(root: Root, head: Any) -> _HeadFrame | None:
    """``None`` unless it is a stock linear layer."""
    state, layer = root._qatsync, None if head is None else adapters.inner(head)
    if state.quantizer is None or adapters.is_adapter(head):
        return None
    if not (isinstance(layer, nn.Linear) and is_prepared(layer)):
        return None
    plan = vars(layer)[MARK].args[2]
    table = plan.scope.train if layer.training else plan.scope.eval
    if LINEAR.kind not in table.ops:
        return None
    return _HeadFrame(layer, plan.name, root, state, table, None)


def _is_in_another_forward(root: Root) -> bool:
    """Anywhere else, as in tying or resizing, the caller needs the head itself."""
    if torch.compiler.is_dynamo_compiling():  # a decorator would import the compiler
        return torch.compiler.disable(_is_in_another_forward)(root)
    return any(
        "forward" in frame.f_code.co_name and frame.f_locals.get("self") is root
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
