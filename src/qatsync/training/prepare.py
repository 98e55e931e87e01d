"""Turning a float model into one that trains for integers: capture, plan and apply."""

import functools
import logging
import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import nn

from qatsync._imports import missing_for
from qatsync.capture.survey import add_unreached_layers, capture
from qatsync.data_parallel.wrappers import unwrap
from qatsync.distributed import unsharded
from qatsync.distributed.workers import Workers
from qatsync.formats.recipe import Recipe, check_group_sizes, check_overrides
from qatsync.interception.forwards import can_wrap
from qatsync.ops import adapters
from qatsync.planning.experts import NOT_ASKED
from qatsync.planning.placement import make_plan
from qatsync.planning.plan import Plan
from qatsync.planning.summary import Summary
from qatsync.runtime import hugging_face, patching, peft_state_dict, state_dict
from qatsync.runtime.quantizer import Quantizer
from qatsync.runtime.replanning import size_messages
from qatsync.runtime.state import Root, State, is_prepared
from qatsync.runtime.tables import create_tables
from qatsync.targets import get_target
from qatsync.targets.base import Target
from qatsync.training import agreement, ddp, deepspeed, hooks
from qatsync.training.shared_modules import unshared

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Model = TypeVar("Model", bound=nn.Module)


def prepare(
    model: Model,
    example: Any,
    recipe: Recipe | str = "int8",
    *,
    target: str = "onnxruntime",
    more_examples: Iterable[Any] = (),
    process_group: "ProcessGroup | None" = None,
    alone: bool = False,
) -> Model:
    """Make ``model`` compute as its quantized export will, in place, and return it.

    The model keeps its class, its parameters and its state-dict keys. Running the examples changes
    no statistic and no random state, and gives provisional ranges, which calibration or else the
    first optimizer step replaces. If this raises, the model is as it was.

    The model may be on the meta device, or already sharded. Then it starts without ranges.

    Args:
        example: A tuple of arguments, a dict of keyword arguments, or else the one argument.
        recipe: A ``Recipe``, or the name of one.
        target: The runtime: ``"onnxruntime"``, ``"onnxruntime-vnni"``, ``"tensorrt"`` or
            ``"executorch"``; for a Hugging Face language model also ``"vllm"`` or ``"llama.cpp"``.
        more_examples: Inputs that take other branches of the model.
        process_group: The workers that train this model, all of which must call this. By default
            all processes, once ``torch.distributed`` is initialised.
        alone: This process trains the model by itself, whatever others there are.
    """
    if torch.get_default_device().type == "meta":  # the example and the messages need values
        with torch.device("cpu"):
            options: dict[str, Any] = {"process_group": process_group, "alone": alone}
            return prepare(
                model, example, recipe, target=target, more_examples=more_examples, **options
            )
    root = adapters.without_peft(unwrap(model))
    if alone and process_group is not None:
        raise ValueError("pass process_group or alone=True, not both")
    workers = Workers(process_group, alone)
    with adapters.set_aside(root, get_target(target).holds_graph):
        runtime = get_target(target).for_model(root)
        chosen = runtime.recipe(recipe)
        with unshared(root):
            check_model(root, more_examples)
            agreement.check_same_model(root, chosen, runtime, workers)
            check_overrides(chosen, (name for name, _ in root.named_modules()))
            check_group_sizes(chosen)
            plan = capture_and_plan(root, [example, *more_examples], chosen, runtime, workers)
            ddp.check_wrappers(model, plan)
        if problem := runtime.cannot_ship(plan.ops, plan.recipes):
            warnings.warn(f"qatsync: export will refuse this model. {problem}", stacklevel=2)
        for caveat in runtime.caveats(plan.ops, plan.layers):
            warnings.warn(f"qatsync: {caveat}", stacklevel=2)
        with torch.inference_mode(False):
            _apply(cast(Root, root), plan, workers)
    with torch.inference_mode(False):
        peft_state_dict.attach(unwrap(model), cast(Root, root))
        ddp.adopt_wrappers(model)
    _warn_of_float_experts(plan)
    if advice := missing_for(runtime.exporter):
        _note_missing(advice)
    return model


@functools.cache
def _note_missing(advice: str) -> None:
    """Say it before the training and not after. It is no warning, which a filter could make an
    error, since a machine that only trains is right to go without."""
    logging.getLogger("qatsync").warning(
        "qatsync: this model can be trained here, but not exported. %s", advice
    )


def _warn_of_float_experts(plan: Plan) -> None:
    macs = sum(layer.macs for layer in plan.layers if layer.reason == NOT_ASKED)
    if (share := macs / max(sum(layer.macs for layer in plan.layers), 1)) > 0.1:
        warnings.warn(
            f"qatsync: this recipe leaves the experts in float, with {share:.0%} of the "
            "multiply-accumulates. Use 'w4a16', 'w8a8' or Recipe(experts=True).",
            stacklevel=3,
        )


def capture_and_plan(
    model: nn.Module, examples: Sequence[Any], recipe: Recipe, target: Target, workers: Workers
) -> Plan:
    """The same plan on all workers, from the union of their graphs."""
    deepspeed.expose_linear()
    with hugging_face.hub_kernels_off(model):
        graph = agreement.shared_graph(
            lambda: capture(model, examples[0], examples[1:]), model, workers
        )
        add_unreached_layers(graph, model)
        plan = make_plan(graph, recipe, target)
        if not plan.weights:
            raise ValueError(
                f"this {type(model).__name__} has nothing to quantize: no convolution, linear or "
                f"recurrent layer can take it. {Summary(plan.layers)}"
            )
        agreement.check_same_plan(model, plan, workers)
    return plan


def _apply(root: Root, plan: Plan, workers: Workers) -> None:
    root._qatsync = State(plan, workers, plan.recipe, Quantizer())
    root._qatsync_provisional, root._qatsync_loads = True, 0
    create_tables(root, plan)
    state_dict.attach(root)
    patching.patch(root)
    root._qatsync_registration = hooks.Registration(root)
    size_messages(root)
    agreement.begin(root)


def check_model(model: nn.Module, more_examples: Iterable[Any]) -> None:
    if isinstance(more_examples, torch.Tensor | Mapping):
        raise TypeError("more_examples takes a list of examples; put this one in a list")
    if not can_wrap(model):
        raise TypeError("a TorchScript module runs outside Python; prepare the model it came from")
    for name, module in model.named_modules():
        if is_prepared(module):
            raise ValueError(
                f"{f'the module {name!r}' if name else 'this model'} is already prepared; "
                "call qatsync.refresh if its layers have changed, or else qatsync.unprepare first"
            )
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} is lazy; run the model once before prepare")
    unsharded.check_can_be_prepared(model)
