"""Overrides that give the worst sites more bits."""

import glob
from collections.abc import Iterable
from dataclasses import MISSING, fields, is_dataclass, replace
from typing import Any

from qatsync.formats.recipe import Recipe
from qatsync.planning.plan import Plan
from qatsync.reporting.row import Row

Overrides = dict[str, Recipe | None]


def overrides(plan: Plan, rows: Iterable[Row]) -> Overrides:
    """What to add after the overrides that the plan has."""
    lifted: Overrides = {}
    for row in rows:
        for module in sorted(plan.causes[row.name]):
            if (recipe := lifted.get(module, plan.recipes[module])) is not None:
                lifted[module] = _lifted(recipe, row)
    # An override covers all that is in a module, so what is to stay as it was must be said again.
    kept = {
        module: recipe and _formats(recipe)
        for module, recipe in plan.recipes.items()
        for outer in lifted
        if module.startswith(f"{outer}.")
    }
    inner_last = sorted((kept | lifted).items(), key=lambda item: item[0].count("."))
    return {glob.escape(module): recipe for module, recipe in inner_last}


def _formats(recipe: Recipe) -> Recipe:
    return Recipe(recipe.weights, recipe.activations)


def _lifted(recipe: Recipe, row: Row) -> Recipe | None:
    weights, activations = recipe.weights, recipe.activations
    if row.kind == "weight" and row.bits == 8 and weights.per != "tensor":
        return None
    if row.kind == "weight":
        weights = replace(weights, bits=8, per="channel", learned=False)
    elif activations is not None and row.bits == 16:
        activations = None
    elif activations is not None and activations.bits <= row.bits:
        activations = replace(activations, bits=2 * row.bits, learned=False)
    return Recipe(weights, activations)


def as_code(proposed: Overrides) -> str:
    lines = [f"    {name!r}: {_code(each)},{_cost(each)}" for name, each in proposed.items()]
    return "\n".join(["{", *lines, "}"])


def _cost(recipe: Recipe | None) -> str:
    activations = recipe and recipe.activations
    on_integers = activations and activations.bits == 8 and not activations.dynamic
    return "" if on_integers else "  # runs on no integer kernel"


def _code(value: Any) -> str:
    """Like ``repr``, without the defaults."""
    if not is_dataclass(value):
        return repr(value)
    given = [
        f"{field.name}={_code(getattr(value, field.name))}"
        for field in fields(value)
        if getattr(value, field.name)
        != (field.default if field.default_factory is MISSING else field.default_factory())
    ]
    return f"{type(value).__name__}({', '.join(given)})"
