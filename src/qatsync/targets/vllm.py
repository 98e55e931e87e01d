"""vLLM, and transformers, which both read the compressed-tensors format."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from torch import nn

from qatsync.capture.graph import Graph, Key, Layer, Node, module_of
from qatsync.formats.recipe import Recipe
from qatsync.formats.rounded_scales import MXFP4, NVFP4, HalfSpanTokens, PositiveScales
from qatsync.formats.scaled import ActivationFormat, WeightFormat
from qatsync.formats.specs import Activations, Weights, number_format
from qatsync.ops.experts import EXPERTS
from qatsync.ops.sites import OpPlan
from qatsync.ops.weight_sources import Stacked
from qatsync.targets.language import NO_FORM, SMALLEST_GROUP, LanguageTarget, not_in_groups
from qatsync.targets.rebuilding import has_auto_class, read_by_initializers, shapes_of
from qatsync.targets.saved_names import split_on_load, split_stacks, unconverted

_GROUP_SIZES = {"int": (128, 64, 32), "fp8_e4m3": (), "nvfp4": (16,), "mxfp4": (32,)}
_SCALES = {"nvfp4": NVFP4, "mxfp4": MXFP4}
# vLLM joins each of these sets into one product.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)


@dataclass(frozen=True)
class VLLM(LanguageTarget):
    heads: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    stacks: Mapping[str, int] = field(default_factory=dict, compare=False, repr=False)
    # The layers that transformers needs a float weight of, before it would unpack them.
    read_early: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    has_encoder: bool = field(default=False, compare=False, repr=False)
    split: tuple[str, ...] = field(default=(), compare=False, repr=False)
    unconverted: tuple[str, ...] = field(default=(), compare=False, repr=False)
    # The name of the model's class, if no auto class would build it from the folder.
    only_class: str = field(default="", compare=False, repr=False)

    exporter: ClassVar[str] = "compressed_tensors"

    def with_details(self, model: nn.Module, skeleton: Any) -> Self:
        heads = {*_outside_backbone(model), self.layout.head or ""}
        return replace(
            self,
            heads=frozenset(heads),
            stacks=split_stacks(model),
            unconverted=unconverted(model, shapes_of(skeleton)),
            has_encoder=skeleton.config.is_encoder_decoder,
            split=split_on_load(skeleton),
            only_class="" if has_auto_class(skeleton) else type(skeleton).__name__,
            read_early=read_by_initializers(skeleton),
        )

    def recipe(self, given: Recipe | str) -> Recipe:
        recipe = super().recipe(given)
        if given == "w4a16":
            layout = self.layout
            widths = [*layout.linear.values(), *layout.transposed.values(), *self.stacks.values()]
            widths = [width for width in widths if width % SMALLEST_GROUP == 0]
            size = next(s for s in _GROUP_SIZES["int"] if all(w % s == 0 for w in widths))
            return replace(recipe, weights=Weights(4, "group", size))
        if given == "fp8":
            return replace(recipe, activations=Activations(dynamic=True, format="fp8_e4m3"))
        return recipe

    def cannot_run(self, recipe: Recipe) -> str:
        weights, activations = recipe.weights, recipe.activations
        sizes = _GROUP_SIZES[weights.format]
        if recipe.embeddings is not None:
            return "keeps embeddings in float; leave out embeddings="
        if weights.per == "tensor":
            return "rounds fused layers again if each has one scale; use per='channel'"
        is_wrong_size = weights.per == "group" and weights.group_size not in sizes
        if is_wrong_size or (weights.format in _SCALES and weights.per != "group"):
            options = f"in groups of {' or '.join(map(str, sizes))}" if sizes else "per channel"
            return f"takes {weights.format} weights {options}, not {weights}"
        if activations is None:
            return ""
        if (weights.bits, weights.per) != (8, "channel") or activations != Activations(
            dynamic=True, format=weights.format
        ):
            return (
                "takes quantized activations only as 'w8a8' and 'fp8' have them: dynamic, in 8 "
                f"bits, with the same format of weights per channel. This recipe has {weights} "
                f"and {activations}."
            )
        return ""

    def layer_recipe(self, name: str, node: Node, own: Recipe, whole: Recipe) -> Recipe | str:
        if name in self.heads and own is whole:
            return "it is the head, which this target's files keep in float"
        if name == self.layout.head and self.layout.tied:
            raise ValueError(f"the target 'vllm' cannot load {name} both quantized and tied")
        if isinstance(stack := node.weights[0].expression, Stacked):
            if stack.key not in self.stacks:
                return f"{NO_FORM}transformers saves these experts as one tensor"
            own = _experts_recipe(own)
        elif name in self.layout.transposed:
            _check_transposed(name, own)
        elif name not in self.layout.linear:
            return f"{NO_FORM}it is no nn.Linear"
        if any(f"{name}.weight" in pair for pair in self.layout.ties.items()):
            return f"{NO_FORM}its weight is tied to another"
        size = own.weights.group_size if own.weights.per == "group" else 1
        if reason := not_in_groups(node, min(size, SMALLEST_GROUP)):
            return NO_FORM + reason
        if reason := not_in_groups(node, size):
            raise ValueError(f"the target 'vllm' cannot run {name}: {reason}; use smaller groups")
        return own

    def settle(
        self, graph: Graph, recipe: Recipe, asked: Mapping[Key, Recipe | None]
    ) -> dict[Key, Recipe | str | None]:
        settled = super().settle(graph, recipe, asked)
        _check_fused({module_of(k.path): own for k, own in settled.items() if k.kind == "linear"})
        stacks = {graph.nodes[k].weights[0].name: k for k in settled if k.kind == EXPERTS.kind}
        _check_experts({name: settled[key] for name, key in stacks.items() if name in self.stacks})
        self._check_unpacking(graph, settled)
        return settled

    def unpacks_on_load(self, layer: str, is_packed: bool) -> bool:
        """Whether transformers loads this quantized layer only under ``dequantize``."""
        return layer in self.layout.transposed or (is_packed and layer in self.read_early)

    def _check_unpacking(self, graph: Graph, settled: Mapping[Key, Recipe | str | None]) -> None:
        """``dequantize`` decodes all layers by one scheme, and then quantizes no inputs."""
        layers = {
            module_of(key.path): own
            for key, own in settled.items()
            if isinstance(own, Recipe) and graph.nodes[key].op.is_layer
            if graph.nodes[key].weight_shape and key.kind != EXPERTS.kind
        }
        early = [name for name, own in layers.items() if self.unpacks_on_load(name, _packs(own))]
        if early and len(set(map(_scheme, layers.values()))) > 1:
            raise ValueError(
                f"the target 'vllm' needs one format for all quantized layers of this model: "
                f"transformers must decode {early[0]} as it loads, and then decodes all alike. "
                "Overrides can still keep layers in float."
            )
        for pattern in self.split:
            if early or not any(re.search(f"{pattern}$", f"{name}.weight") for name in layers):
                raise ValueError(
                    "the target 'vllm' cannot take this model with this recipe: transformers loads "
                    f"its folder only if it has a quantized {pattern} that stays packed on loading"
                )

    def caveats(self, ops: Mapping[Key, OpPlan], layers: Sequence[Layer]) -> list[str]:
        return [*super().caveats(ops, layers), *self.loader_caveats(ops)]

    def loader_caveats(self, ops: Mapping[Key, OpPlan]) -> Iterator[str]:
        """Where only one of vLLM and transformers computes what was trained."""
        sites = {key: op.weight for key, op in ops.items() if op.weight is not None}
        experts = [key for key in sites if key.kind == EXPERTS.kind]
        if any(module_of(key.path) in self.layout.transposed for key in sites):
            yield (
                "this model's folder loads only in transformers, and not in vLLM: the two need the "
                "codes of GPT-2's Conv1D layers in different layouts."
            )
        if self.only_class:
            yield (
                f"load this model's folder with {self.only_class}.from_pretrained: no auto class "
                "of transformers builds that class from its config, so they would fail or load "
                "another model. vLLM may not know it either."
            )
        if self.has_encoder and any(op.inputs for op in ops.values()):
            yield (
                "after loading this model's folder in transformers, call the model once before "
                "generate, which would otherwise run the encoder on weights that are still codes."
            )
        if self.unconverted:
            yield (
                "this model's folder loads in transformers, and perhaps not in vLLM. It has "
                f"{self.unconverted[0]} under that name, unlike the float checkpoint, since "
                "transformers cannot convert it in a quantized folder."
            )
        if any(isinstance(sites[key].format, NVFP4) for key in experts):
            yield (
                "load this model's folder only in vLLM: transformers 5.27 drops the tensor scale "
                "of NVFP4 experts, and gives wrong logits. It loads 'mxfp4' and 'w4a16' experts "
                "exactly."
            )
        if any(ops[key].inputs for key in experts):
            yield (
                "transformers leaves the inputs of experts in float, so its logits differ a "
                "little from training's. vLLM quantizes them."
            )

    def weight_format(self, spec: Weights, axis: int, shape: tuple[int, ...]) -> WeightFormat:
        size = spec.group_size if spec.per == "group" else None
        kind = _SCALES.get(spec.format, PositiveScales)
        return kind(number_format(spec, signed=True), axis, size, spec.learned)

    def activation_format(self, spec: Activations, sample_dims: int) -> ActivationFormat:
        kind = HalfSpanTokens if spec.format == "int" else ActivationFormat
        return kind(number_format(spec, signed=True), dynamic_dims=1)


def _outside_backbone(model: Any) -> set[str]:
    backbone = set(model.base_model.modules())
    return {name for name, module in model.named_modules() if module not in backbone}


def _packs(recipe: Recipe) -> bool:
    """Whether the folder has ``weight_packed`` in the place of ``weight``."""
    return recipe.activations is None and recipe.weights.format != "fp8_e4m3"


def _check_transposed(name: str, recipe: Recipe) -> None:
    if recipe.activations is not None or recipe.weights.format in _SCALES:
        raise ValueError(
            f"the target 'vllm' cannot run {name} with this recipe: compressed-tensors has neither "
            "quantized inputs nor FP4 for GPT-2's Conv1D. Use 'w4a16', Recipe(Weights(8), None), "
            "or the target 'onnxruntime'."
        )


def _experts_recipe(recipe: Recipe) -> Recipe:
    if recipe.weights.format == "fp8_e4m3" and recipe.activations is None:
        raise ValueError("the target 'vllm' takes FP8 experts only with FP8 activations; use 'fp8'")
    # transformers loads integer experts only in the packed form, which is for weights alone.
    return replace(recipe, activations=None) if recipe.weights.format == "int" else recipe


def _check_experts(stacks: Mapping[str, Recipe | str | None]) -> None:
    """transformers loads all experts that are saved apart with one scheme, and none in float."""
    schemes = set()
    for name, own in stacks.items():
        if not isinstance(own, Recipe):
            reason = own or "the recipe keeps them in float"
            raise ValueError(f"the target 'vllm' must quantize the experts {name}, but {reason}")
        schemes.add(_scheme(own))
    if len(schemes) > 1:
        raise ValueError(
            "the target 'vllm' needs the same formats for the experts of all layers; give the "
            "override to all of them"
        )


def _check_fused(layers: Mapping[str, Recipe | str | None]) -> None:
    schemes: dict[tuple[str, tuple[str, ...]], dict[str, object]] = defaultdict(dict)
    for name, own in layers.items():
        block, _, leaf = name.rpartition(".")
        for fused in _FUSED:
            if leaf in fused:
                schemes[block, fused][name] = _scheme(own) if isinstance(own, Recipe) else None
    for members in schemes.values():
        if len(set(members.values())) > 1:
            raise ValueError(
                f"the target 'vllm' runs {', '.join(members)} as one layer, so they need the same "
                "formats; give the override to all of them"
            )


def _scheme(recipe: Recipe) -> object:
    return replace(recipe.weights, learned=False), recipe.activations


TARGETS = (VLLM("vllm"),)
