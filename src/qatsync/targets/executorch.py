"""ExecuTorch with XNNPACK, whose layers run on int8 if their input and output are quantized."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from qatsync.capture.graph import Graph, Key, Node
from qatsync.formats.recipe import Recipe
from qatsync.formats.scaled import ActivationFormat, WeightFormat
from qatsync.ops.layers import Layer
from qatsync.targets.base import Target
from qatsync.targets.between_layers import BetweenLayers
from qatsync.targets.selection import Selection

_INTEGER_KERNELS = frozenset(["add", "avg_pool", "cat", "mul", "sigmoid", "silu"])
_ACTIVATION_FUNCTIONS = frozenset(["hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "relu"])


@dataclass(frozen=True)
class ExecuTorch(Target):
    # Its codes are int8 with any zero point. Those are the same grids, with 128 less in each code.
    signed_activations: ClassVar[bool] = False
    least_placement: ClassVar[int] = 2
    exporter: ClassVar[str] = "executorch"

    def cannot_run(self, recipe: Recipe) -> str:
        weights, activations = recipe.weights, recipe.activations
        if activations is None or not self.activation_format(activations, 1).is_static_int8:
            return f"takes static 8-bit integer activations, as in 'int8', not {activations}"
        if weights.format != "int" or weights.per == "group":
            return f"takes integer weights per channel or per tensor, not {weights}"
        if recipe.embeddings is not None:
            return "keeps embeddings in float; leave out embeddings="
        return ""

    def settle(
        self, graph: Graph, recipe: Recipe, asked: Mapping[Key, Recipe | None]
    ) -> dict[Key, Recipe | str | None]:
        settled = super().settle(graph, recipe, asked)
        for key, own in asked.items():
            if own is not None and _lacks_a_kernel(graph.nodes[key]):
                settled[key] = "XNNPACK has no integer kernel for it"
        return settled

    def bias_gain(self, weight: WeightFormat) -> int | None:
        return 1

    def select(self, selection: Selection) -> None:
        between = BetweenLayers(selection, _INTEGER_KERNELS, _ACTIVATION_FUNCTIONS)
        for key in selection.nodes:
            if (fmt := selection.int8_format(key)) is None:
                continue
            if key in selection.layers:
                selection.quantize_output(key, fmt)  # it has no kernel with a float output
            elif key.kind == "cat" and between.can_run_on_integers(key):
                _give_one_site(selection, key, fmt)
            elif between.can_run_on_integers(key):
                selection.run_on_integers(key, fmt)


def _lacks_a_kernel(node: Node) -> bool:
    if not node.op.is_layer or node.weight_shape is None:
        return False
    return not isinstance(node.op, Layer) or len(node.weight_shape) > 4


def _give_one_site(selection: Selection, cat: Key, fmt: ActivationFormat) -> None:
    """A concatenation only copies codes, so an op that feeds nothing else rounds to its grid."""
    selection.quantize_output(cat, fmt)
    for producer in {source.producer for each in selection.nodes[cat].inputs for source in each}:
        if producer in selection.outputs and selection.only_user(producer) == cat:
            del selection.outputs[producer], selection.kernel_of[producer]


TARGETS = (ExecuTorch("executorch"),)
