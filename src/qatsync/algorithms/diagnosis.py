"""The warning that a few sites cost a model its accuracy, with the overrides that mend it."""

from torch import nn

from qatsync.algorithms import overrides
from qatsync.algorithms.fixed_arithmetic import fixed_layers
from qatsync.algorithms.ruinous_ranges import Ruin, find_ruin
from qatsync.algorithms.samples import forms_of
from qatsync.algorithms.trials import Call
from qatsync.data_parallel.wrappers import unwrap
from qatsync.runtime.notices import some
from qatsync.runtime.state import Root, roots

# What has been said: a plan's token, and the kind of fault. Copies of a model share the token.
_told: set[tuple[str, str]] = set()


def lost_accuracy(model: nn.Module, call: Call, *, real_data: bool = False) -> list[str]:
    """A warning for each prepared model in ``model`` that has a fault of which none was given yet.

    Args:
        real_data: Whether ``call`` is known to be like the data that set the ranges.
    """
    model = unwrap(model)  # DDP would send its buffers, and this worker may be the only one here
    quantized = [root for root in roots(model) if root._qatsync.quantizer is not None]
    return [note for root in quantized if (note := _note(model, root, call, real_data))]


def _note(model: nn.Module, root: Root, call: Call, real_data: bool) -> str | None:
    plan = root._qatsync.plan
    fixed = fixed_layers(root)
    ruin = None if (plan.token, "range") in _told else _ruin(model, root, call, real_data)
    faults = {"range": ruin and _about_ruin(ruin), "fixed": fixed and _about_fixed(fixed)}
    new = {kind: text for kind, text in faults.items() if text and (plan.token, kind) not in _told}
    if not new:
        return None
    _told.update((plan.token, kind) for kind in new)
    added = overrides.lifting(plan, to_float=[*(ruin.sites if ruin else ()), *fixed])
    mend = overrides.as_expression(overrides.with_overrides(plan.recipe, added))
    tune = (
        "give qatsync.tune a larger budget"
        if root._qatsync.is_tuned
        else "call qatsync.tune in place of calibrate"
    )
    return f"{' '.join(new.values())} To mend it, {tune}, or prepare the model with {mend}"


def _ruin(model: nn.Module, root: Root, call: Call, real_data: bool) -> Ruin | None:
    for form in forms_of(call, model):
        try:
            return find_ruin(model, root, form, real_data)
        except Warning:  # made an error by the user's filter
            raise
        except Exception:  # the model does not take this form, or cannot run twice
            continue
    return None


def _about_ruin(ruin: Ruin) -> str:
    first, *others = ruin.sites
    text = f"the range of {first} ruins this model: {ruin.cause}."
    if others:
        text += f" Less harm is done by {some(others)}."
    return f"{text} With nothing else quantized, {ruin.error.where} is {ruin.error.size:.0%} off."


def _about_fixed(layers: list[str]) -> str:
    return (
        f"{some(layers)} looks like fixed arithmetic, such as a box decoder, but is quantized as a "
        "layer. Training cannot make up for that."
    )
