"""State dicts of a PeftModel: what PEFT leaves out of them, and those from version 0.1.0."""

import inspect
import json
import re
import sys
import traceback
from typing import Any

import torch
from torch import nn

from qatsync.runtime.header import HEADER
from qatsync.runtime.notices import warn_once
from qatsync.runtime.state import Root

_INSIDE = "base_model.model."
_WRAPPERS = re.compile(rf"^{re.escape(_INSIDE)}|\.base_layer|\.modules_to_save\.[^.:#]+")
_OF_AN_ADAPTER = re.compile(r"\.lora_|\.original_module")


def attach(wrapper: nn.Module, root: Root) -> None:
    root._qatsync_handles += (root.register_state_dict_pre_hook(_warn_if_only_adapters),)
    if wrapper is not root:
        root._qatsync_handles += (wrapper.register_load_state_dict_pre_hook(_move_inside),)


def _warn_if_only_adapters(root: Root, *_: Any) -> None:
    """PEFT's ``save_pretrained`` reads the whole state dict, and keeps the adapters."""
    if "peft" not in sys.modules or root._qatsync.quantizer is None:
        return
    callers = {
        (frame.f_globals.get("__name__"), frame.f_code.co_name)
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    }
    if ("peft.peft_model", "save_pretrained") not in callers:
        return
    plan = root._qatsync.plan
    deltas = (p for key, p in root.named_parameters(recurse=False) if key.startswith("qatsync_"))
    if plan.sites or any(p.requires_grad for p in deltas):
        warn_once(
            f"{plan.token} adapters",
            "an adapter's checkpoint has none of this model's ranges and learned scales, so it "
            "loads or resumes as another model. Save model.state_dict() too.",
        )
    elif plan.pinned or plan.factors:
        warn_once(
            f"{plan.token} adapters",
            "an adapter's checkpoint has nothing of what tune changed, and fits only the tuned "
            "model. Before you load it or resume, tune again on the same batches, or load the "
            "state dict that the model had after tune.",
        )
    elif all(name != "_save_checkpoint" for _, name in callers):
        warn_once(
            f"{plan.token} adapters",
            "save_pretrained writes only the adapter, which was trained for rounded weights, and "
            "fits only a model that is prepared in the same way. To ship it, call qatsync.export.",
        )


def _move_inside(_: nn.Module, entries: dict[str, Any], prefix: str, *_others: Any) -> None:
    """0.1.0 had the tables at the top. Layers keep their ranges, and adapters' are dropped."""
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
