"""Timing a file on ONNX Runtime, and finding which kernel ran each of its layers."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime

from qatsync._examples import as_call
from qatsync.exporters.onnx import editing, runtime
from qatsync.exporters.timing import PROFILED_RUNS, Kernel, take_turns

_PRODUCTS = re.compile("Attention|Conv|Einsum|Gemm|GRU|LSTM|MatMul|RNN")
_ON_INTEGERS = re.compile("^Q[A-Z]|Integer|Quantize")
_LAYER_NAME = re.compile(r"([^/]*:[a-z_]+?(#\d+)?)(_\d+)?")  # the last part makes it unique


def measure(
    paths: Sequence[Path], example: Any, threads: int, seconds: float
) -> tuple[list[float], list[list[Kernel]]]:
    files = [Timed(path, example, threads) for path in paths]
    times = take_turns([file.run for file in files], threads, seconds)
    return times, [file.kernels() for file in files]


class Timed:
    def __init__(self, path: Path, example: Any, threads: int) -> None:
        self._path, self._threads = path, threads
        file = runtime.Exported(path, threads=threads)
        self._session, self._feed = file.session, file.arrays(*as_call(example))

    def run(self) -> object:
        return self._session.run(None, self._feed)

    def kernels(self) -> list[Kernel]:
        """Writes beside the file, which has to be in a scratch folder."""
        model, copy = ir.load(self._path), self._path.with_suffix(".numbered.onnx")
        layers = _number_by_layer(model)
        ir.save(model, copy)
        times = defaultdict(list)
        for event in self._profile(copy):
            kind = event.get("args", {}).get("op_name")
            if event["name"].endswith("_kernel_time") and kind not in ("If", "Loop"):
                times[event["name"], kind].append(event["dur"] / 1000)
        kernels = []
        for (name, kind), seen in times.items():
            number = re.search(r"<(\d+)>", name) if _PRODUCTS.search(kind) else None
            layer = layers[int(number[1])] if number else None
            # These are wall times, which other programs can only add to. A loop has several a run.
            milliseconds = min(seen) * len(seen) / PROFILED_RUNS
            kernels.append(Kernel(kind, milliseconds, layer, bool(_ON_INTEGERS.search(kind))))
        return kernels

    def _profile(self, path: Path) -> list[dict[str, Any]]:
        options = runtime.session_options(runtime.target_of(path), threads=self._threads)
        options.enable_profiling, options.profile_file_prefix = True, str(path)
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        for _ in range(PROFILED_RUNS):
            session.run(None, self._feed)
        return json.loads(Path(session.end_profiling()).read_bytes())


def _number_by_layer(model: ir.Model) -> list[str | None]:
    """Put a layer's number in the names of all that follows from it, up to the next layer.

    ONNX Runtime names a fused kernel after any one of the nodes or values that went into it.
    """
    layers: list[str | None] = [None]
    numbers: dict[ir.Value | None, int] = {}
    for place, node in enumerate(editing.nodes(model)):
        number = max((numbers.get(value, 0) for value in node.inputs), default=0)
        if _PRODUCTS.search(node.op_type):
            own = _LAYER_NAME.fullmatch(node.name or "")
            number = len(layers)
            layers.append(own[1] if own else None)
        node.name = f"<{number}>{place}"
        for position, value in enumerate(node.outputs):
            if value.name:
                value.name, numbers[value] = f"{node.name}:{position}", number
    return layers
