"""How fast the exported file is against the float one, layer by layer."""

import importlib
import tempfile
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from qatsync.exporters import export, suffix_of
from qatsync.exporters.timing import NOISE, Kernel
from qatsync.runtime.state import roots
from qatsync.training.controls import disabled

PRINTED_ROWS = 15
_PRINTED_OPS = 6
_ADVICE = (
    "qatsync.tune has the layers that are slower as integers on most CPUs compute in float. To do "
    "that for others, give them an override with activations=None."
)
# For each target: the module of ``exporters`` that has its ``measure``.
_RUNTIMES = {
    "onnxruntime": "onnx.timing",
    "onnxruntime-vnni": "onnx.timing",
    "executorch": "executorch.timing",
}


@dataclass(frozen=True)
class LayerSpeed:
    """One layer's times in the two files.

    Attributes:
        name: As ``summary`` has it. For the rest of a file, the name of the kernel.
        kernel: What ran it in the quantized file.
        on_integers: Whether that kernel computes with integers.
    """

    name: str
    kernel: str
    on_integers: bool
    float_ms: float
    quantized_ms: float


@dataclass(frozen=True)
class Benchmark:
    """What ``qatsync.benchmark`` measured. Print it.

    Attributes:
        float_ms: The median time of one call of the float file.
        quantized_ms: The same for the quantized file.
        float_bytes: The size of the float file.
        quantized_bytes: The size of the quantized file.
        rows: One for each layer, in the order in which they run.
        rest: One for each other kind of kernel, such as activations and conversions.
    """

    target: str
    threads: int
    float_ms: float
    quantized_ms: float
    float_bytes: int
    quantized_bytes: int
    rows: tuple[LayerSpeed, ...] = field(repr=False)
    rest: tuple[LayerSpeed, ...] = field(repr=False)

    @property
    def speed_up(self) -> float:
        """The float file's time over the quantized one's."""
        return self.float_ms / self.quantized_ms

    def table(self, rows: int = PRINTED_ROWS) -> str:
        """Of the layers, it has those that are slower than in float, and then the longest."""
        layers = sorted(self.rows, key=lambda r: (r.quantized_ms <= r.float_ms, -r.quantized_ms))
        rest = sorted(self.rest, key=lambda row: -max(row.quantized_ms, row.float_ms))
        width = max(len(row.name) for row in (*layers[:rows], *rest, _HEAD))
        lines = [
            f"On {self.target}, with {self.threads} thread{'s' * (self.threads > 1)}:",
            f"  float     {self.float_ms:9.3f} ms {self.float_bytes / 1e6:9.2f} MB",
            f"  quantized {self.quantized_ms:9.3f} ms {self.quantized_bytes / 1e6:9.2f} MB",
            f"The speed-up is {self.speed_up:.2f}. {sum(r.on_integers for r in layers)} of "
            f"{len(layers)} layers ran on integer kernels.",
            "",
            f"{_HEAD.name:{width}}   float ms  quant. ms  kernel",
            *(_line(row, width) for row in layers[:rows]),
            *([f"and {len(layers) - rows} more layers"] if len(layers) > rows else []),
            *(["", "Between the layers:"] if rest else []),
            *(_line(row, width) for row in rest[:_PRINTED_OPS]),
        ]
        if self.quantized_ms > NOISE * self.float_ms:
            lines += ["", f"The quantized file is slower than the float one. {_ADVICE}"]
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.table()


_HEAD = LayerSpeed("layer", "", False, 0, 0)


def _line(row: LayerSpeed, width: int) -> str:
    kernel = (
        "" if row.kernel == row.name else f"{row.kernel}{'' if row.on_integers else ' (float)'}"
    )
    return f"{row.name:{width}}  {row.float_ms:9.3f}  {row.quantized_ms:9.3f}  {kernel}".rstrip()


def benchmark(
    model: nn.Module, example: Any, *, threads: int = 1, seconds: float = 2.0, **options: Any
) -> Benchmark:
    """Export the model as it is and in float, and time both files on this machine's CPU.

    Args:
        example: As for ``export``. It is the input that is timed, so give it the real size.
        threads: How many the runtime may use.
        seconds: About how long to keep timing.
        options: For ``export``, such as ``dynamic_axes``.
    """
    if not isinstance(threads, int) or threads < 1:
        raise ValueError(f"threads must be a whole number from 1, not {threads!r}")
    target = _target_of(model)
    module, suffix = _RUNTIMES[target], suffix_of(target)
    with tempfile.TemporaryDirectory(prefix="qatsync-") as scratch:
        paths = [Path(scratch, name, f"model{suffix}") for name in ("float", "quantized")]
        for path in paths:
            path.parent.mkdir()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*no faster than float")  # a guess at the result
            export(model, example, paths[1], **options)
        with disabled(model), warnings.catch_warnings(action="ignore"):  # they would be the same
            export(model, example, paths[0], **options)
        sizes = [sum(file.stat().st_size for file in path.parent.iterdir()) for path in paths]
        measure = importlib.import_module(f"qatsync.exporters.{module}").measure
        times, kernels = measure(paths, example, threads, seconds)
    rows, rest = _rows(*kernels)
    return Benchmark(target, threads, times[0], times[1], sizes[0], sizes[1], rows, rest)


def _target_of(model: nn.Module) -> str:
    found = roots(model)
    if all(root._qatsync.quantizer is None for root in found):
        raise RuntimeError("cannot benchmark inside qatsync.disabled, where both files are float")
    for root in found:
        if (target := root._qatsync.plan.target.name) not in _RUNTIMES:
            raise ValueError(
                f"benchmark runs files for {', '.join(_RUNTIMES)}, and this model is for {target}. "
                "Export it, and time the file with that runtime's own tool."
            )
    return target


def _rows(
    in_float: list[Kernel], quantized: list[Kernel]
) -> tuple[tuple[LayerSpeed, ...], tuple[LayerSpeed, ...]]:
    """Those of the layers, and those of the rest."""
    found: dict[tuple[bool, str], tuple[list[Kernel], ...]] = defaultdict(lambda: ([], []))
    for side, kernels in (1, quantized), (0, in_float):
        for kernel in kernels:
            found[kernel.layer is not None, kernel.layer or kernel.name][side].append(kernel)
    layers: list[LayerSpeed] = []
    rest: list[LayerSpeed] = []
    for (is_layer, name), (before, after) in found.items():
        names = ", ".join(dict.fromkeys(each.name for each in after or before))
        on_integers = bool(after) and all(each.on_integers for each in after)
        times = (sum(each.milliseconds for each in side) for side in (before, after))
        (layers if is_layer else rest).append(LayerSpeed(name, names, on_integers, *times))
    return tuple(layers), tuple(rest)
