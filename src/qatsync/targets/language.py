"""What the runtimes for Hugging Face language models have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from torch import nn

from qatsync.capture.graph import Graph, Key, Node, module_of
from qatsync.formats.recipe import Recipe
from qatsync.ops.base import WeightedOp
from qatsync.ops.weight_sources import Stacked, Stored
from qatsync.targets.base import Target

SMALLEST_GROUP = 32


@dataclass(frozen=True)
class Layout:
    """The parts of a model that its file treats differently, by module name."""

    linear: Mapping[str, int] = field(default_factory=dict)  # each nn.Linear's number of inputs
    head: str | None = None
    embedding: str | None = None
    tied: bool = False
    tensors: tuple[str, ...] = ()  # the keys of the float model's state dict

    @classmethod
    def of(cls, model: Any) -> Self:
        names = {module: name for name, module in model.named_modules()}
        head = model.get_output_embeddings()
        embedding = model.get_input_embeddings() if head is not None else None
        weights = [getattr(module, "weight", None) for module in (head, embedding)]
        return cls(
            linear={name: m.in_features for m, name in names.items() if isinstance(m, nn.Linear)},
            head=names.get(head),
            embedding=names.get(embedding),
            tied=weights[0] is not None and weights[0] is weights[1],
            tensors=tuple(key for key in model.state_dict() if not key.startswith("qatsync_")),
        )


@dataclass(frozen=True)
class LanguageTarget(Target, ABC):
    """Its file holds weights by name and no graph, so only stock layers can be quantized."""

    layout: Layout = field(default=Layout(), compare=False, repr=False)

    always_quantizes_experts: ClassVar[bool] = True

    def for_model(self, model: nn.Module) -> Self:
        if not any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__):
            raise ValueError(
                f"the target {self.name!r} takes a Hugging Face transformers model, not a "
                f"{type(model).__name__}; if that holds one, prepare the one inside"
            )
        if getattr(model.config, "quantization_config", None):
            raise ValueError(
                f"this {type(model).__name__} is already quantized by another library; start from "
                "the float model"
            )
        return replace(self, layout=Layout.of(model))

    def settle(
        self, graph: Graph, recipe: Recipe, asked: Mapping[Key, Recipe | None]
    ) -> dict[Key, Recipe | str | None]:
        settled = super().settle(graph, recipe, asked)
        for key, own in asked.items():
            node = graph.nodes[key]
            if own is not None and node.weight_shape and isinstance(node.op, WeightedOp):
                name = module_of(key.path)
                settled[key] = _why_float(node, name) or self.layer_recipe(name, node, own, recipe)
        return settled

    @abstractmethod
    def layer_recipe(self, name: str, node: Node, own: Recipe, whole: Recipe) -> Recipe | str:
        """The layer's recipe, or why it stays in float. ``own is whole`` without an override."""


def _why_float(node: Node, module: str) -> str:
    expressions = [source.expression for source in node.weights]
    keys = [e.key if isinstance(e, Stored | Stacked) else None for e in expressions]
    is_own = all(key and key.rpartition(".")[0] == module for key in keys)
    return "" if is_own else "the file quantizes only a layer's own, unchanged parameter"


def not_in_groups(node: Node, size: int) -> str:
    """Why a layer's rows cannot be cut into groups of this size, or "" if they can."""
    assert node.weight_shape is not None
    width = node.weight_shape[-1]
    return f"its {width} inputs are no multiple of {size}" if width % size else ""
