"""What is quantized, what is not, and why."""

from dataclasses import dataclass

from torch import nn

from qatsync.capture.graph import Graph, Key, module_of
from qatsync.planning.placement import Placement
from qatsync.planning.plan import Layer
from qatsync.runtime.state import roots

_ELEMENTWISE = ("add", "cat", "mul", "repeat", "sub")


@dataclass(frozen=True)
class Summary:
    """A model's layers, with their multiply-accumulates on the example that first reached them."""

    layers: tuple[Layer, ...]

    @property
    def left_in_float(self) -> dict[str, str]:
        """The reason for each layer or weight that is not quantized, by its name."""
        return {layer.name: layer.reason for layer in self.layers if layer.reason}

    @property
    def quantized_share(self) -> float:
        """The share of multiply-accumulates that have quantized weights, from 0 to 1."""
        total = sum(layer.macs for layer in self.layers)
        return sum(layer.macs for layer in self.layers if not layer.reason) / max(total, 1)

    def __str__(self) -> str:
        left = self.left_in_float
        lines = [
            f"{len(self.layers) - len(left)} layers are quantized, with "
            f"{self.quantized_share:.1%} of the multiply-accumulates."
        ]
        if left:
            width = max(map(len, left))
            lines += ["Left in float:", *(f"  {name:{width}}  {why}" for name, why in left.items())]
        return "\n".join(lines)


def summary(model: nn.Module) -> Summary:
    """List what ``prepare`` quantized, and what it left in float and why. Print the result."""
    return Summary(tuple(layer for root in roots(model) for layer in root._qatsync.plan.layers))


def list_layers(model: nn.Module, graph: Graph, placement: Placement) -> tuple[Layer, ...]:
    layers = [
        Layer(placement.names[key], node.macs, _why_float(placement, key))
        for key, node in graph.nodes.items()
        if node.op.role in ("weighted", "recurrent")
    ]
    evaluated = {module_of(path) for path in graph.eval_calls}
    for name, parameter in model.named_parameters():
        owner, _, own_name = name.rpartition(".")
        reader = graph.readers.get(name)
        # Position tables and the like are only added to data, which is no work to speak of.
        is_weight = reader is None or "weight" in own_name or reader not in _ELEMENTWISE
        if parameter.dim() < 2 or reader == "" or not is_weight:
            continue
        if reader in ("matmul", "addmm", "linear", "conv"):
            reason = f"the '{reader}' that reads it stays in float"
        elif reader is not None:
            reason = f"'{reader}' has no quantized form"
        elif owner in graph.train_modules and owner not in evaluated:
            reason = "it runs only in training"
        else:
            reason = "no example reached it, or it runs outside Python"
        layers.append(Layer(name, 0, reason))
    return (*layers, *graph.products.values())


def _why_float(placement: Placement, key: Key) -> str | None:
    if placement.nodes[key].weight_shape is None:
        return placement.nodes[key].why_float
    return None if placement.is_quantized_layer(key) else "the recipe keeps it in float"
