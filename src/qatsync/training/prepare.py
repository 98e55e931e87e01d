"""Turning a float model into one that trains for integers."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from qatsync.capture.graph import Graph
from qatsync.capture.survey import add_unreached_layers, survey
from qatsync.data_parallel.wrappers import unwrap
from qatsync.distributed.workers import Workers
from qatsync.formats.recipe import Recipe, check_overrides, get_recipe
from qatsync.planning.placement import Placement
from qatsync.planning.scopes import place_modules
from qatsync.planning.summary import Summary, list_layers
from qatsync.runtime.quantizer import Quantizer
from qatsync.runtime.state import State, attach, is_prepared
from qatsync.targets import get_target
from qatsync.training import agreement, ddp, install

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

    Args:
        example: A tuple of arguments, a dict of keyword arguments, or else the one argument.
        recipe: A ``Recipe``, or the name of one.
        target: The runtime: ``"onnxruntime"``, ``"onnxruntime-vnni"`` or ``"tensorrt"``.
        more_examples: Inputs that take other branches of the model.
        process_group: The workers that train this model, all of which must call this. By default
            all processes, once ``torch.distributed`` is initialised.
        alone: This process trains the model by itself, whatever others there are.
    """
    chosen, runtime = get_recipe(recipe), get_target(target)
    root = unwrap(model)
    _check(root, more_examples)
    if alone and process_group is not None:
        raise ValueError("pass process_group or alone=True, not both")
    names = [name for name, _ in root.named_modules()]
    workers = Workers(process_group, alone)
    agreement.check_same_model(root, chosen, runtime, workers)
    check_overrides(chosen, names)
    graph = agreement.shared_graph(lambda: _survey_all(root, example, more_examples), root, workers)
    add_unreached_layers(graph, root)
    placement = Placement(graph, chosen, runtime)
    layers = list_layers(root, graph, placement)
    if all(layer.reason for layer in layers):
        raise ValueError(
            f"this {type(root).__name__} has nothing to quantize: no convolution, linear or "
            f"recurrent layer can take it. {Summary(layers)}"
        )
    plan = placement.plan(chosen, layers)
    agreement.check_same_plan(root, plan, workers)
    ddp.check_wrappers(model, plan)
    module_plan = place_modules(graph, placement.steps, names)
    with torch.inference_mode(False):
        attach(root, State(plan, workers, Quantizer()), placement.spans)
        install.install(root, module_plan)
        agreement.begin(root)
        ddp.adopt_wrappers(model)
    return model


def _check(model: nn.Module, more_examples: Iterable[Any]) -> None:
    if isinstance(more_examples, torch.Tensor | Mapping):
        raise TypeError("more_examples takes a list of examples; put this one in a list")
    if not install.can_wrap(model):
        raise TypeError("a TorchScript module runs outside Python; prepare the model it came from")
    for name, module in model.named_modules():
        if is_prepared(module):
            raise ValueError(
                f"{f'the module {name!r}' if name else 'this model'} is already prepared; "
                "prepare works once, so start from a float model"
            )
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} is lazy; run the model once before prepare")
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device; load the weights before prepare")
        if type(tensor).__name__ == "DTensor":
            raise ValueError(f"{name} is sharded; call prepare before fully_shard")


def _survey_all(model: nn.Module, example: Any, more_examples: Iterable[Any]) -> Graph:
    graph = survey(model, example, "the example")
    for index, another in enumerate(more_examples):
        graph.merge(survey(model, another, f"more_examples[{index}]"))
    return graph
