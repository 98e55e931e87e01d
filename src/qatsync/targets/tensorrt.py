"""TensorRT, which wants symmetric sites on the inputs of layers, and on skip connections."""

from dataclasses import dataclass

from qatsync.capture.graph import Key, Source, Use
from qatsync.ops.layers import Layer
from qatsync.ops.norm import BatchNorm
from qatsync.targets.base import Target
from qatsync.targets.selection import Selection


@dataclass(frozen=True)
class TensorRT(Target):
    def select(self, selection: Selection) -> None:
        """A residual add joins the kernel of the convolution before it if its skip is quantized."""
        nodes = selection.nodes
        convs = {selection.folds.get(key, key): key for key in nodes if key.kind == "conv"}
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
