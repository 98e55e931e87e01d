"""Modules that compute something else than the ones that a loader builds from the config."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from qatsync.capture.survey import module_info
from qatsync.distributed import shards
from qatsync.ops import adapters
from qatsync.targets.rebuilding import mark_uninitialized

_SWITCHES_OF_TRAINING = "training", "gradient_checkpointing", "inplace"


def about_replaced(model: nn.Module, skeleton: nn.Module) -> list[str]:
    """The warning for modules that no shape gives away, such as another activation function."""
    own, wanted = _running(model), _running(skeleton)
    with _buffers_computed(skeleton):
        found = {
            name: difference
            for name in own
            if name in wanted and (difference := _difference(own[name], wanted[name]))
        }
    if not found:
        return []
    (first, (runs, given)), *others = found.items()
    more = f" and {len(others)} more modules" if others else ""
    return [
        f"a loader builds the model from its config, so the file may not compute what was trained "
        f"in {first}{more}: the model runs {runs} there, and the config gives "
        f"{given}. Change the config with the modules."
    ]


def _running(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that run in eval mode. A wrapper gives way to the module inside it."""
    found = {}
    for name, module in model.named_modules():
        module = nn.Identity() if isinstance(module, nn.Dropout) else adapters.inner(module)
        found[shards.key_prefix(name).removesuffix(".")] = module
    return found


def _difference(own: nn.Module, wanted: nn.Module) -> tuple[str, str] | None:
    """What each of the two runs, if that is not the same."""
    kind, other = module_info(own).kind, module_info(wanted).kind
    if kind != other:
        return kind, other
    for key, given in vars(wanted).items():
        value = vars(own).get(key, given)
        is_setting = _is_setting(key, value) or _is_setting(key, given)
        if is_setting and (isinstance(value, Tensor) or value != given):
            return f"{kind} with {key}={value}", f"{key}={given}"
    # These kinds of rotary embedding change their frequencies with the length of the text.
    if not re.search("dynamic|longrope", str(getattr(own, "rope_type", ""))):
        for key, given in wanted.named_buffers(recurse=False):
            if _is_other(getattr(own, key, None), given):
                return f"{kind} with its own {key}", "other values"
    return None


def _is_setting(key: str, value: Any) -> bool:
    """Such as a norm's epsilon. Other integers are sizes, or caches'."""
    if type(value) is bool:
        return not key.startswith("_") and key not in _SWITCHES_OF_TRAINING
    return (type(value) is float and "drop" not in key) or (key == "sliding_window" and bool(value))


def _is_other(own: Any, given: Tensor) -> bool:
    """By more than a cast to half precision would explain."""
    if type(own) is not Tensor or own.is_meta or given.is_meta or given.isnan().any():
        return False
    own = own.to(given)
    return own.shape == given.shape and not torch.allclose(own, given, rtol=0.01, atol=1e-7)


@contextmanager
def _buffers_computed(skeleton: Any) -> Iterator[None]:
    """Buffers that are not saved get their values from the initializers, as in a loader."""
    empty = {n: x for n, x in skeleton.named_non_persistent_buffers() if x.is_floating_point()}

    def put(buffers: Mapping[str, Tensor]) -> None:
        for name, buffer in buffers.items():
            path, _, key = name.rpartition(".")
            setattr(skeleton.get_submodule(path), key, buffer)

    put({name: torch.full(x.shape, torch.nan, device="cpu") for name, x in empty.items()})
    try:
        # Some initializers need the weights' values. What they do not reach stays NaN.
        with suppress(Exception), torch.random.fork_rng(devices=[]), torch.device("cpu"):
            mark_uninitialized(skeleton).initialize_weights()
        yield
    finally:
        put(empty)
