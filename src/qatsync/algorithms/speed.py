"""Choosing the convolutions that keep integer weights but compute in float, to be faster.

It goes by the target's rules and the example's sizes, not by timing, so all workers agree.
"""

import math
from dataclasses import replace

from qatsync.algorithms import overrides
from qatsync.capture.graph import Key, module_of
from qatsync.formats.recipe import Recipe
from qatsync.ops.layers import Conv
from qatsync.planning.plan import Plan
from qatsync.runtime.notices import some
from qatsync.runtime.state import Root

# The rules flatter float in thin layers, so a warning needs a margin: a share of the float time,
# and a number of multiply-adds that takes about 0.1 ms.
_CLEAR_SHARE, _CLEAR_LOSS = 0.25, 5e6


def for_speed(plan: Plan, float_if_faster: bool) -> tuple[Recipe, list[str]]:
    """The recipe with the newest placement, and the modules that it now has compute in float."""
    slow = _slow_layers(plan) if float_if_faster else set()
    others = {module_of(key.path) for key, op in plan.ops.items() if op.weight and key not in slow}
    modules = sorted({module_of(key.path) for key in slow} - others)
    added = overrides.with_float_activations(plan, modules)
    return replace(overrides.with_overrides(plan.recipe, added), placement=2), modules


def lost_speed(root: Root) -> list[str]:
    """A warning if slow integer kernels undo the others' gain, and ``tune`` has not had its say."""
    state = root._qatsync
    if state.quantizer is None or state.is_tuned:
        return []
    # The rules are for convolutions, so other layers are taken to gain all of their time.
    nodes = state.plan.graph.nodes.values()
    margin = sum(node.macs * (_CLEAR_SHARE if isinstance(node.op, Conv) else 1) for node in nodes)
    if _Costs(state.plan).with_float(set()) < max(margin, _CLEAR_LOSS):
        return []
    layers = sorted({module_of(key.path) for key in _slow_layers(state.plan)})
    return [
        "this file is likely to be little or no faster than float, since some layers are faster "
        f"with float activations: {some(layers)}. Call qatsync.tune in place of calibrate, which "
        "has them compute in float. qatsync.benchmark times the file."
    ]


def _slow_layers(plan: Plan) -> set[Key]:
    """The first layers, whose tensors are large, then single ones, then whole runs of them."""
    costs = _Costs(plan)
    order = list(costs.saved)
    slow = min((set(order[:count]) for count in range(len(order) + 1)), key=costs.with_float)
    for key in order:
        slow = min(slow, slow ^ {key}, key=costs.with_float)
    for region in costs.regions(slow):
        slow = min(slow, slow | region, key=costs.with_float)
    return slow


def _is_integer_conv(plan: Plan, key: Key) -> bool:
    node, recipe = plan.graph.nodes[key], plan.recipes[module_of(key.path)]
    if not (isinstance(node.op, Conv) and node.macs and plan.ops[key].weight):
        return False
    spec = None if recipe is None else recipe.activations
    return spec is not None and spec.format == "int" and spec.bits <= 8 and not spec.dynamic


class _Costs:
    """The integer convolutions in order, and which feed which through ops that are no layers."""

    def __init__(self, plan: Plan) -> None:
        self._nodes, self._target = plan.graph.nodes, plan.target
        self._before: dict[Key, set[Key]] = {}
        reaching: dict[Key | None, set[Key]] = {}
        concatenated: set[Key] = set()  # layers whose channels cannot be padded
        for key, node in self._nodes.items():
            producers = {source.producer for sources in node.inputs for source in sources}
            earlier = set().union(*(reaching.get(producer, ()) for producer in producers))
            if key in plan.ops and _is_integer_conv(plan, key):
                self._before[key], reaching[key] = earlier, {key}
            elif not node.op.is_layer:
                reaching[key] = earlier
            if key.kind == "cat":
                concatenated.update(earlier)
        self._last = self._before.keys() - set().union(*self._before.values())
        self.saved = {
            key: self._target.time_saved(
                self._nodes[key], can_pad=concatenated.isdisjoint({key, *earlier})
            )
            for key, earlier in self._before.items()
        }

    def with_float(self, slow: set[Key]) -> float:
        """The time over that of the float model, if these layers compute in float."""
        entering, leaving = {}, {}
        for key, earlier in self._before.items():
            node = self._nodes[key]
            tensor, size = frozenset(node.inputs[0]), math.prod(node.input_shape)
            if key in slow and earlier - slow:
                leaving[tensor] = size
            elif key not in slow and (not earlier or earlier & slow):
                entering[tensor] = size
        returned = sum(self._nodes[key].outputs for key in self._last - slow)
        sizes = sum(entering.values()), sum(leaving.values()) + returned
        saved = math.fsum(time for key, time in self.saved.items() if key not in slow)
        return self._target.conversion_time(*sizes) - saved

    def regions(self, slow: set[Key]) -> list[set[Key]]:
        """The runs of integer layers that are left between these."""
        found: list[set[Key]] = []
        for key in (key for key in self._before if key not in slow):
            joined = [region for region in found if region & self._before[key]]
            found = [region for region in found if region not in joined]
            found.append({key}.union(*joined))
        return found
