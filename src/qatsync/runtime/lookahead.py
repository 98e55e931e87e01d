"""Rounding the weights of the next layers together, since a launch costs more than its work.

Which layers come next is known from the last forward. When the first of a batch asks for its
weight, all are rounded. Each checks when its turn comes that its tensors are still the ones that
were read, so a wrong guess costs only time. A batch is no larger than a bucket of DDP, whose
all-reduces so still overlap with the rest of backward.
"""

from collections.abc import Sequence
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatsync._torch_private import module_tables, versions_or_zeros
from qatsync.backends import grids, weight_batch
from qatsync.backends.weight_batch import Layout, Rounding
from qatsync.ops.sites import WeightSite
from qatsync.runtime.tables import Tables

_MOST_LAYERS, _MOST_ELEMENTS = 16, 2**23
_NO_NORM = (None,) * 5

Table = dict[str, Any]  # a module's parameters or buffers
Key = tuple[int, int, int]


class Source(NamedTuple):
    """Where a layer's tensors are. They are looked up each time, since they may be replaced."""

    site: WeightSite
    parameters: Table
    norm_parameters: Table | None = None
    norm_buffers: Table | None = None
    eps: float | None = None
    bias_rows: int = 0

    def tensors(self) -> tuple[Any, ...]:
        _, own, affine, statistics, _, _ = self
        if affine is None or statistics is None:
            return own.get("weight"), *_NO_NORM
        mean, var = statistics.get("running_mean"), statistics.get("running_var")
        return (
            own.get("weight"),
            own.get("bias"),
            mean,
            var,
            affine.get("weight"),
            affine.get("bias"),
        )


class Batch:
    def __init__(self) -> None:
        self.sources: dict[Key, Source] = {}
        self.elements = 0
        self._known: tuple[Any, Layout | None] = None, None

    def layout(self, root: Tables, tensors: list[Any]) -> Layout | None:
        """None if the kernels cannot take these tensors."""
        tables = [module_tables(root)[1].get(name) for name in ("qatsync_clips", "qatsync_scales")]
        places = [None if table is None else table.data_ptr() for table in tables]
        known, layout = self._known
        if layout is None or known != places or layout.signature != weight_batch.signature(tensors):
            roundings = [_rounding(root, source) for source in self.sources.values()]
            layers = zip(weight_batch.by_layer(tensors), roundings, strict=True)
            device = root.qatsync_ranges.device
            takes = all(weight_batch.takes(*layer, device) for layer in layers)
            layout = Layout(tensors, roundings) if takes else None
            self._known = places, layout
        return layout


def _rounding(root: Tables, source: Source) -> Rounding:
    site, clips, pinned = source.site, source.site.clips, source.site.pinned
    return Rounding(
        site.format,
        source.eps,
        None if clips is None else root.qatsync_clips[clips.start : clips.stop],
        None if pinned is None else root.qatsync_scales[pinned.start : pinned.stop],
        0 if clips is None else len(root.qatsync_ranges) + clips.start,
        source.bias_rows,
    )


class Schedule:
    """The layers of a forward in their order, and the batch of each that has one."""

    def __init__(self, root: Tables, sources: dict[Key, Source]) -> None:
        self.sources = sources  # while these live, no other object has one of the ids in the keys
        batches = [Batch()]
        for key, source in sources.items():
            if _can_batch(root, source):
                size, last = source.parameters["weight"].numel(), batches[-1]
                if len(last.sources) == _MOST_LAYERS or last.elements + size > _MOST_ELEMENTS:
                    batches.append(last := Batch())
                last.sources[key] = source
                last.elements += size
        self.batches = {key: b for b in batches if len(b.sources) > 1 for key in b.sources}


def _can_batch(root: Tables, source: Source) -> bool:
    fmt, device = source.site.format, root.qatsync_ranges.device
    return (
        grids.is_plain_channel(fmt)
        and fmt.axis == 0
        and (source.site.clips is None or weight_batch.takes_deltas(root.qatsync_nudges, device))
        and weight_batch.takes(source.tensors(), _rounding(root, source), device)
    )


class Lookahead:
    """For one forward."""

    def __init__(self, root: Tables, schedule: Schedule | None) -> None:
        self._root, self._schedule = root, schedule
        self._waiting = {} if schedule is None else dict(schedule.batches)
        # For each layer: the settings, tensors and versions that were read, and the results.
        self._ready: dict[Key, tuple[Any, ...]] = {}
        self._asked: dict[Key, Source] = {}
        self._is_open = self._was_right = True

    def take(self, source: Source, tensors: Sequence[Any], dtype: torch.dtype) -> Any:
        """The weight and the folded bias that ``tensors`` give, or None if they are not at hand."""
        if not self._is_open:
            return None
        key = id(source.site), id(source.parameters), id(source.norm_parameters)
        self._asked[key] = source
        if key in self._waiting:
            self._round(self._waiting[key], dtype)
        if (ready := self._ready.get(key)) is None:
            return None
        settings, read, versions, results = ready
        if (
            settings == (dtype, source.eps, source.bias_rows)
            and all(map(is_, tensors, read))
            and versions_or_zeros(tensors) == versions
        ):
            return results
        self._was_right = False
        return None

    def _round(self, batch: Batch, dtype: torch.dtype) -> None:
        for key in batch.sources:
            del self._waiting[key]
        layers = [source.tensors() for source in batch.sources.values()]
        tensors: list[Tensor | None] = [tensor for layer in layers for tensor in layer]
        if (layout := batch.layout(self._root, tensors)) is None:
            self._was_right = False
            return
        deltas = self._root.qatsync_nudges if layout.learns else None
        versions = versions_or_zeros(tensors)
        results = weight_batch.rounded(layout, dtype, deltas, tensors, versions)
        ready = zip(layers, weight_batch.by_layer(versions), results, strict=True)
        for (key, source), each in zip(batch.sources.items(), ready, strict=True):
            self._ready[key] = (dtype, source.eps, source.bias_rows), *each

    def close(self) -> None:
        """Round nothing more ahead of its time, and use nothing that was."""
        self._is_open, self._ready = False, {}

    def next_schedule(self) -> Schedule:
        known = self._schedule
        if known is not None and self._was_right and list(known.sources) == list(self._asked):
            return known
        return Schedule(self._root, self._asked)
