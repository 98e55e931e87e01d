"""Which formats a model is trained for."""

import json
import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from qatsync.formats import recipe_file
from qatsync.formats.specs import Activations, Weights


@dataclass(frozen=True)
class Recipe:
    """How to quantize a model.

    Args:
        weights: The format of weights.
        activations: The format of activations, or ``None`` to leave them in float.
        momentum: How far a range moves towards what one optimizer step saw.
        overrides: Maps a glob over module names to a recipe, whose formats then apply to those
            modules and everything in them, or to ``None``, which keeps them in float. Where
            several globs match, the last wins.
        first_and_last: A recipe for the first and last layers, which suffer most from few bits:
            those that read no other layer, and those that no other layer reads. A model may
            have several stems and heads. Overrides come before it.
        embeddings: The format of embedding tables, whose channels are their rows. By default they
            stay in float.
        placement: Which rules place the sites. Those of 1 never change, so that stored state keeps
            loading. With 2, which ``tune`` sets, more of a model runs on integer kernels. It holds
            for the whole model, and has no effect in an override.
        experts: Whether stacks of matrices, such as a mixture's experts, are quantized too, each
            matrix with its own scales. Routers then stay in float.
    """

    weights: Weights = field(default_factory=Weights)
    activations: Activations | None = field(default_factory=Activations)
    momentum: float = 0.01
    overrides: Mapping[str, "Recipe | None"] = field(default_factory=dict, hash=False)
    first_and_last: "Recipe | None" = None
    embeddings: Weights | None = None
    placement: int = 1
    experts: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.weights, Weights):
            raise TypeError(f"weights must be a qatsync.Weights, not {self.weights!r}")
        if not isinstance(self.activations, Activations | None):
            raise TypeError(
                f"activations must be a qatsync.Activations or None, not {self.activations!r}"
            )
        if not isinstance(self.embeddings, Weights | None):
            raise TypeError(
                f"embeddings must be a qatsync.Weights or None, not {self.embeddings!r}"
            )
        if not 0 <= self.momentum <= 1:
            raise ValueError(f"momentum must be between 0 and 1, not {self.momentum}")
        if self.placement not in (1, 2):
            raise ValueError(f"placement must be 1 or 2, not {self.placement!r}")
        overrides = {glob: _override(glob, value) for glob, value in self.overrides.items()}
        object.__setattr__(self, "overrides", overrides)
        object.__setattr__(self, "first_and_last", _override("first_and_last", self.first_and_last))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the recipe as JSON."""
        content = {"version": recipe_file.VERSION, **recipe_file.to_json(self)}
        Path(path).write_text(json.dumps(content, indent=2) + "\n")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Recipe":
        """Read a recipe from JSON. Keys that are left out take their defaults."""
        try:
            return recipe_from_json(recipe_file.parse(Path(path).read_bytes()))
        except ValueError as error:
            raise ValueError(f"cannot read the recipe {os.fspath(path)}: {error}") from None


def recipe_from_json(content: dict[str, Any]) -> Recipe:
    return recipe_file.Reader(Recipe, get_recipe).read(Recipe, content)


def _override(glob: str, value: "Recipe | str | None") -> Recipe | None:
    if value is None:
        return None
    recipe = get_recipe(value)
    if recipe.overrides:
        raise ValueError(f"the override for {glob!r} has overrides of its own; list them beside it")
    return recipe


def get_recipe(recipe: Recipe | str) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str) or recipe not in RECIPES:
        raise ValueError(
            f"unknown recipe {recipe!r}; pass a qatsync.Recipe or one of: {', '.join(RECIPES)}"
        )
    return RECIPES[recipe]


RECIPES = {
    "int8": Recipe(),
    "w4a8": Recipe(Weights(4, learned=True)),
    "w4a4": Recipe(Weights(4, learned=True), Activations(4, learned=True), first_and_last=Recipe()),
    # Not learned: in groups there is little to gain by clipping, and a language model loses by it.
    "int4-weight-only": Recipe(Weights(4, "group"), None),
    "fp8": Recipe(Weights(format="fp8_e4m3"), Activations(format="fp8_e4m3"), experts=True),
    # For language models. A target may settle these, and "fp8", otherwise: see Target.recipe.
    "w4a16": Recipe(Weights(4, "group"), None, experts=True),
    "w8a8": Recipe(Weights(), Activations(dynamic=True), experts=True),
    "nvfp4": Recipe(Weights(4, "group", 16, format="nvfp4"), None, experts=True),
    "mxfp4": Recipe(Weights(4, "group", 32, format="mxfp4"), None, experts=True),
}


def recipe_for(recipe: Recipe, module_name: str, first_or_last: bool) -> Recipe | None:
    """The recipe that holds for an op in a module, or ``None`` if it stays in float."""
    for glob, override in reversed(list(recipe.overrides.items())):
        if _covers(glob, module_name):
            return override
    return (recipe.first_and_last if first_or_last else None) or recipe


def check_overrides(recipe: Recipe, module_names: Iterable[str]) -> None:
    """Refuse a glob that matches nothing, since a typo would otherwise pass in silence."""
    names = list(module_names)
    for glob in recipe.overrides:
        if not any(_covers(glob, name) for name in names):
            raise ValueError(
                f"the override {glob!r} matches no module; model.named_modules() lists their names"
            )


def check_group_sizes(recipe: Recipe) -> None:
    """Other tools take a group size alone to mean groups."""
    recipes = filter(None, (recipe, recipe.first_and_last, *recipe.overrides.values()))
    for spec in {spec for each in recipes for spec in (each.weights, each.embeddings) if spec}:
        if spec.per != "group" and spec.group_size != Weights.group_size:
            warnings.warn(
                f"qatsync: group_size={spec.group_size} has no effect with per={spec.per!r}; "
                "add per='group'",
                stacklevel=3,
            )


def _covers(glob: str, module_name: str) -> bool:
    return fnmatchcase(module_name, glob) or fnmatchcase(module_name, f"{glob}.*")
