"""What a prepared model adds to its state dict. docs/formats.md specifies it."""

import warnings
from typing import Any

import torch
from torch import Tensor

from qatsync.formats.ranges import NOTHING
from qatsync.planning.placement import make_plan
from qatsync.runtime import meta
from qatsync.runtime.freezing import set_frozen
from qatsync.runtime.header import FROZEN, HEADER, header_of, labels, read_header, stretches_of
from qatsync.runtime.notices import some
from qatsync.runtime.replanning import take_plan
from qatsync.runtime.state import Root
from qatsync.runtime.tables import flat_tables
from qatsync.runtime.weight_cache import forget_rounded

_TABLES = ("qatsync_ranges", "qatsync_updates")
_CLIPS, _DELTAS = "qatsync_clips", "qatsync_nudges"
_CHECKED = "_qatsync_checked"


def attach(root: Root) -> None:
    for key, value in labels(root, root.qatsync_ranges.device).items():
        root.register_buffer(key, value)
    vars(root.qatsync_frozen)[_CHECKED] = True
    saving = root.register_state_dict_post_hook(_save)
    root._qatsync_handles = saving, root.register_load_state_dict_pre_hook(_load)


def check_loaded_properly(root: Root) -> None:
    """Some loaders swap buffers without a hook. Reading one syncs the GPU, so it is done once."""
    flags, state = root.qatsync_frozen, root._qatsync
    if _CHECKED in vars(flags) or flags.is_meta:
        return
    vars(flags)[_CHECKED] = True
    if flags.tolist() != [state.frozen_ranges, state.frozen_batch_norm]:
        warnings.warn(
            "qatsync: a checkpoint was put into this model without load_state_dict, so what it "
            "says is frozen, or is not, has had no effect. Load it with load_state_dict.",
            stacklevel=2,
        )


def _save(root: Root, entries: dict[str, Any], prefix: str, _: Any) -> None:
    device = entries.get(prefix + "qatsync_ranges", root.qatsync_ranges).device
    entries.update({prefix + key: value for key, value in labels(root, device).items()})


def _load(
    root: Root,
    entries: dict[str, Any],
    prefix: str,
    metadata: Any,
    _strict: bool,
    missing: list[str],
    unexpected: list[str],
    _errors: list[str],
) -> None:
    """Runs before anything is copied, on torch's own shallow copy of the caller's dict."""
    forget_rounded(root)
    if metadata.get("assign_to_params_buffers"):
        meta.before_assignment(root, entries)
    is_prepared = any(prefix + key in entries for key in (*_TABLES, HEADER))
    header = read_header(entries[prefix + HEADER]) if prefix + HEADER in entries else None
    if header is not None:
        _take_stored_plan(root, header)
    if is_prepared:
        _load_prepared(root, header, entries, prefix, missing, unexpected)
    else:
        _load_float(root, entries, prefix)
    # The log-scale deltas are zero between steps, and their number says nothing about the fit.
    stored_deltas = entries.pop(prefix + _DELTAS, None)
    if (deltas := getattr(root, _DELTAS, None)) is not None:
        fits = stored_deltas is not None and stored_deltas.shape == deltas.shape
        entries[prefix + _DELTAS] = stored_deltas if fits else torch.zeros_like(deltas)
    _save(root, entries, prefix, None)


def _take_stored_plan(root: Root, header: dict[str, Any]) -> None:
    """Version 2 brings its recipe, scales and factors. Version 1 was made with prepare's recipe."""
    state, plan = root._qatsync, root._qatsync.plan
    recipe, pinned = header["recipe"] or state.given_recipe, header["pinned"]
    stored = {key: header[key] for key in ("pinned", "factors")}
    # Equality ignores the order of overrides, which matters.
    recipe = next((r for r in (state.given_recipe, plan.recipe) if repr(r) == repr(recipe)), recipe)
    if recipe is plan.recipe and stored == stretches_of(plan):
        return
    new = make_plan(plan.graph, recipe, plan.target, dict(pinned), dict(stored["factors"]))
    own = stretches_of(new)["pinned"]
    if stored != stretches_of(new) or (header["recipe"] and header["target"] != plan.target.name):
        raise ValueError(
            "this state dict carries a plan, which does not fit this model: it is for the target "
            f"{header['target']!r}, with pinned scales for {len(pinned)} weights. The model is for "
            f"{plan.target.name!r}, and has {sum(each in own for each in pinned)} of those weights."
        )
    take_plan(root, new)


def _load_prepared(
    root: Root,
    header: dict[str, Any] | None,
    entries: dict[str, Any],
    prefix: str,
    missing: list[str],
    unexpected: list[str],
) -> None:
    if header is not None:
        own_header = header_of(root)
        _check_target(header["target"], own_header["target"])
        _check_formats(header["formats"], own_header["formats"])
        stored, own = header["sites"], own_header["sites"]
        if stored != own:
            lacking = sorted(set(own) - set(stored))
            missing += [f"{prefix}qatsync_ranges[{n}]" for n in lacking]
            unexpected += [f"{prefix}qatsync_ranges[{n}]" for n in sorted(set(stored) - set(own))]
            _match_rows(root, entries, prefix, stored, own)
            _check_coverage(lacking, len(own))
        if header["clips"] and root._qatsync.plan.clips and prefix + _CLIPS in entries:
            _match_clips(root, entries, prefix, header["clips"], missing, unexpected)
    for key in flat_tables(root._qatsync.plan):
        if hasattr(root, key) and prefix + key in entries:
            entries[prefix + key] = entries[prefix + key].to(getattr(root, key).dtype)
    if (spans := entries.get(prefix + "qatsync_ranges")) is not None:
        entries[prefix + "qatsync_ranges"] = _checked(spans).to(root.qatsync_ranges.dtype)
    if (updates := entries.get(prefix + "qatsync_updates")) is not None:
        entries[prefix + "qatsync_updates"] = updates.to(torch.int64)
        root._qatsync_provisional = not (updates.is_meta or updates.any())
    if prefix + FROZEN in entries:
        set_frozen(root, *entries[prefix + FROZEN].tolist())
    root._qatsync_loads += 1
    root._qatsync_pending.fill_(NOTHING)


def _load_float(root: Root, entries: dict[str, Any], prefix: str) -> None:
    names = [name for name, _ in root.named_parameters() if name != _DELTAS]
    loaded = [name for name in names if prefix + name in entries]
    # PEFT's checkpoints hold only the adapters, which were trained on these weights' scales.
    only_adapters = len(loaded) < len(names) and any(".lora_" in name for name in loaded)
    if not loaded or (only_adapters and not root._qatsync.plan.sites):
        return
    warnings.warn(
        "qatsync: this state dict has no ranges, so those in the model belong to other weights. "
        "Run some batches inside `with qatsync.calibrate(model):` now.",
        stacklevel=2,
    )
    if ((plan := root._qatsync.plan).pinned or plan.factors) and not only_adapters:
        take_plan(root, make_plan(plan.graph, plan.recipe, plan.target))
    entries[prefix + "qatsync_ranges"] = root.qatsync_ranges
    entries[prefix + "qatsync_updates"] = torch.zeros_like(root.qatsync_updates)
    root._qatsync_provisional = True
    root._qatsync_loads += 1
    if root._qatsync.plan.clips and not only_adapters:
        entries[prefix + _CLIPS] = torch.ones_like(root.qatsync_clips)
    root._qatsync_pending.fill_(NOTHING)


def _checked(spans: Tensor) -> Tensor:
    if not spans.is_meta and not spans.isfinite().all():
        raise ValueError("the state dict's qatsync_ranges are not finite; was it cast to float16?")
    return spans


def _check_target(stored: str, own: str) -> None:
    if stored != own:
        warnings.warn(
            f"qatsync: this state dict was trained for the target {stored!r}, and the "
            f"model is prepared for {own!r}, so its outputs will differ",
            stacklevel=2,
        )


def _by_module(formats: dict[str, list[str]]) -> dict[str, str]:
    return {module: name for name, modules in formats.items() for module in modules}


def _check_formats(stored_formats: dict[str, list[str]], own_formats: dict[str, list[str]]) -> None:
    stored, own = _by_module(stored_formats), _by_module(own_formats)
    if changed := [module for module, name in own.items() if stored.get(module, name) != name]:
        first = changed[0]
        warnings.warn(
            "qatsync: this state dict was trained with another recipe, so the model's outputs will "
            f"differ. {len(changed)} of {len(own)} modules have other formats: {first!r} had "
            f"{stored[first]!r} and has {own[first]!r}. Use the same recipe, or calibrate.",
            stacklevel=2,
        )


def _check_coverage(lacking: list[str], sites: int) -> None:
    """``strict=False`` hides missing keys, and frozen ranges would never mend themselves."""
    if lacking:
        warnings.warn(
            f"qatsync: this state dict has no ranges for {len(lacking)} of {sites} sites "
            f"({some(lacking)}), so those in the model belong to other weights. Run some batches "
            "inside `with qatsync.calibrate(model):` now.",
            stacklevel=2,
        )


def _match_rows(
    root: Root, entries: dict[str, Any], prefix: str, stored: list[str], own: list[str]
) -> None:
    """Reorder the stored tables by site name. Sites that they lack keep what they have."""
    rows = {name: row for row, name in enumerate(stored)}
    shared = [row for row, name in enumerate(own) if name in rows]
    for key in _TABLES:
        if prefix + key in entries:
            if (size := len(entries[prefix + key])) != max(len(stored), 1):
                raise ValueError(
                    f"the state dict's {HEADER} names {len(stored)} sites, and its {key} has "
                    f"{size}; they come from different models"
                )
            table = getattr(root, key).clone()
            table[shared] = entries[prefix + key][[rows[own[row]] for row in shared]].to(table)
            entries[prefix + key] = table


def _match_clips(
    root: Root,
    entries: dict[str, Any],
    prefix: str,
    stored: list[tuple[str, int]],
    missing: list[str],
    unexpected: list[str],
) -> None:
    """The same for the clips, where a layer's number of channels has to match too."""
    names, sizes = zip(*stored, strict=True)
    parts = dict(zip(names, entries[prefix + _CLIPS].split(sizes), strict=True))
    table = entries[prefix + _CLIPS] = root.qatsync_clips.clone()
    for clips in root._qatsync.plan.clips:
        if clips.name in parts and len(parts[clips.name]) == clips.size:
            table[clips.start : clips.stop] = parts.pop(clips.name)
        else:
            missing.append(f"{prefix}{_CLIPS}[{clips.name}]")
    unexpected += [f"{prefix}{_CLIPS}[{name}]" for name in parts]
