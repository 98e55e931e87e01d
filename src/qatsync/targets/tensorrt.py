"""TensorRT, which wants symmetric sites on the inputs of layers, and on skip connections."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from qatsync.capture.graph import Key, Source, Use, module_of
from qatsync.formats.recipe import Recipe
from qatsync.ops.layers import Layer
from qatsync.ops.norm import BatchNorm
from qatsync.ops.sites import OpPlan
from qatsync.targets.base import Target
from qatsync.targets.selection import Selection

_ACTIVATIONS = frozenset(["hardswish", "hardtanh", "leaky_relu", "relu", "silu"])


@dataclass(frozen=True)
class TensorRT(Target):
    scales_inputs: ClassVar[bool] = True
    computes_in_float16: ClassVar[bool] = True

    def cannot_ship(self, ops: Mapping[Key, OpPlan], recipes: Mapping[str, Recipe | None]) -> str:
        found = {key: _lacks(key, op, recipes.get(module_of(key.path))) for key, op in ops.items()}
        if not (refused := [key for key in found if found[key]]):
            return ""
        # A ReLU may hold the site of the layer after it, and it is the layer's recipe that counts.
        key = next((key for key in refused if ops[key].weight), refused[0])
        return (
            f"TensorRT has no {found[key]}, as in {ops[key].name}, so it cannot take "
            f"{len(refused)} of this model's ops. Prepare the model with the recipe 'int8' or "
            f"'fp8', or give one to such layers: Recipe(overrides={{{module_of(key.path)!r}: "
            "'int8'})."
        )

    def select(self, selection: Selection) -> None:
        """A residual add joins the kernel of the convolution before it if its skip is quantized."""
        nodes = selection.nodes
        convs = {selection.folds.get(key, key): key for key in nodes if key.kind == "conv"}
        if selection.placement > 1:  # that kernel takes an activation function before the add too
            users = {selection.only_user(end): conv for end, conv in convs.items()}
            convs |= {key: conv for key, conv in users.items() if key and key.kind in _ACTIVATIONS}
        features, order = _features(selection), {key: i for i, key in enumerate(nodes)}

        def first_read(conv: Key) -> int:
            return min(order.get(source.first_use.key, 0) for source in nodes[conv].inputs[0])

        for key, node in nodes.items():
            if key.kind != "add" or (fmt := selection.int8_format(key)) is None:
                continue
            mains = [
                (convs[source.producer], position)
                for position, (source, *others) in enumerate(node.inputs)
                if not others
                and source.producer in convs
                and Use(convs[source.producer], 0) in selection.inputs
                and selection.only_user(source.producer) == key
            ]
            if mains:
                # Of two convolutions, the shortcut is the one whose input was made first.
                _, main = max(mains, key=lambda each: first_read(each[0]))
                if node.inputs[1 - main] <= features:  # a mask or a position table is no skip
                    selection.inputs[Use(key, 1 - main)] = fmt


def _lacks(key: Key, op: OpPlan, recipe: Recipe | None) -> str:
    """Any weight can be dequantized ahead. With a static input, both must fit one kernel."""
    static = [s.format for s in (*op.inputs, op.output) if s and not s.format.dynamic_dims]
    if bits := {each.number.bits for each in static} - {8}:
        return f"{min(bits)}-bit activations"
    if op.weight is None:
        return ""
    weight, is_int4 = op.weight.format, op.weight.format.number.bits <= 4
    if is_int4 and math.prod(op.weight.shape) % 2:
        return "4-bit weights with an odd number of elements"
    if not (static or op.rounded_before) or recipe is None or recipe.activations is None:
        return ""
    if recipe.activations.bits != 8:
        return f"{recipe.activations.bits}-bit activations"
    if recipe.weights.format != recipe.activations.format:
        return "layers that mix integers and FP8"
    if weight.group_size and weight.group_size < op.weight.shape[1 - op.weight.axis]:
        return "weights in groups whose input has a static range"
    if is_int4 and key.kind.startswith("conv"):
        return "convolutions with weights of 4 bits or fewer whose input has a static range"
    if is_int4 and weight.axis is None:
        return "4-bit weights with one scale whose input has a static range"
    return ""


def _features(selection: Selection) -> set[Source]:
    """The values that layers take, and those that come from one through ops of the table."""
    features = selection.layer_inputs()
    derived: set[Key | None] = set(selection.folds.values())
    for key, node in selection.nodes.items():
        sources = {source for sources in node.inputs for source in sources}
        features |= {source for source in sources if source.producer in derived}
        if isinstance(node.op, Layer | BatchNorm) or sources <= features:
            derived.add(key)
    return features


TARGETS = (TensorRT("tensorrt"),)
