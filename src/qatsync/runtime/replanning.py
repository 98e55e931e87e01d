"""Giving a prepared model another plan, and keeping the state that still holds under it."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from qatsync import _torch_private as private
from qatsync.formats.recipe import Recipe
from qatsync.ops.sites import Stretch, WeightSite
from qatsync.planning.matching import matching_rows
from qatsync.planning.placement import make_plan
from qatsync.planning.plan import Plan
from qatsync.runtime import header, patching
from qatsync.runtime.state import Root, change
from qatsync.runtime.tables import create_tables, flat_tables


def replan(root: Root, recipe: Recipe) -> list[str]:
    """Another recipe on the same graph. Returns the sites that need calibrating."""
    old = root._qatsync.plan
    pinned, factored = names(old.pinned), names(old.factors)
    plan = make_plan(old.graph, recipe, old.target, pinned, factored)
    if (kept := still_pinned(old, plan)) != pinned:
        plan = make_plan(old.graph, recipe, old.target, kept, factored)
    return take_plan(root, plan)


def names(stretches: Iterable[Stretch]) -> list[str]:
    return [each.name for each in stretches]


def set_factors(root: Root, factors: Mapping[str, Tensor]) -> None:
    """Give these weight sites input factors, and no others. Their inputs then need calibrating.

    Layers that read one tensor share a range, so they should get the same factors.
    """
    old = root._qatsync.plan
    changed = {*factors, *names(old.factors)}
    pinned = [name for name in names(old.pinned) if name not in changed]
    plan = make_plan(old.graph, old.recipe, old.target, pinned, factors)
    if refused := factors.keys() - names(plan.factors):
        raise ValueError(f"{min(refused)} cannot take input factors")
    take_plan(root, plan)
    for each in plan.factors:
        root.qatsync_factors[each.start : each.stop] = factors[each.name]


def pin_scales(root: Root, scales: Mapping[str, Tensor | None]) -> None:
    """Fix the scales of these weight sites, in the shape of ``QuantizedWeight.scales``.

    ``None`` lets them follow the weight again. Learned ratios start again from 1.
    """
    old = root._qatsync.plan
    pinned = {name for name in (*names(old.pinned), *scales) if scales.get(name, True) is not None}
    plan = make_plan(old.graph, old.recipe, old.target, pinned, names(old.factors))
    sites = {site.name: site for site in plan.weights}
    for name, values in scales.items():
        _check_pin(name, sites.get(name), values)
    take_plan(root, plan)
    for name, values in scales.items():
        if values is not None and (pins := sites[name].pinned):
            root.qatsync_scales[pins.start : pins.stop] = values.detach().flatten()
        if clips := sites[name].clips:
            root.qatsync_clips[clips.start : clips.stop] = 1.0


def _check_pin(name: str, site: WeightSite | None, values: Tensor | None) -> None:
    if site is None:
        raise ValueError(f"there is no weight site named {name!r}")
    if values is None:
        return
    if site.pinned is None:
        raise ValueError(f"{name} has several weights, so its scales cannot be pinned")
    if tuple(values.shape) != (shape := site.format.scales_shape(site.shape)):
        raise ValueError(f"the scales of {name} have the shape {shape}, not {tuple(values.shape)}")
    sizes = values.abs() if site.format.full_range else values
    if not (sizes.isfinite() & (sizes > 0)).all():
        raise ValueError(f"{name} needs finite scales above 0")


def still_pinned(old: Plan, new: Plan) -> list[str]:
    """The pinned sites of ``old`` that have the same format and shape in ``new``."""
    sites = {(site.name, site.format, site.shape) for site in new.weights}
    return [s.name for s in old.weights if s.pinned and (s.name, s.format, s.shape) in sites]


def take_plan(root: Root, plan: Plan, rows: Mapping[int, int] | None = None) -> list[str]:
    """Returns the sites that have lost a real range, or are new beside sites that have one.

    Args:
        rows: From ``matching_rows``, if the model's layers have changed.
    """
    old = root._qatsync.plan
    before = dict(root.named_buffers(recurse=False))
    rows = matching_rows(old, plan) if rows is None else rows
    with torch.inference_mode(False), torch.no_grad():
        create_tables(root, plan)
        for name in ("qatsync_ranges", "qatsync_updates"):
            table = getattr(root, name)
            table[list(rows)] = before[name][list(rows.values())].to(table)
        limits = root._qatsync_limits
        root.qatsync_ranges.clamp_(limits[:, :1], limits[:, 1:])
        for name, stretches in flat_tables(plan).items():
            _keep_stretches(root, name, before, flat_tables(old)[name], stretches)
        change(root, plan=plan)
        root.qatsync_header = header.labels(root, root.qatsync_header.device)[header.HEADER]
    patching.follow_plan(root)
    size_messages(root)
    return [
        site.name for site in plan.sites if site.row not in rows and not root._qatsync_provisional
    ]


def _keep_stretches(
    root: Root,
    table: str,
    before: dict[str, Tensor],
    old: Iterable[Stretch],
    new: Iterable[Stretch],
) -> None:
    known = {(each.name, each.size): each for each in old}
    for each in new:
        if (was := known.get((each.name, each.size))) is not None:
            getattr(root, table)[each.start : each.stop] = before[table][was.start : was.stop]


def size_messages(root: Root) -> None:
    """Each message between workers has room for the ranges, or for any batch norm's sums."""
    workers = root._qatsync.workers
    norms = [module for module in root.modules() if isinstance(module, private.BatchNorm)]
    workers.channels = max((norm.num_features for norm in norms), default=0)
    workers.values = root.qatsync_ranges.numel() + 2  # and the commit's checksum
