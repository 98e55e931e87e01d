"""Giving more bits, or float, to the few sites that hurt, within a budget."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch.nn.parallel import DistributedDataParallel

from qatsync.algorithms import overrides
from qatsync.algorithms.speed import for_speed
from qatsync.algorithms.tuning.runs import Runs
from qatsync.capture.graph import Key, module_of
from qatsync.distributed import shards
from qatsync.formats.recipe import Recipe
from qatsync.formats.scaled import ActivationFormat, WeightFormat
from qatsync.formats.specs import Weights
from qatsync.ops.weight_sources import attribute
from qatsync.planning.placement import make_plan
from qatsync.planning.plan import Plan
from qatsync.runtime.replanning import names
from qatsync.runtime.state import Root
from qatsync.runtime.tables import log_scale_deltas

USUAL_BUDGET = 0.1
# Errors of the outputs: that of a model which needs no lift, and that of a site which ruins one.
_HEALTHY, RUINOUS = 0.03, 0.15
# A lift must take away this share of the squared error, and so many times its share of the cost.
_LEAST_SHARE, _LEAST_RETURN = 0.02, 2.0
# A range stands out if its effect is so many times the mean, and this error by itself.
_TIMES_THE_MEAN, _NEGLIGIBLE = 6.0, 0.002


@dataclass(frozen=True)
class Budget:
    """As shares. None is the usual one, which gives way to a range that ruins the model."""

    compute: float | None
    size: float | None

    def allows(self, cost: "Cost", needed: bool) -> bool:
        usual = math.inf if needed else USUAL_BUDGET
        limits = (usual if limit is None else limit for limit in (self.compute, self.size))
        return all(spent <= limit for spent, limit in zip(cost, limits, strict=True))


class Cost(NamedTuple):
    compute: float  # the share of the quantized multiply-accumulates that lose their kernel
    size: float  # by what share the weights grow

    def __str__(self) -> str:
        compute, size = self
        return f"{compute:.1%} of the quantized multiply-accumulates and {size:.1%} more size"


class Lifter:
    """Costs are counted from the recipe that ``prepare`` got."""

    def __init__(self, runs: Runs, budget: Budget) -> None:
        self._runs, self._budget, root = runs, budget, runs.root
        self._given = make_plan(runs.plan.graph, root._qatsync.given_recipe, runs.plan.target)
        self._float_bits = 8 * max(root.parameters(), key=lambda p: p.numel()).element_size()
        self._other_bits = _bits_outside_sites(root, self._given)
        wrapped = any(isinstance(each, DistributedDataParallel) for each in runs.given.modules())
        self._deltas_are_held = wrapped or shards.has_shards(root)

    def cost(self, plan: Plan) -> Cost:
        given, nodes = self._given, plan.graph.nodes
        layers = [key for key, op in given.ops.items() if op.weight]
        lost = [key for key in layers if _kernel(plan, key) != _kernel(given, key)]
        compute = sum(nodes[key].macs for key in lost) / max(sum(nodes[k].macs for k in layers), 1)
        return Cost(compute, self._file_bits(plan) / self._file_bits(given) - 1)

    def _file_bits(self, plan: Plan) -> int:
        bits = {site.name: site.format.number.bits for site in plan.weights}
        sizes = (
            math.prod(site.shape) * bits.get(site.name, self._float_bits)
            for site in self._given.weights
        )
        return max(self._other_bits + sum(sizes), 1)

    def faster(self, plan: Plan, float_if_faster: bool, places: bool) -> tuple[Plan, list[str]]:
        """With the newest placement if it ``places``, and with these modules computing in float.

        The usual budget does not pay for them, but one that the user has set must cover them.
        """
        for wanted in (float_if_faster, False):
            recipe, modules = for_speed(plan, wanted)
            placement = (recipe if places else plan.recipe).placement
            new = self._for(plan, replace(recipe, placement=placement))
            if new is not None and self._budget.allows(self.cost(new), needed=True):
                if self._budget.compute is None and modules:
                    self._given = new
                return new, modules
        return plan, []

    def in_float(self, plan: Plan, modules: Iterable[str]) -> Plan:
        """With these modules in float, as far as a budget that the user has set allows."""
        for module in modules:
            lifted = self._planned(plan, {module: None})
            if lifted is not None and self._budget.allows(self.cost(lifted), needed=True):
                plan = lifted
        return plan

    def lifted(self, plan: Plan, effects: Mapping[str, float]) -> Plan:
        """``effects`` has each site's part of the outputs' squared error."""
        left, standing_out = math.fsum(effects.values()), _standing_out(plan, effects)
        least = left * _LEAST_SHARE / 4
        names = effects if left >= _HEALTHY**2 else standing_out
        worth = [name for name in names if effects[name] >= least]
        returns = {name: self._offer(plan, name, effects) for name in worth}
        for name in sorted(worth, key=lambda name: -returns[name][1] / (returns[name][2] + 1e-3)):
            lifted, gain, price = self._offer(plan, name, effects)
            fmt = _formats(plan).get(name)
            is_range = isinstance(fmt, ActivationFormat) and fmt.number.bits >= 8
            needed = is_range and effects[name] >= RUINOUS**2
            wanted = left >= _HEALTHY**2 or name in standing_out
            pays = wanted and gain >= left * max(_LEAST_SHARE, _LEAST_RETURN * price)
            if gain and (needed or pays) and self._budget.allows(self.cost(lifted), needed):
                if left < _HEALTHY**2:
                    lifted = self._wholly_in_float(plan, name) or lifted
                gone = _changed(plan, lifted)
                effects = {name: 0.0 if name in gone else each for name, each in effects.items()}
                plan, left = lifted, left - gain
        return plan

    def _wholly_in_float(self, plan: Plan, name: str) -> Plan | None:
        """If there is room. The layer computes in float anyway, so its codes save only size."""
        lifted = self._planned(plan, dict.fromkeys(sorted(plan.causes[name])))
        return lifted if lifted and self._budget.allows(self.cost(lifted), needed=False) else None

    def _offer(
        self, plan: Plan, name: str, effects: Mapping[str, float]
    ) -> tuple[Plan, float, float]:
        """The plan with a site lifted, the squared error that this saves, and its cost."""
        for added in _ways_to_lift(plan, name) if effects[name] else ():
            if (lifted := self._planned(plan, added)) and name in (gone := _changed(plan, lifted)):
                gain = math.fsum(effects.get(each, 0.0) for each in gone)
                return lifted, gain, sum(self.cost(lifted)) - sum(self.cost(plan))
        return plan, 0.0, 0.0

    def _planned(self, plan: Plan, added: Mapping[str, Recipe | None]) -> Plan | None:
        recipe = overrides.with_overrides(plan.recipe, overrides.only_for(plan, added))
        return self._for(plan, recipe)

    def _for(self, plan: Plan, recipe: Recipe) -> Plan | None:
        """None if the target refuses the recipe, or if it is too late for it."""
        try:
            new = make_plan(plan.graph, recipe, plan.target, (), names(plan.factors))
        except ValueError:
            return None
        # DDP and FSDP hold the parameter of learned scales, which so has to keep its length.
        resized = self._deltas_are_held and _deltas(new) != _deltas(plan)
        return new if new.weights and not resized else None


def _standing_out(plan: Plan, effects: Mapping[str, float]) -> list[str]:
    """The inputs of matrix products that are worth lifting even in a model that seems healthy.

    A model is surer of the samples that it was trained on than of new ones, so on those it seems
    healthier than it is.
    """
    mean = math.fsum(effects.values()) / max(len(effects), 1)
    least = max(_TIMES_THE_MEAN * mean, _NEGLIGIBLE**2)
    return [
        site.name
        for key, op in plan.ops.items()
        if op.weight and not key.kind.startswith("conv")
        for site in op.inputs
        if site is not None and effects.get(site.name, 0.0) >= least
    ]


def _bits_outside_sites(root: Root, plan: Plan) -> int:
    """Each parameter counts once. A table that is tied to a quantized head stays in the file."""
    quantized: set[int] = set()
    in_float: set[int] = set()
    for key, node in plan.graph.nodes.items():
        ids = (id(attribute(root, name)) for source in node.weights for name in source.parameters)
        (quantized if key in plan.ops and plan.ops[key].weight else in_float).update(ids)
    gone = quantized - in_float | {id(log_scale_deltas(root))}
    return sum(8 * p.element_size() * p.numel() for p in root.parameters() if id(p) not in gone)


def _deltas(plan: Plan) -> int:
    return plan.learns_scales * (len(plan.sites) + sum(each.size for each in plan.clips))


def _kernel(plan: Plan, key: Key) -> object:
    """A weight with more bits keeps its layer's kernel, and an input with more bits does not."""
    op = plan.ops.get(key)
    recipe = op and op.weight and plan.recipes[module_of(key.path)]
    return recipe and (recipe.activations,)


def _formats(plan: Plan) -> dict[str, ActivationFormat | WeightFormat]:
    ops = plan.ops.values()
    sites = (site for op in ops for site in (op.weight, *op.inputs) if site is not None)
    return {site.name: site.format for site in (*plan.sites, *sites)}


def _changed(old: Plan, new: Plan) -> set[str]:
    kept = _formats(new)
    return {name for name, fmt in _formats(old).items() if kept.get(name) != fmt}


def _ways_to_lift(plan: Plan, name: str) -> Iterator[dict[str, Recipe | None]]:
    """Overrides, the mildest first. A runtime may run the layers that share an input as one."""
    if name not in plan.causes:
        return
    modules, is_weight = plan.causes[name], any(site.name == name for site in plan.weights)
    for rung in range(3 if is_weight else 2):
        for chosen in (modules, _with_siblings(plan, modules)):
            recipes = {m: own for m in sorted(chosen) if (own := plan.recipes[m]) is not None}
            yield {
                module: _finer(own, rung) if is_weight else _wider(plan, module, own, rung)
                for module, own in recipes.items()
            }


def _with_siblings(plan: Plan, modules: set[str]) -> set[str]:
    inputs = {
        module_of(key.path): {source.first_use for source in plan.graph.nodes[key].inputs[0]}
        for key, op in plan.ops.items()
        if op.weight and plan.graph.nodes[key].inputs
    }
    shared = {use for module in modules for use in inputs.get(module, ())}
    return modules | {module for module, uses in inputs.items() if uses & shared}


def _finer(recipe: Recipe, rung: int) -> Recipe | None:
    """8 bits for each channel, or else in the groups that the target needs, or else float."""
    spec = recipe.weights
    number = spec.format if spec.bits == 8 else "int"
    finer = [Weights(format=number), Weights(8, spec.per, spec.group_size, format=number), None]
    weights = finer[rung]
    if weights is None:
        return None
    weights = spec if spec.bits == 8 and spec.per != "tensor" else weights
    return Recipe(weights, recipe.activations, embeddings=recipe.embeddings)


def _wider(plan: Plan, module: str, recipe: Recipe, rung: int) -> Recipe | None:
    """8 bits, or else float. No runtime is faster with 16, or with dynamic ranges, than that."""
    spec = recipe.activations
    if spec is not None and spec.bits < 8 and not rung:
        return Recipe(recipe.weights, replace(spec, bits=8), embeddings=recipe.embeddings)
    kinds = {key.kind for key in plan.ops if module_of(key.path) == module}
    if rung or any(kind.startswith("conv") for kind in kinds):  # no kernel takes its weights alone
        return None
    return Recipe(recipe.weights, None, embeddings=recipe.embeddings)
