"""State dicts of a PeftModel that version 0.1.0 prepared, whose adapters had sites of their own."""

import json
import re
from typing import Any

import torch
from torch import nn

from qatsync.runtime.header import HEADER
from qatsync.runtime.state import Root

_INSIDE = "base_model.model."
_WRAPPERS = re.compile(rf"^{re.escape(_INSIDE)}|\.base_layer|\.modules_to_save\.[^.:#]+")
_OF_AN_ADAPTER = re.compile(r"\.lora_|\.original_module")


def attach(wrapper: nn.Module, root: Root) -> None:
    if wrapper is not root:
        root._qatsync_handles += (wrapper.register_load_state_dict_pre_hook(_move_inside),)


def _move_inside(_: nn.Module, entries: dict[str, Any], prefix: str, *_others: Any) -> None:
    """The tables were at the top then. Layers keep their ranges, and the adapters' are dropped."""
    if prefix + HEADER not in entries:
        return
    keys = [key for key in entries if key.startswith(f"{prefix}qatsync_")]
    tables = {key.removeprefix(prefix): entries.pop(key) for key in keys}
    header = json.loads(bytes(tables[HEADER].tolist()))
    if header["sites"]:
        rows = [row for row, name in enumerate(header["sites"]) if not _OF_AN_ADAPTER.search(name)]
        header["sites"] = [_WRAPPERS.sub("", header["sites"][row]) for row in rows]
        for key in ("qatsync_ranges", "qatsync_updates"):
            tables[key] = tables[key][rows]
    if header["clips"]:
        names, sizes = zip(*header["clips"], strict=True)
        parts = zip(names, tables["qatsync_clips"].split(sizes), strict=True)
        clips = {_WRAPPERS.sub("", n): part for n, part in parts if not _OF_AN_ADAPTER.search(n)}
        header["clips"] = [[name, len(part)] for name, part in clips.items()]
        tables["qatsync_clips"] = torch.cat(list(clips.values()))
    tables[HEADER] = torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8)
    entries.update({prefix + _INSIDE + key: table for key, table in tables.items()})
