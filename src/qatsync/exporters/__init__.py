"""Writing a prepared model for its target, and running the file. Exporters load on first use."""

import functools
import importlib
import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from qatsync._examples import as_call
from qatsync._imports import EXPORTER_NEEDS, require
from qatsync.algorithms.diagnosis import lost_accuracy
from qatsync.algorithms.speed import lost_speed
from qatsync.exporters import sharded
from qatsync.exporters.held_state import held_state_kept
from qatsync.runtime.changes import check_layers
from qatsync.runtime.state import is_root, roots
from qatsync.targets import get_target

if TYPE_CHECKING:
    from qatsync.exporters.executorch.runtime import Program
    from qatsync.exporters.onnx.runtime import Exported

DynamicAxes = Mapping[str, Sequence[int] | Mapping[int, str]]

# For each ``Target.exporter``: its module, and the suffix of its files.
# The module has ``write(model, example, path, **options)``, which returns warnings.
_EXPORTERS = {
    "onnx": ("onnx.writer", ".onnx"),
    "executorch": ("executorch.writer", ".pte"),
    "compressed_tensors": ("compressed_tensors", ""),
    "gguf": ("gguf.writer", ".gguf"),
}


def export(
    model: nn.Module,
    example: Any,
    path: str | os.PathLike[str],
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    tokenizer: Any = None,
    float16: bool = False,
) -> Path:
    """Write ``model``, as it computes in eval mode, in the format of its target.

    That is a compressed-tensors folder for ``"vllm"``, GGUF for ``"llama.cpp"``, a .pte file for
    ``"executorch"``, and otherwise ONNX with Q/DQ nodes. The last two are run on the example, with
    a warning if they disagree with the model.
    The model is not changed, and neither is ``path`` if this raises. Inside
    ``qatsync.disabled(model)`` this writes the float model. If the model is sharded, all workers
    must call this, and the first one writes.

    Args:
        example: A tuple of arguments, a dict of keyword arguments, or else the one argument. Its
            tensors become the file's inputs, and its other values are fixed in the file.
        path: Where to write, which is also what this returns.
        input_names: One for each tensor in the example. By default, those of ``forward``.
        output_names: One for each tensor in the output. By default, its keys or ``output``.
        dynamic_axes: The axes that may vary, by input name: ``{"x": [0]}`` or
            ``{"x": {0: "batch"}}``. By default, all that the model allows, except that an
            image (a float tensor with four axes or more) varies only in its first. In a .pte file
            none varies by default, and the example's size is the largest.
        tokenizer: For ``"vllm"`` and ``"llama.cpp"``, which take none of the three above.
        float16: For ``"tensorrt"``: what is not quantized computes in float16, where the example
            shows that to be safe. Inputs and outputs stay in float32.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"export takes (model, example, path), and this path is a {type(path).__name__}"
        )
    write = _writer(
        model,
        Path(path),
        input_names=input_names,
        output_names=output_names,
        dynamic_axes=dynamic_axes,
        tokenizer=tokenizer,
        float16=float16 or None,
    )
    for root in roots(model):
        check_layers(root)

    def check(whole: nn.Module) -> list[str]:
        with held_state_kept(whole):
            return lost_accuracy(whole, as_call(example))

    notes = sharded.written(model, lambda whole: write(whole, example, Path(path)), check)
    for note in chain(notes, *map(lost_speed, roots(model))):
        warnings.warn(f"qatsync: {note}", stacklevel=2)
    return Path(path)


def suffix_of(target: str) -> str:
    return _EXPORTERS[get_target(target).exporter][1]


def _writer(model: nn.Module, path: Path, **options: Any) -> Callable[..., Sequence[str]]:
    """The exporter of the model's target, with those of the options that it takes."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    targets = {t.exporter: t.name for t in (m._qatsync.plan.target for m in modules if is_root(m))}
    if len(targets) > 1:
        raise ValueError(f"parts of this model are for {' and '.join(targets.values())}")
    name, target = next(iter(targets.items()), ("onnx", "onnxruntime"))
    module, suffix = _EXPORTERS[name]
    if path.suffix not in ("", suffix) and any(path.suffix == e[1] for e in _EXPORTERS.values()):
        raise ValueError(
            f"this model is prepared for the target {target!r}, which writes {suffix or 'a folder'}"
            f", not {path.suffix}. The target is an argument of qatsync.prepare."
        )
    extra, packages = EXPORTER_NEEDS[name]
    for package in packages:
        require(package, extra)
    write = importlib.import_module(f"{__name__}.{module}").write
    taken = inspect.signature(write).parameters
    if unused := [key for key, value in options.items() if value is not None and key not in taken]:
        raise TypeError(f"export takes no {unused[0]} for the target {target!r}")
    return functools.partial(write, **{k: value for k, value in options.items() if k in taken})


def load(
    path: str | os.PathLike[str], *, providers: Sequence[Any] | None = None
) -> "Exported | Program":
    """An ONNX or .pte file on its runtime, called as the model was: tensors in, tensors out.

    The result's ``session`` is ONNX Runtime's own, and its ``method`` ExecuTorch's.

    Args:
        path: A file that ``export`` wrote.
        providers: ONNX Runtime's execution providers. By default, the CPU.
    """
    if _is_pte(Path(path)):
        if providers is not None:
            raise TypeError("providers are ONNX Runtime's, and this file is for ExecuTorch")
        require("executorch.exir", "executorch")
        from qatsync.exporters.executorch.runtime import Program

        return Program(Path(path))
    for package in ("onnx", "onnxruntime"):
        require(package, "export")
    from qatsync.exporters.onnx.runtime import Exported

    return Exported(Path(path), providers)


def _is_pte(path: Path) -> bool:
    """By its name, or else by the mark that follows a flatbuffer's first offset."""
    if path.suffix in (".onnx", ".pte") or not path.is_file():
        return path.suffix == ".pte"
    with path.open("rb") as file:
        return file.read(6)[4:] == b"ET"
