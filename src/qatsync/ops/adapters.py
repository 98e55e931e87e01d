"""PEFT's adapters. A plan is made without them, and an adapted layer's weight is ``W + BA``.

Adapters of other kinds stay apart from the weight, as ordinary modules, where the target's file
has a graph to hold them. PEFT is optional, so its classes are known by name.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

Layout = Literal["rows", "columns", "expert rows", "expert columns"]
Read = Callable[[nn.Module, str], Tensor]  # gives a parameter of an adapter's module, whole
_LORA = "peft.tuners.lora.layer"
_MERGEABLE = ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d", "ParamWrapper")
_DORA = "DoraLinearVariant"
# On an adapter that is part of its layer's weight, even if others wrap its forward since.
ADOPTED = "_qatsync_adopted"


class LowRank(NamedTuple):
    """One adapter of one weight."""

    down: Tensor  # A
    up: Tensor  # B
    scaling: float
    layout: Layout  # where the weight has its output channels
    rounds_update: bool  # whether PEFT casts BA to the weight's dtype before it adds them
    magnitude: Tensor | None = None  # DoRA's

    def merged(self, weight: Tensor) -> Tensor:
        """As PEFT's ``merge`` computes it, since a last bit can decide a code."""
        kind = "cpu" if weight.is_meta else weight.device.type
        with torch.autocast(kind, enabled=False):
            update = self._update(weight.shape)
            total = weight + (update.to(weight.dtype) if self.rounds_update else update)
            if self.magnitude is not None:
                is_rows = self.layout == "rows"
                norms = torch.linalg.norm((total if is_rows else total.T).detach(), dim=1)
                total = (self.magnitude / norms).unsqueeze(1 if is_rows else 0) * total
        return total.to(weight.dtype)

    def _update(self, shape: torch.Size) -> Tensor:
        down, up = self.down, self.up
        if self.layout.startswith("expert"):
            axes = "eoi" if self.layout == "expert rows" else "eio"
            parts = up.reshape(len(up), -1, shape[0]), down.reshape(shape[0], -1, down.shape[-1])
            return torch.einsum(f"ore,eri->{axes}", *parts) * self.scaling
        if down.is_cpu and down.itemsize < 4:
            down, up = down.float(), up.float()
        update = (up.flatten(1) @ down.flatten(1)).mul_(self.scaling).to(self.up.dtype)
        return update.view(shape) if self.layout == "rows" else update.T


def _is_a(module: Any, name: str) -> bool:
    return any(
        c.__name__ == name and c.__module__.startswith("peft.") for c in type(module).__mro__
    )


def is_adapter(module: nn.Module) -> bool:
    return _is_a(module, "BaseTunerLayer")


def holds_copies(module: nn.Module) -> bool:
    """What ``modules_to_save`` makes of a module: the original, and a copy for each adapter."""
    return _is_a(module, "ModulesToSaveWrapper")


def learns_prompts(model: Any) -> bool:
    return _is_a(model, "PeftModel") and model.active_peft_config.is_prompt_learning


def without_peft(model: Any) -> nn.Module:
    """The model that ``merge_and_unload`` will return, unless the wrapper has to stay."""
    is_wrapper = _is_a(model, "PeftModel") or _is_a(model, "PeftMixedModel")
    if not is_wrapper or learns_prompts(model) or kept_apart(model):
        return model
    return model.base_model.model


def inner(module: Any) -> nn.Module:
    """The module that is in this one's place once its adapter is merged."""
    if is_adapter(module):
        return module.get_base_layer()
    if holds_copies(module):
        names = [] if module.disable_adapters else module.active_adapters
        copies = [module.modules_to_save[n] for n in names if n in module.modules_to_save]
        return copies[0] if copies else module.original_module
    return module


@contextmanager
def set_aside(model: nn.Module, may_stay_apart: bool) -> Iterator[None]:
    """Inside, the model has the modules that it would have with its adapters merged.

    If one has to stay apart, all do, so that such a model has the sites that it had in 0.1.0.
    """
    if not may_stay_apart:
        check(model)
    found = [] if kept_apart(model) else list(_wrappers(model))
    for parent, name, wrapper in found:
        setattr(parent, name, inner(wrapper))
    try:
        yield
    finally:
        for parent, name, wrapper in found:
            setattr(parent, name, wrapper)


def _wrappers(parent: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    for name, child in parent.named_children():
        if is_adapter(child) or holds_copies(child):
            yield parent, name, child
        else:
            yield from _wrappers(child)


def check(module: nn.Module) -> None:
    """Refuse any adapter in ``module`` that would not be part of the weight that is rounded."""
    if what := kept_apart(module):
        raise ValueError(
            f"qatsync cannot train the adapter {what} for this target: its file holds only rounded "
            "weights, and merging the adapter into them would change the model. Use LoRA, or DoRA "
            "on linear layers, or merge the adapter before prepare."
        )


def kept_apart(module: nn.Module) -> str:
    """The first adapter in ``module`` that cannot be part of a rounded weight, or ""."""
    return next(filter(None, map(_unmergeable, filter(is_adapter, module.modules()))), "")


def _unmergeable(layer: Any) -> str:
    kind = type(layer)
    if kind.__module__ != _LORA or kind.__name__ not in _MERGEABLE:
        return f"{kind.__module__}.{kind.__name__}"
    if getattr(layer.get_base_layer(), "groups", 1) > 1:
        return "LoRA on a grouped convolution"
    return next(filter(None, (_unmergeable_option(layer, name) for name in layer.scaling)), "")


def _unmergeable_option(layer: Any, name: str) -> str:
    if name in layer.lora_variant and type(layer.lora_variant[name]).__name__ != _DORA:
        return type(layer.lora_variant[name]).__name__
    return "lora_bias=True" if layer.lora_bias[name] else ""


def _refusal(what: str) -> ValueError:
    return ValueError(
        f"qatsync cannot train the adapter {what} in a layer whose LoRA is part of the rounded "
        "weight. Merge one of them before prepare."
    )


def chain(layer: Any) -> list[Any]:
    """Adapters of several parameters of one module wrap each other."""
    inside = layer.base_layer
    return [layer, *chain(inside)] if hasattr(inside, "base_layer") else [layer]


def parameter_of(layer: Any) -> str:
    return getattr(layer, "parameter_name", "weight")


def active_names(layer: Any) -> list[str]:
    """The adapters that are switched on, and not yet part of the weight."""
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.scaling]


def low_ranks(layers: list[Any], parameter: str, read: Read) -> list[LowRank]:
    """What these adapters add to the parameter of that name."""
    layers = [layer for layer in layers if parameter_of(layer) == parameter]
    found = [_low_rank(layer, name, read) for layer in layers for name in active_names(layer)]
    if len(found) > 1 and any(each.magnitude is not None for each in found):
        raise _refusal("DoRA beside another active one")
    return found


def merged(weight: Tensor, found: list[LowRank]) -> Tensor:
    for each in found:
        weight = each.merged(weight)
    return weight


def _low_rank(layer: Any, name: str, read: Read) -> LowRank:
    if what := _unmergeable_option(layer, name):  # it was added since the layer was adopted
        raise _refusal(what)
    scaling = layer.scaling[name]
    if name not in layer.lora_A:
        down, up = read(layer.lora_embedding_A, name), read(layer.lora_embedding_B, name)
        return LowRank(down, up, scaling, "columns", True)
    down, up = read(layer.lora_A[name], "weight"), read(layer.lora_B[name], "weight")
    layout: Layout = "columns" if getattr(layer, "fan_in_fan_out", False) else "rows"
    if getattr(layer, "num_experts", 1) > 1:
        layout = "expert rows" if layer._did_swap_in_out_features else "expert columns"
    is_dora = name in layer.lora_variant
    magnitude = read(layer.lora_magnitude_vector[name], "weight") if is_dora else None
    return LowRank(down, up, scaling, layout, hasattr(layer, "parameter_name"), magnitude)
