"""What a prepared model adds to its state dict. docs/formats.md specifies it."""

import json
import warnings
from typing import Any

import torch
from torch import Tensor

from qatsync.formats.ranges import NOTHING
from qatsync.formats.recipe import Recipe
from qatsync.runtime.notices import some
from qatsync.runtime.state import Root
from qatsync.training.controls import set_frozen

FORMAT_VERSION = 1
_TABLES = ("qatsync_ranges", "qatsync_updates")
_CLIPS, _DELTAS = "qatsync_clips", "qatsync_nudges"
# These two are buffers, since torch.distributed.checkpoint knows no other keys. Averaging two
# models' buffers garbles them, so the State has the truth, and a state dict gets them from it.
_HEADER, _FROZEN = "qatsync_header", "qatsync_frozen"
_CHECKED = "_qatsync_checked"


def attach(root: Root) -> None:
    for key, value in _labels(root, root.qatsync_ranges.device).items():
        root.register_buffer(key, value)
    vars(root.qatsync_frozen)[_CHECKED] = True
    root.register_state_dict_post_hook(_save)
    root.register_load_state_dict_pre_hook(_load)


def _header(root: Root) -> dict[str, Any]:
    plan = root._qatsync.plan
    sites = [site.name for site in plan.sites]
    clips = [[each.name, each.stop - each.start] for each in plan.clips]
    formats: dict[str, list[str]] = {}
    for module in sorted(plan.recipes):
        formats.setdefault(_format_name(plan.recipes[module]), []).append(module)
    header = {"target": plan.target.name, "sites": sites, "clips": clips, "formats": formats}
    return {"version": FORMAT_VERSION, **header}


def _format_name(recipe: Recipe | None) -> str:
    """All that decides a module's output, given its ranges."""
    if recipe is None:
        return "float"
    weights, activations = recipe.weights, recipe.activations
    name = f"w{weights.bits}-{weights.per}{weights.group_size if weights.per == 'group' else ''}"
    if activations is not None:
        name += f" a{activations.bits}{'-dynamic' if activations.dynamic else ''}"
    return name


def _labels(root: Root, device: torch.device) -> dict[str, Tensor]:
    state = root._qatsync
    text = json.dumps(_header(root), separators=(",", ":")).encode()
    values = {_HEADER: list(text), _FROZEN: [state.frozen_ranges, state.frozen_batch_norm]}
    return {key: torch.tensor(v, dtype=torch.uint8, device=device) for key, v in values.items()}


def check_loaded_properly(root: Root) -> None:
    """Some loaders swap buffers without a hook. The mark spares other steps a wait for the GPU."""
    flags, state = root.qatsync_frozen, root._qatsync
    if _CHECKED in vars(flags):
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
    entries.update({prefix + key: value for key, value in _labels(root, device).items()})


def _load(
    root: Root,
    entries: dict[str, Any],
    prefix: str,
    _metadata: Any,
    _strict: bool,
    missing: list[str],
    unexpected: list[str],
    _errors: list[str],
) -> None:
    """Runs before anything is copied, on torch's own shallow copy of the caller's dict."""
    # Nudges are zero between steps, and their number says nothing about the fit.
    stored_deltas = entries.pop(prefix + _DELTAS, None)
    if (deltas := getattr(root, _DELTAS, None)) is not None:
        fits = stored_deltas is not None and stored_deltas.shape == deltas.shape
        entries[prefix + _DELTAS] = stored_deltas if fits else torch.zeros_like(deltas)
    if any(prefix + key in entries for key in (*_TABLES, _HEADER)):
        _load_prepared(root, entries, prefix, missing, unexpected)
    else:
        _load_float(root, entries, prefix)
    _save(root, entries, prefix, None)


def _load_prepared(
    root: Root, entries: dict[str, Any], prefix: str, missing: list[str], unexpected: list[str]
) -> None:
    if prefix + _HEADER in entries:
        header = _read_header(entries[prefix + _HEADER])
        own_header = _header(root)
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
    if root._qatsync.plan.clips and prefix + _CLIPS in entries:
        entries[prefix + _CLIPS] = entries[prefix + _CLIPS].to(root.qatsync_clips.dtype)
    if (spans := entries.get(prefix + "qatsync_ranges")) is not None:
        entries[prefix + "qatsync_ranges"] = _checked(spans).to(root.qatsync_ranges.dtype)
    if (updates := entries.get(prefix + "qatsync_updates")) is not None:
        entries[prefix + "qatsync_updates"] = updates.to(torch.int64)
        root._qatsync_provisional = not (updates.is_meta or updates.any())
    if prefix + _FROZEN in entries:
        set_frozen(root, *entries[prefix + _FROZEN].tolist())
    root._qatsync_loads += 1
    root._qatsync_pending.fill_(NOTHING)


def _load_float(root: Root, entries: dict[str, Any], prefix: str) -> None:
    if not any(prefix + name in entries for name, _ in root.named_parameters() if name != _DELTAS):
        return
    warnings.warn(
        "qatsync: this state dict has no ranges, so those in the model belong to other weights. "
        "Run some batches inside `with qatsync.calibrate(model):` now.",
        stacklevel=2,
    )
    entries[prefix + "qatsync_ranges"] = root.qatsync_ranges
    entries[prefix + "qatsync_updates"] = torch.zeros_like(root.qatsync_updates)
    root._qatsync_provisional = True
    root._qatsync_loads += 1
    if root._qatsync.plan.clips:
        entries[prefix + _CLIPS] = torch.ones_like(root.qatsync_clips)
    root._qatsync_pending.fill_(NOTHING)


def _read_header(stored: Tensor) -> dict[str, Any]:
    try:
        # Averaging state dicts turns the bytes into floats.
        header = json.loads(bytes(round(byte) for byte in stored.tolist()))
        if header["version"] <= FORMAT_VERSION:
            return {key: header[key] for key in ("target", "sites", "clips", "formats")}
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise ValueError(f"the state dict's {_HEADER} is damaged: {error!r}") from error
    raise ValueError(
        f"the state dict has format version {header['version']}, and this qatsync reads up to "
        f"{FORMAT_VERSION}; upgrade qatsync"
    )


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
                    f"the state dict's {_HEADER} names {len(stored)} sites, and its {key} has "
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
        if clips.name in parts and len(parts[clips.name]) == clips.stop - clips.start:
            table[clips.start : clips.stop] = parts.pop(clips.name)
        else:
            missing.append(f"{prefix}{_CLIPS}[{clips.name}]")
    unexpected += [f"{prefix}{_CLIPS}[{name}]" for name in parts]
