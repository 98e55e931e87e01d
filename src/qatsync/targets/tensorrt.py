"""TensorRT, which wants symmetric sites on the inputs of layers, and on skip connections."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from qatsync.capture.graph import Key, Source, Use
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

    def cannot_ship(self, ops: Mapping[Key, OpPlan]) -> str:
        problems = {op.name: problem for key, op in ops.items() if (problem := _lacks(key, op))}
        if not problems:
            return ""
        name, problem = next(iter(problems.items()))
        return (
            f"TensorRT has no {problem}, as in {name}, so it cannot take {len(problems)} of this "
            "model's ops. Use the recipe 'int8' or 'fp8', for all or in Recipe(overrides=...)."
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


def _lacks(key: Key, op: OpPlan) -> str:
    """Its int4 is for weights alone, and only for those of a matrix product."""
    for site in filter(None, (*op.inputs, op.output)):
        if site.format.number.bits != 8 and not site.format.dynamic_dims:
            return f"{site.format.number.bits}-bit activations"
    if op.weight is not None and op.weight.format.number.bits <= 4 and key.kind.startswith("conv"):
        return "convolutions with weights of 4 bits or fewer"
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
