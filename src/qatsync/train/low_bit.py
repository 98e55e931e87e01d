"""The defaults of a recipe below 8 bits, for which torchvision's are far too gentle."""

from typing import Any

from qatsync.train.settings import Settings, as_recipe

_NEVER = 10**6  # epochs
_LARGEST_ADAM_RATE = 3e-3


def defaults(given: dict[str, Any]) -> dict[str, Any]:
    """For the flags that are not in ``given``. None is set that would spoil one that is."""
    settings = Settings.from_dict(given)
    recipe = as_recipe(settings.recipe)
    bits = (spec.bits for spec in (recipe.weights, recipe.activations) if spec is not None)
    if min(bits) >= 8 or not settings.runs_qat:
        return {}
    values: dict[str, Any] = {"num_observer_update_epochs": _NEVER}
    if not _is_meant_for_sgd(given):
        values |= {"opt": "adamw", "lr": 5e-4}
    if not given.keys() & {"lr_step_size", "lr_gamma"}:
        values["lr_scheduler"] = "cosine"
    if "distill" not in given:
        values |= {"distill": 0.5, "distills_by_default": True}
    # Weights that have trained under frozen statistics have adapted to those.
    if given.get("num_batch_norm_update_epochs", _NEVER) >= settings.epochs > 0:
        values["num_batch_norm_update_epochs"] = _NEVER
        images = settings.global_batch_size or settings.batch_size * settings.accumulation_steps
        if images > settings.accumulation_steps:
            values["reestimate_batches"] = 50
    return values


def are_missed(saved: dict[str, Any], settings: Settings) -> bool:
    """Whether QAT resumes a run that had none, and so has no teacher and keeps SGD's flags."""
    had_none = saved["args"].get("post_training_quantize", False)
    return had_none and settings.runs_qat and bool(defaults({"recipe": settings.recipe}))


def _is_meant_for_sgd(given: dict[str, Any]) -> bool:
    if "opt" in given:
        return given["opt"] != "adamw"
    return "momentum" in given or given.get("lr", 0) > _LARGEST_ADAM_RATE
