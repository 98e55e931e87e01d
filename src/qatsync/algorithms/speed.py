"""Choosing the convolutions that keep integer weights but compute in float, to be faster.

It goes by the target's rules and the example's sizes, not by timing, so all workers agree.
"""

import math
from dataclasses import replace

from qatsync.algorithms import overrides
from qatsync.capture.graph import Key, Node, module_of
from qatsync.formats.recipe import Recipe
from qatsync.ops.layers import Conv
from qatsync.planning.plan import Plan


def for_speed(plan: Plan, float_if_faster: bool) -> tuple[Recipe, list[str]]:
    """The recipe with the newest placement, and the modules that it now has compute in float."""
    slow = _slow_layers(plan) if float_if_faster else set()
    others = {module_of(key.path) for key, op in plan.ops.items() if op.weight and key not in slow}
    modules = sorted({module_of(key.path) for key in slow} - others)
    added = overrides.with_float_activations(plan, modules)
    return replace(overrides.with_overrides(plan.recipe, added), placement=2), modules


def _slow_layers(plan: Plan) -> set[Key]:
    """Those with slow kernels, and runs of others that save less than their conversions cost."""
    nodes, target = plan.graph.nodes, plan.target
    saved = {key: target.time_saved(nodes[key]) for key in plan.ops if _is_integer_conv(plan, key)}
    slow = {key for key, time in saved.items() if time < 0}
    links = _Links(nodes, set(saved) - slow)
    for region in links.regions():
        entering = {
            frozenset(nodes[key].inputs[0]): math.prod(nodes[key].input_shape)
            for key in region
            if not links.before[key]
        }
        read = {earlier for key in region for earlier in links.before[key]}
        leaving = sum(_outputs(nodes[key]) for key in region - read)
        cost = target.conversion_time(sum(entering.values()), leaving)
        if sum(saved[key] for key in sorted(region)) < cost:
            slow |= region
    return slow


def _is_integer_conv(plan: Plan, key: Key) -> bool:
    node, recipe = plan.graph.nodes[key], plan.recipes[module_of(key.path)]
    if not (isinstance(node.op, Conv) and node.macs and plan.ops[key].weight):
        return False
    spec = None if recipe is None else recipe.activations
    return spec is not None and spec.format == "int" and spec.bits <= 8 and not spec.dynamic


def _outputs(conv: Node) -> int:
    assert conv.weight_shape is not None
    return conv.macs // math.prod(conv.weight_shape[1:])


class _Links:
    """For each of these layers, those that feed it through ops that can stay on integers."""

    def __init__(self, nodes: dict[Key, Node], layers: set[Key]) -> None:
        self.before: dict[Key, set[Key]] = {}
        reaching: dict[Key | None, set[Key]] = {}
        for key, node in nodes.items():
            producers = (source.producer for sources in node.inputs for source in sources)
            earlier = set().union(*(reaching.get(producer, ()) for producer in producers))
            if key in layers:
                self.before[key], reaching[key] = earlier, {key}
            elif not node.op.is_layer:
                reaching[key] = earlier

    def regions(self) -> list[set[Key]]:
        found: list[set[Key]] = []
        for key, earlier in self.before.items():
            joined = [region for region in found if region & earlier]
            found = [region for region in found if not region & earlier]
            found.append({key}.union(*joined))
        return found
