"""Overrides that give sites more bits or leave them in float, and how they are printed."""

import glob
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields, is_dataclass, replace
from typing import Any, Protocol

from qatsync.formats.recipe import Recipe
from qatsync.formats.specs import Activations, Weights
from qatsync.planning.plan import Plan

Overrides = dict[str, Recipe | None]


class Quantized(Protocol):
    """A site, or the weight of the layer that is named."""

    @property
    def name(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def bits(self) -> int: ...


def lifting(plan: Plan, lift: Iterable[Quantized] = (), to_float: Iterable[str] = ()) -> Overrides:
    """What to add to a plan's overrides to give some sites more bits, and leave some in float."""
    lifted: Overrides = {module: None for name in to_float for module in sorted(plan.causes[name])}
    layers = {module for site in plan.weights for module in plan.causes[site.name]}
    if layers <= lifted.keys():  # prepare refuses a model with nothing to quantize
        lifted = dict.fromkeys(lifted, Recipe(activations=None))
    nodes = plan.graph.nodes
    tables = {
        op.weight.name for k, op in plan.ops.items() if op.weight and not nodes[k].op.is_layer
    }
    for each in lift:
        for module in sorted(plan.causes[each.name]):
            if (recipe := lifted.get(module, plan.recipes[module])) is not None:
                lifted[module] = _lifted(_formats(recipe), each, each.name in tables)
    return only_for(plan, lifted)


def with_float_activations(plan: Plan, modules: Iterable[str]) -> Overrides:
    """What to add to a plan's overrides so that these modules round only their weights."""
    recipes = ((module, plan.recipes[module]) for module in modules)
    changed = {name: own and replace(_formats(own), activations=None) for name, own in recipes}
    return only_for(plan, changed)


def only_for(plan: Plan, lifted: Mapping[str, Recipe | None]) -> Overrides:
    """An override covers all that is in a module, so what is to stay as it was is said again."""
    kept = {
        module: recipe and _formats(recipe)
        for module, recipe in plan.recipes.items()
        for outer in lifted
        if module.startswith(f"{outer}.")
    }
    inner_last = sorted({**kept, **lifted}.items(), key=lambda item: item[0].count("."))
    return {glob.escape(module): recipe for module, recipe in inner_last}


def with_overrides(recipe: Recipe, added: Overrides) -> Recipe:
    earlier = {name: value for name, value in recipe.overrides.items() if name not in added}
    return replace(recipe, overrides=earlier | added)


def _formats(recipe: Recipe) -> Recipe:
    return Recipe(recipe.weights, recipe.activations, embeddings=recipe.embeddings)


def _lifted(recipe: Recipe, site: Quantized, is_table: bool) -> Recipe | None:
    if site.kind == "activation":
        return replace(recipe, activations=_more_bits(recipe.activations, site.bits))
    if is_table:
        return replace(recipe, embeddings=_finer(recipe.embeddings, site.bits))
    weights = _finer(recipe.weights, site.bits)
    return None if weights is None else replace(recipe, weights=weights)


def _more_bits(spec: Activations | None, bits: int) -> Activations | None:
    if spec is None or bits == 16 or spec.format != "int":
        return None
    return spec if spec.bits > bits else replace(spec, bits=2 * bits, learned=False)


def _finer(spec: Weights | None, bits: int) -> Weights | None:
    if spec is None or (bits == 8 and spec.per != "tensor"):
        return None
    return Weights(format=spec.format if bits == 8 else "int")


def as_code(proposed: Overrides) -> str:
    lines = [f"    {name!r}: {_code(each)},{_cost(each)}" for name, each in proposed.items()]
    return "\n".join(["{", *lines, "}"])


def as_expression(recipe: Recipe) -> str:
    """A whole recipe on one line, which needs only ``import qatsync``."""
    return _code(recipe, "qatsync.")


def _cost(recipe: Recipe | None) -> str:
    activations = recipe and recipe.activations
    on_integers = activations and activations.bits == 8 and not activations.dynamic
    return "" if on_integers else "  # runs on no integer kernel"


def _code(value: Any, prefix: str = "") -> str:
    """Like ``repr``, without the defaults."""
    if isinstance(value, dict):
        items = (f"{name!r}: {_code(each, prefix)}" for name, each in value.items())
        return f"{{{', '.join(items)}}}"
    if not is_dataclass(value):
        return repr(value)
    given = [
        f"{field.name}={_code(getattr(value, field.name), prefix)}"
        for field in fields(value)
        if getattr(value, field.name)
        != (field.default if field.default_factory is MISSING else field.default_factory())
    ]
    return f"{prefix}{type(value).__name__}({', '.join(given)})"
