import json
import pickle
from pathlib import Path

import pytest
import torch

from qatsync import Activations, Recipe, Weights, prepare
from qatsync.formats.recipe import RECIPES

ELABORATE = Recipe(
    Weights(3, "group", 64, learned=1),
    Activations(16, dynamic=True),
    momentum=1,
    overrides={"b*": None, "a.größe": "w4a8", "b.c": Recipe(activations=None)},
    first_and_last="int8",
    embeddings=Weights(format="fp8_e4m3"),
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "recipe.json"


@pytest.mark.parametrize("recipe", [*RECIPES.values(), ELABORATE], ids=[*RECIPES, "elaborate"])
def test_a_round_trip(recipe, path):
    recipe.save(path)
    assert Recipe.load(str(path)) == recipe
    assert list(Recipe.load(path).overrides) == list(recipe.overrides)
    assert json.loads(path.read_text())["version"] == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_typed_file_takes_defaults_and_names(encoding, path):
    text = '{\r\n "weights": {"bits": 4},\r\n "overrides": {"größe": "int8", "b": null}\r\n}'
    path.write_bytes(text.encode(encoding))
    assert Recipe.load(path) == Recipe(Weights(4), overrides={"größe": "int8", "b": None})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"wieghts": {}}', "unknown key 'wieghts'; did you mean 'weights'?"),
        ('{"overrides": {"a": {"weights": {"bit": 4}}}}', "unknown key 'overrides.a.weights.bit'"),
        ('{"weights": {"bits": "4"}}', "'weights.bits' must be a whole number, not \"4\""),
        ('{"weights": {"bits": true}}', "'weights.bits' must be a whole number, not true"),
        ('{"activations": {"dynamic": "false"}}', "'activations.dynamic' must be true or false"),
        ('{"weights": null}', "'weights' must be an object in braces, not null"),
        ('{"overrides": ["a"]}', "'overrides' must be an object in braces"),
        ('{"weights": {"bits": 9}}', "in 'weights', weights take 2 to 8 bits, not 9"),
        ('{"overrides": {"a": "int9"}}', "in 'overrides.a', unknown recipe 'int9'"),
        ('{"momentum": NaN}', "momentum must be between 0 and 1"),
        ('{"momentum": 0.1, "momentum": 0.2}', "the key 'momentum' is there twice"),
        ('{"version": 2, "new": 1}', "'version' is 2, and this qatsync reads up to 1"),
        ('{"version": "1"}', "'version' must be a whole number"),
        ("[]", "must be an object in braces"),
        ('{"momentum": 0.1,\n}', "line"),
        ("", "line 1"),
    ],
)
def test_a_mistake_is_named(text, message, path):
    path.write_text(text)
    with pytest.raises(ValueError, match=r"cannot read the recipe .*recipe\.json") as error:
        Recipe.load(path)
    assert message in str(error.value)


def test_a_recipe_that_the_first_release_pickled_opens():
    stored = pickle.loads((Path(__file__).parents[1] / "fixtures/recipe-v1.pickle").read_bytes())
    inner = Recipe(Weights(8, "tensor"), None)
    assert stored == Recipe(Weights(4, "group", 64), Activations(4), 0.1, {"a": None}, inner)


def test_a_group_size_without_groups_is_pointed_out(tmp_path):
    (tmp_path / "r.json").write_text('{"weights": {"bits": 4, "group_size": 128}}')
    with pytest.warns(UserWarning, match="group_size=128 has no effect with per='channel'"):
        prepare(torch.nn.Linear(128, 2), torch.ones(1, 128), Recipe.load(tmp_path / "r.json"))
