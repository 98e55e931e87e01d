import dataclasses
import pickle

import pytest

from qatsync import Activations, Recipe, Weights
from qatsync.formats.recipe import get_recipe, recipe_for
from qatsync.targets import get_target


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Weights(1), ValueError, "2 to 8 bits, not 1"),
        (lambda: Weights(4.0), ValueError, "2 to 8 bits, not 4.0"),
        (lambda: Weights(per="row"), ValueError, "not 'row'"),
        (lambda: Weights(group_size=24), ValueError, "power of two"),
        (lambda: Activations(7), ValueError, "4, 8 or 16 bits"),
        (lambda: Activations(dynamic=True, learned=True), ValueError, "keep no range"),
        (lambda: Recipe(weights=8), TypeError, r"must be a qatsync\.Weights"),
        (lambda: Recipe(activations=Weights()), TypeError, r"must be a qatsync\.Activations"),
        (lambda: Recipe(momentum=float("nan")), ValueError, "between 0 and 1"),
        (lambda: Recipe(overrides={"a": "int9"}), ValueError, "unknown recipe 'int9'"),
        (lambda: Recipe(overrides={"a": Recipe(overrides={"b": None})}), ValueError, "of its own"),
    ],
)
def test_bad_settings_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_recipe_is_a_value():
    overrides = {"head": None}
    recipe = Recipe(overrides=overrides)
    overrides.clear()
    assert recipe == pickle.loads(pickle.dumps(recipe)) != Recipe()
    assert hash(recipe) == hash(Recipe(overrides={"head": None}))
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.momentum = 1


@pytest.mark.parametrize(
    ("glob", "name", "covered"),
    [
        ("layer1", "layer1.0.conv", True),
        ("layer1", "layer10", False),
        ("*.fc", "blocks.3.mlp.fc", True),
        ("fc", "blocks.3.mlp.fc", False),
        ("blocks.[01]", "blocks.1.mlp", True),
        ("Head", "head", False),
    ],
)
def test_a_glob_covers_a_module_and_what_is_in_it(glob, name, covered):
    assert (recipe_for(Recipe(overrides={glob: None}), name, False) is None) == covered


def test_overrides_come_before_the_recipe_of_the_ends():
    recipe = Recipe(Weights(4), overrides={"head": "w4a8"}, first_and_last=Recipe())
    assert recipe_for(recipe, "head", True) == get_recipe("w4a8")
    assert recipe_for(recipe, "stem", True) == Recipe()
    assert recipe_for(recipe, "stem", False) == recipe


def test_two_products_of_the_default_target_fit_in_16_bits():
    target = get_target("onnxruntime")
    activation, weight = (
        target.activation_format(Activations(), 1),
        target.weight_format(Weights(), 0, ()),
    )
    assert 2 * activation.number.qmax * weight.number.qmax < 2**15


@pytest.mark.parametrize(
    ("axis", "shape", "size"),
    [(0, (5, 64), 32), (1, (64, 5), 32), (0, (64, 5), None), (0, (5, 64, 1), None)],
)
def test_groups_need_a_matrix_whose_inputs_they_divide(axis, shape, size):
    grid = get_target("onnxruntime").weight_format(Weights(4, "group"), axis, shape)
    assert grid.group_size == size
