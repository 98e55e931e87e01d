"""The tables of a model that leaves the meta device, where they had no values."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from qatsync.distributed import shards
from qatsync.runtime import header
from qatsync.runtime.state import Root
from qatsync.runtime.tables import create_tables, log_scale_deltas


def own_buffers(root: Root) -> dict[str, Tensor]:
    return {n: b for n, b in root.named_buffers(recurse=False) if n.startswith("qatsync_")}


def after_conversion(root: Root, before: dict[str, Tensor]) -> None:
    """``to_empty`` fills every tensor with garbage, which a float checkpoint would leave there."""
    ranges = root.qatsync_ranges
    if ranges.is_meta:
        return
    if before["qatsync_ranges"].is_meta:
        _materialise(root, ranges.device, {})
    else:
        for name, buffer in own_buffers(root).items():
            if buffer is not before[name]:
                buffer.copy_(before[name])
    deltas = dict(root.named_parameters(recurse=False)).get("qatsync_nudges")
    if deltas is not None:
        with torch.inference_mode(deltas.is_inference()), torch.no_grad():
            shards.local(deltas).zero_()


def before_assignment(root: Root, entries: dict[str, Any]) -> None:
    """For ``load_state_dict(assign=True)``, which brings a model to the devices of ``entries``."""
    if root._qatsync_pending.is_meta:
        _follow(root, [value for value in entries.values() if isinstance(value, Tensor)])


def follow_weights(root: Root) -> None:
    """For loaders that put tensors into a model one by one."""
    if root._qatsync_pending.is_meta:
        _follow(root, list(chain(root.buffers(recurse=False), root.parameters())))


def _follow(root: Root, tensors: list[Tensor]) -> None:
    real = next((tensor for tensor in tensors if not tensor.is_meta), None)
    if real is None:
        return
    device = shards.device_of(real)
    _materialise(root, device, {n: b for n, b in own_buffers(root).items() if not b.is_meta})
    deltas = log_scale_deltas(root)
    if deltas is not None and deltas.is_meta:
        zeros = torch.zeros_like(deltas, device=device)
        root.qatsync_nudges = nn.Parameter(zeros, deltas.requires_grad)


def _materialise(root: Root, device: torch.device, loaded: dict[str, Tensor]) -> None:
    with torch.inference_mode(False):
        create_tables(root, root._qatsync.plan, device)
        for name, buffer in (header.labels(root, device) | loaded).items():
            root.register_buffer(name, buffer)
    root._qatsync_provisional = not root.qatsync_updates.any()
