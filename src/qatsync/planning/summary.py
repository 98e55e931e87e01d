"""What is quantized, what is not, and why."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from qatsync.capture.graph import Graph, Key, Layer, module_of, op_name
from qatsync.formats.recipe import Recipe
from qatsync.ops.sites import OpPlan
from qatsync.planning.experts import is_stack

_KEPT = "the recipe keeps it in float"
_ELEMENTWISE = ("add", "cat", "mul", "repeat", "sub")
_INDEX = re.compile(r"(?<![^.])\d+(?=[.:])")  # a module's place in a list of blocks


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
        lines += _differences([layer for layer in self.layers if not layer.reason])
        if rows := collapsed(left):
            width = max(map(len, rows))
            lines += ["Left in float:", *(f"  {name:{width}}  {why}" for name, why in rows.items())]
        return "\n".join(lines)


def _differences(layers: Sequence[Layer]) -> list[str]:
    """Where overrides or ``tune`` have made the quantized layers unlike each other."""
    lines, numbers = [], Counter(layer.number for layer in layers)
    if len(numbers) > 1:
        counts = (f"{number} in {count}" for number, count in numbers.most_common())
        lines.append(f"Their weights are {', '.join(counts)}.")
    products = [layer for layer in layers if layer.macs]
    in_float = [layer for layer in products if layer.float_input]
    if 0 < len(in_float) < len(products):
        share = sum(layer.macs for layer in in_float) / sum(layer.macs for layer in products)
        lines.append(f"These, with {share:.1%} of that, have float activations:")
        lines += [f"  {name}" for name in collapsed({layer.name: "" for layer in in_float})]
    return lines


def collapsed(reasons: Mapping[str, str]) -> dict[str, str]:
    """One row, such as ``layers.{0-29}.attn``, for the same reason in repeated blocks."""
    rows = list(reasons.items())
    deepest = max((len(_INDEX.findall(name)) for name in reasons), default=0)
    for level in reversed(range(deepest)):
        rows = _joined(rows, level)
    return dict(rows)


def _joined(rows: Sequence[tuple[str, str]], level: int) -> list[tuple[str, str]]:
    """Join the rows that differ only in one of their names' indices."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for name, why in rows:
        indices = list(_INDEX.finditer(name))
        start, end = indices[level].span() if level < len(indices) else (len(name), len(name))
        groups.setdefault((name[:start], name[end:], why), []).append(name[start:end])
    return [(head + _as_runs(group) + tail, why) for (head, tail, why), group in groups.items()]


def _as_runs(indices: Sequence[str]) -> str:
    if len(indices) == 1:
        return indices[0]
    runs: list[list[str]] = []
    for index in sorted(indices, key=int):
        if runs and int(index) == int(runs[-1][-1]) + 1:
            runs[-1][1:] = [index]
        else:
            runs.append([index])
    return "{" + ",".join("-".join(run) for run in runs) + "}"


def list_layers(
    graph: Graph,
    ops: Mapping[Key, OpPlan],
    recipes: Mapping[Key, Recipe | None],
    reasons: Mapping[Key, str],
) -> tuple[Layer, ...]:
    """``reasons`` are the target's, for the layers that it keeps in float."""
    layers: list[Layer] = []
    listed: set[str] = set()
    # A recipe without experts quantizes a stack's matrices where constant indices pick them.
    done = {graph.nodes[key].stack for key, op in ops.items() if op.weight is not None}
    for key, node in graph.nodes.items():
        if (is_stack(key) or key in reasons) and key not in ops and key not in done:
            layers.append(Layer(op_name(key), node.macs, reasons.get(key, _KEPT)))
            listed.update(*(source.parameters for source in node.weights))
    for key, op in ops.items():
        node = graph.nodes[key]
        if node.stack is not None and op.weight is None:
            continue
        if op.weight is not None:
            float_input = (recipe := recipes[key]) is not None and recipe.activations is None
            number = op.weight.format.number.label
            layers.append(Layer(op.name, node.macs, None, number, float_input))
        elif node.op.is_layer or node.why_float:
            why = node.why_float or reasons.get(key, _KEPT)
            layers.append(Layer(op.name, node.macs, why))
        listed.update(*(source.parameters for source in node.weights))
    evaluated = {module_of(path) for path in graph.eval_calls}
    for name in graph.matrices:
        if name not in listed and (reason := _why_float(graph, name, evaluated)):
            layers.append(Layer(name, 0, reason))
    return (*layers, *graph.products.values())


def _why_float(graph: Graph, parameter: str, evaluated: set[str]) -> str | None:
    """For a parameter that no weight site takes. None if it is not worth a line."""
    owner, _, own_name = parameter.rpartition(".")
    reader = graph.readers.get(parameter)
    # Position tables and the like are only added to data, which is no work to speak of.
    if reader == "" or (reader in _ELEMENTWISE and "weight" not in own_name):
        return None
    if reader == "embedding":
        return "it is an embedding, and its recipe has no embeddings="
    if reader in ("matmul", "addmm", "linear", "conv"):
        return f"the '{reader}' that reads it stays in float"
    if reader is not None:
        return f"'{reader}' has no quantized form"
    if owner in graph.train_modules and owner not in evaluated:
        return "it runs only in training"
    return "no example reached it, or it runs outside Python"
