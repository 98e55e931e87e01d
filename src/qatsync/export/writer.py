"""The steps of an export, in order."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from qatsync.export import lowering
from qatsync.export.call import Call
from qatsync.export.interface import METADATA_KEY
from qatsync.export.markers import Marks
from qatsync.export.runtime import Exported
from qatsync.export.snapshot import snapshot
from qatsync.export.trace import trace
from qatsync.model.wrappers import unwrap


def write(
    model: nn.Module,
    example: Any,
    path: Path,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    dynamic_axes: Any,
) -> None:
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        call = Call(snapshot(unwrap(model)), example)
        marks = Marks()
        inputs = [torch.cat([x, x]) if len(x) == 1 else x for x in call.example]
        graph = trace(call, inputs, [[0] for _ in inputs], marks)
        lowering.lower(graph, marks)
        names = input_names or call.paths
        values = [*graph.graph.inputs, *graph.graph.outputs]
        for value, name in zip(
            values, [*names, *(output_names or call.output_paths())], strict=True
        ):
            value.name = name
        graph.metadata_props[METADATA_KEY] = call.interface(names).to_json()
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            ir.save(graph, draft)
            Exported(draft).run(call.example)
            os.replace(draft, path)
