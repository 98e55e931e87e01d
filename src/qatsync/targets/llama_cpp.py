"""llama.cpp, which has its own code for each architecture, and reads Q4_0 and Q8_0 from GGUF."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from torch import nn

from qatsync.capture.graph import Graph, Key, Node, module_of
from qatsync.formats.integer import Integer
from qatsync.formats.recipe import Recipe, recipe_for
from qatsync.formats.rounded_scales import GgmlBlocks
from qatsync.formats.scaled import WeightFormat
from qatsync.formats.specs import Weights
from qatsync.targets.language import NO_FORM, LanguageTarget, not_in_groups
from qatsync.targets.llama_cpp_tokenizers import problem_with_own
from qatsync.targets.rebuilding import loaded_class

BLOCK = 32
# The classes of transformers that can be written, and llama.cpp's names for them.
ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "llama",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "GemmaForCausalLM": "gemma",
    "Gemma2ForCausalLM": "gemma2",
    "Gemma3ForCausalLM": "gemma3",
}
_Q8_0 = Weights(8, "group", BLOCK)
# For Gemma 2 and 3: every how many layers one attends to all, and the depth of the 27B model.
_FULL_ATTENTION_PERIOD = {"gemma2": 2, "gemma3": 6}
_DEPTH_OF_27B = {"gemma2": 46, "gemma3": 62}


@dataclass(frozen=True)
class LlamaCpp(LanguageTarget):
    exporter: ClassVar[str] = "gguf"

    def with_details(self, model: nn.Module, skeleton: Any) -> Self:
        check_architecture(model, self.layout.tied)
        problem = problem_with_own(model.config)
        return replace(self, warnings=(*self.warnings, problem)) if problem else self

    def recipe(self, given: Recipe | str) -> Recipe:
        # How llama.cpp rounds activations depends on its backend, and is not in the file.
        return Recipe(_Q8_0, None) if given == "w8a8" else super().recipe(given)

    def cannot_run(self, recipe: Recipe) -> str:
        for spec in filter(None, (recipe.weights, recipe.embeddings)):
            if replace(spec, learned=False) not in (_Q8_0, replace(_Q8_0, bits=4)):
                return (
                    "takes Q4_0 and Q8_0, which are integers of 4 or 8 bits in groups of 32, not "
                    f"{spec}. Use the recipe 'w4a16' or 'w8a8'."
                )
        if recipe.activations is not None:
            return "stores no format for activations. Use 'w4a16', 'w8a8' or activations=None."
        return ""

    def layer_recipe(self, name: str, node: Node, own: Recipe, whole: Recipe) -> Recipe | str:
        if name not in self.layout.linear and name != self.layout.embedding:
            return f"{NO_FORM}it is no nn.Linear"
        return f"{NO_FORM}{reason}" if (reason := not_in_groups(node, BLOCK)) else own

    def settle(
        self, graph: Graph, recipe: Recipe, asked: Mapping[Key, Recipe | None]
    ) -> dict[Key, Recipe | str | None]:
        """As in stock files, the head has 8 bits, and the embedding is like the other layers."""
        head = recipe_for(recipe, self.layout.head or "", first_or_last=True)
        if head is recipe:
            head = Recipe(_Q8_0, None)
        elif head is not None and self.layout.tied:  # two learned ratios would drift apart
            head = replace(head, weights=replace(head.weights, learned=False))
        asked = dict(asked)
        for key, own in asked.items():
            if module_of(key.path) == self.layout.head:
                asked[key] = head
            elif key.kind == "embedding" and self.layout.tied:
                asked[key] = head and replace(head, embeddings=head.weights)
            elif key.kind == "embedding":
                asked[key] = own and replace(own, embeddings=own.embeddings or own.weights)
        return super().settle(graph, recipe, asked)

    def weight_format(self, spec: Weights, axis: int, shape: tuple[int, ...]) -> WeightFormat:
        number = Integer(-8, 7) if spec.bits == 4 else Integer(-127, 127)
        return GgmlBlocks(number, 0, BLOCK, spec.learned)


def architecture(model: nn.Module) -> str:
    """llama.cpp's name for it. A subclass counts unless it has a forward of its own."""
    kind = loaded_class(model).__name__
    if kind not in ARCHITECTURES:
        raise ValueError(
            f"the target 'llama.cpp' takes {', '.join(ARCHITECTURES)}, not {type(model).__name__}. "
            "The target 'vllm' takes other architectures."
        )
    return ARCHITECTURES[kind]


def check_architecture(model: nn.Module, tied: bool) -> None:
    for setting, value, allowed in _fixed_settings(model.config, architecture(model), tied):
        if value not in allowed:
            raise ValueError(
                f"the target 'llama.cpp' cannot take this {type(model).__name__}: its {setting} is "
                f"{value!r}, and must be {' or '.join(map(repr, allowed))}"
            )


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rope_settings(config: Any) -> Mapping[str, Any]:
    """For Gemma 3, those of the layers that attend to all tokens."""
    return config.rope_parameters.get("full_attention", config.rope_parameters)


def _fixed_settings(config: Any, kind: str, tied: bool) -> Iterator[tuple[str, Any, list[Any]]]:
    """What llama.cpp's code takes for granted, and would silently compute otherwise."""

    def fixed(name: str, *allowed: Any) -> tuple[str, Any, list[Any]]:
        return name, getattr(config, name, None) or allowed[0], list(allowed)

    rope, heads = rope_settings(config), config.num_attention_heads
    scalings = ["default", "linear", *(["llama3"] if kind == "llama" else [])]
    yield "rope_type", rope.get("rope_type", "default"), scalings
    yield "partial_rotary_factor", rope.get("partial_rotary_factor", 1.0), [1.0]
    yield fixed("use_sliding_window", False)
    yield fixed("use_bidirectional_attention", False)
    yield "is_causal", getattr(config, "is_causal", None) is not False, [True]
    if kind != "llama":
        yield fixed("attention_bias", False)
    if kind == "qwen2":
        yield fixed("head_dim", config.hidden_size // heads)
    if not kind.startswith("gemma"):
        yield fixed("hidden_act", "silu")
        return
    yield fixed("hidden_act" if kind == "gemma" else "hidden_activation", "gelu_pytorch_tanh")
    yield "tie_word_embeddings", tied, [True]
    if period := _FULL_ATTENTION_PERIOD.get(kind):
        depth = config.num_hidden_layers
        yield "num_hidden_layers", depth, [max(depth, period)]  # it crashes without a full one
        layers = ["sliding" if (layer + 1) % period else "full" for layer in range(depth)]
        yield fixed("layer_types", [f"{each}_attention" for each in layers])
        is_27b = depth == _DEPTH_OF_27B[kind]
        yield fixed(
            "query_pre_attn_scalar", config.hidden_size // heads if is_27b else head_size(config)
        )
    if kind == "gemma3":
        local = {"rope_type": "default", "rope_theta": 10000.0}
        yield "sliding_attention RoPE", config.rope_parameters["sliding_attention"], [local]
        yield fixed("attn_logit_softcapping", None)


TARGETS = (LlamaCpp("llama.cpp"),)
