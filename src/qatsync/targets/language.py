"""What the runtimes for Hugging Face language models have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from torch import nn

from qatsync.capture.graph import Graph, Key, Layer, Node, module_of
from qatsync.formats.recipe import Recipe
from qatsync.ops.base import WeightedOp
from qatsync.ops.sites import OpPlan
from qatsync.ops.weight_sources import Stacked, Stored, transposed_key
from qatsync.targets.base import Target
from qatsync.targets.rebuilding import check_shapes, rebuilt, shapes_of
from qatsync.targets.replaced import about_replaced

SMALLEST_GROUP = 32
# How each reason starts for which a layer stays in float against the recipe.
NO_FORM = "the file cannot hold it quantized: "


@dataclass(frozen=True)
class Layout:
    """The parts of a model that its file treats differently, by module name."""

    linear: Mapping[str, int] = field(default_factory=dict)  # each nn.Linear's number of inputs
    # The same for GPT-2's Conv1D, whose weight has a column for each output.
    transposed: Mapping[str, int] = field(default_factory=dict)
    head: str | None = None
    embedding: str | None = None
    tied: bool = False
    ties: Mapping[str, str] = field(default_factory=dict)  # a key, and the one that loaders copy
    tensors: tuple[str, ...] = ()  # the keys of the float model's state dict

    @classmethod
    def of(cls, model: Any) -> Self:
        names = {module: name for name, module in model.named_modules()}
        head = model.get_output_embeddings()
        embedding = model.get_input_embeddings() if head is not None else None
        weights = [getattr(module, "weight", None) for module in (head, embedding)]
        return cls(
            linear={name: m.in_features for m, name in names.items() if isinstance(m, nn.Linear)},
            transposed={name: m.nx for m, name in names.items() if type(m).__name__ == "Conv1D"},
            head=names.get(head),
            embedding=names.get(embedding),
            tied=weights[0] is not None and weights[0] is weights[1],
            ties=dict(getattr(model, "all_tied_weights_keys", {})),
            tensors=tuple(shapes_of(model)),
        )


@dataclass(frozen=True)
class LanguageTarget(Target, ABC):
    """Its file holds weights by name and no graph, so only stock layers can be quantized."""

    layout: Layout = field(default=Layout(), compare=False, repr=False)
    warnings: tuple[str, ...] = field(default=(), compare=False, repr=False)  # about this model

    always_quantizes_experts: ClassVar[bool] = True
    holds_graph: ClassVar[bool] = False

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
        skeleton = rebuilt(model)
        check_shapes(shapes_of(model), skeleton)
        replaced = tuple(about_replaced(model, skeleton))
        target = replace(self, layout=Layout.of(model), warnings=replaced)
        return target.with_details(model, skeleton)

    @abstractmethod
    def with_details(self, model: nn.Module, skeleton: Any) -> Self:
        """The runtime's own part of ``for_model``. ``skeleton`` is what a loader builds."""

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

    def caveats(self, ops: Mapping[Key, OpPlan], layers: Sequence[Layer]) -> list[str]:
        left = [layer for layer in layers if (layer.reason or "").startswith(NO_FORM)]
        lost = sum(layer.macs for layer in left)
        share = lost / max(lost + sum(layer.macs for layer in layers if not layer.reason), 1)
        if share <= 0.2:
            return list(self.warnings)
        largest = max(left, key=lambda layer: layer.macs)
        return [
            *self.warnings,
            f"the target {self.name!r} leaves {share:.0%} of the work that this recipe is for in "
            f"float, as qatsync.summary lists. Of {largest.name}, {largest.reason}.",
        ]

    @abstractmethod
    def layer_recipe(self, name: str, node: Node, own: Recipe, whole: Recipe) -> Recipe | str:
        """The layer's recipe, or why it stays in float. ``own is whole`` without an override."""


def _why_float(node: Node, module: str) -> str:
    expressions = [source.expression for source in node.weights]
    keys = [e.key if isinstance(e, Stored | Stacked) else transposed_key(e) for e in expressions]
    is_own = all(key and key.rpartition(".")[0] == module for key in keys)
    return "" if is_own else f"{NO_FORM}it is not a layer's own, unchanged parameter"


def not_in_groups(node: Node, size: int) -> str:
    """Why a layer's rows cannot be cut into groups of this size, or "" if they can."""
    assert node.weight_shape is not None
    assert isinstance(node.op, WeightedOp)
    width = node.weight_shape[0 if node.op.axis else -1]
    return f"its {width} inputs are no multiple of {size}" if width % size else ""
