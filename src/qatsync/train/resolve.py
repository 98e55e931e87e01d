"""Settings come from the command line, else from a checkpoint, else from the defaults."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any

from qatsync.formats import recipe_file
from qatsync.formats.recipe import RECIPES, Recipe
from qatsync.targets import get_target
from qatsync.train import checkpoint, low_bit, weights
from qatsync.train.flags import LARGEST, QBACKENDS
from qatsync.train.settings import Settings, StoredRecipe, as_recipe, recipe_name

DIGITS_JOB = {
    "model": "qatsync.train.data.digits:network",
    "cache_dataset": True,
    "workers": 0,
    "augment": "pad-crop",
    "image_size": 16,
    "float_if_faster": False,  # it is there to show integers, not speed
    "opt": "adamw",
    "float_epochs": 10,
    "float_lr": 0.01,
    "epochs": 3,
    "lr": 3e-4,
    "lr_scheduler": "cosine",
    "num_observer_update_epochs": 2,
    "num_batch_norm_update_epochs": 1,
    "device": "cpu",
    "nproc": 2,
    "print_freq": 100,
    "output_dir": "runs/digits",
}

# These describe one invocation, so a resumed run does not inherit them.
_NOT_INHERITED = {
    *("device", "nproc", "world_size", "dist_url", "compile", "cuda_graph", "channels_last"),
    *("output_dir", "resume", "test_only", "post_training_quantize", "export"),
}
# The saved state has no meaning under another value of these.
_FIXED = ("model", "target", "opt", "seed")


def resolve(given: dict[str, Any], launched: bool = False) -> Settings:
    """``given`` holds the flags that were typed. ``launched`` means under torchrun or srun."""
    given = _without_aliases(given)
    if given.get("resume") == "auto":
        given["resume"] = _latest_checkpoint(given)
    if given.get("resume"):
        inherited = _from_checkpoint(given)
    elif weights.is_file(given.get("weights")):
        inherited = _from_weights(given)
    else:
        inherited = {}
    values = inherited | given
    if values.get("data_path") is None:
        values = DIGITS_JOB | ({"nproc": None} if launched else {}) | values
    else:
        values["data_path"] = os.path.abspath(values["data_path"])
    if not given.get("resume"):
        usual = low_bit.defaults({"epochs": values.get("epochs", Settings.epochs)} | given)
        values |= {name: value for name, value in usual.items() if name not in given}
    settings = Settings.from_dict(values)
    _check(settings)
    return settings


def _without_aliases(given: dict[str, Any]) -> dict[str, Any]:
    given = dict(given)
    for name in ("data_path", "weights", "output_dir", "resume"):
        if name in given:
            given[name] = os.path.expanduser(given[name])
    if "recipe" in given:
        given["recipe"] = _recipe(given["recipe"])
    if "model" in given:
        given["model"] = given["model"].removeprefix("quantized_")
    for flag in ("qbackend", "backend"):
        target = QBACKENDS.get(given.get(flag, ""))
        if target and given.setdefault("target", target) != target:
            raise ValueError(
                f"--{flag} {given[flag]} means --target {target}, but another flag asks for "
                f"{given['target']}; give only one"
            )
    if given.get("tune") and "calibration" in given:
        raise ValueError("give either --tune or --calibration, not both")
    if "batch_size" in given and "global_batch_size" in given:
        raise ValueError("give either --batch-size or --global-batch-size, not both")
    return given


def _recipe(name: str) -> StoredRecipe:
    """A file is read once, here, so that checkpoints hold its content and do not need it."""
    path = Path(name).expanduser()
    if name in RECIPES or not (path.suffix or path.is_file()):
        return name
    if not path.is_file():
        raise ValueError(f"--recipe {name}: there is no such file")
    return recipe_file.to_json(Recipe.load(path))


def _latest_checkpoint(given: dict[str, Any]) -> str:
    default = Settings.output_dir if "data_path" in given else DIGITS_JOB["output_dir"]
    path = Path(given.get("output_dir", default), checkpoint.LATEST)
    return str(path) if path.exists() else ""


def _from_weights(given: dict[str, Any]) -> dict[str, Any]:
    """Under another augmentation, ranges and batch norm would be fitted to other images."""
    saved = weights.read(path := given["weights"])
    if saved.description is None or "model" in given:
        return saved.augmentation
    model = saved.description["model"]
    # Weights get passed around, so a name in them must not be enough to import and call something.
    if ":" in model and model != DIGITS_JOB["model"]:
        raise ValueError(f"{path} is for a model from a factory; to call it, add --model {model}")
    return saved.augmentation | {"model": model}


def _from_checkpoint(given: dict[str, Any]) -> dict[str, Any]:
    path = Path(given["resume"])
    saved = checkpoint.load(path)
    before = dataclasses.asdict(Settings.from_dict(saved["args"]))
    for name in _FIXED if given.get("test_only") else (*_FIXED, "holdout"):
        if given.get(name, before[name]) != before[name]:
            raise ValueError(
                f"{path} was trained with --{name} {before[name]}, not {given[name]}; "
                "to start a new run from its weights, pass it as --weights"
            )
    if as_recipe(given.get("recipe", before["recipe"])) != as_recipe(before["recipe"]):
        old, new = recipe_name(before["recipe"]), recipe_name(given["recipe"])
        raise ValueError(
            f"{path} was trained with --recipe {old}, not {new if new != old else 'this one'}; "
            "to start a new run from its weights, pass it as --weights"
        )
    if given.get("post_training_quantize") and saved["progress"]["qat_steps"]:
        raise ValueError(f"{path} has had QAT; to calibrate it afresh, pass it as --weights")
    if given.get("distill") and saved["progress"]["qat_steps"] and "teacher" not in saved:
        raise ValueError(
            f"{path} has had QAT without --distill, and holds no float model to learn from; "
            "start again from the float --weights"
        )
    values = {name: value for name, value in before.items() if name not in _NOT_INHERITED}
    values["output_dir"] = str(path.parent)
    if "calibration" in given:
        values["tune"] = None
    if given.get("image_size", before["image_size"]) != before["image_size"]:
        # The earlier run's own sizes would override it.
        values.update(train_crop_size=None, val_resize_size=None, val_crop_size=None)
    # A step keeps its size on any number of workers, unless the user asks for another.
    resized = given.get("batch_size", before["batch_size"]) != before["batch_size"]
    values["global_batch_size"] = None if resized else saved["progress"]["global_batch_size"]
    return values


def _check(settings: Settings) -> None:
    as_recipe(settings.recipe)
    get_target(settings.target)
    if settings.test_only and settings.post_training_quantize:
        raise ValueError("give either --test-only or --post-training-quantize, not both")
    if settings.start_epoch > settings.epochs:
        raise ValueError(f"--start-epoch {settings.start_epoch} is past --epochs {settings.epochs}")
    if settings.opt == "sgd_nesterov" and settings.momentum == 0:
        raise ValueError("--opt sgd_nesterov needs a --momentum above 0")
    if settings.lr_scheduler == "step" and settings.lr_gamma > 1 and settings.lr:
        drops = max(settings.epochs - 1, 0) // settings.lr_step_size
        if drops * math.log(settings.lr_gamma) > math.log(LARGEST / max(settings.lr, 1)):
            raise ValueError(f"--lr-gamma {settings.lr_gamma:g} makes the learning rate overflow")
    if (settings.global_batch_size or settings.accumulation_steps) < settings.accumulation_steps:
        raise ValueError("--global-batch-size is smaller than --accumulation-steps")
