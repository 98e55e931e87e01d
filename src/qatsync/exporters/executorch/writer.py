"""The steps of an export, in order."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule
from torch.fx.graph import CodeGen

from qatsync import _torch_private as private
from qatsync.exporters import bypassed, sizes, sources, verify
from qatsync.exporters.call import Call
from qatsync.exporters.executorch import delegation, editing, layers
from qatsync.exporters.executorch.constants import ACTIVATION, FOLDED, WEIGHT, Constants
from qatsync.exporters.executorch.respelling import respell
from qatsync.exporters.executorch.runtime import METADATA_METHOD, Input, Metadata, Program
from qatsync.exporters.executorch.sites import Sites
from qatsync.exporters.executorch.trace import Trace, export, trace
from qatsync.exporters.portable import borrowed
from qatsync.exporters.saving import draft_of, release_memory
from qatsync.exporters.variations import Axis, as_asked, describe, with_other_statistics
from qatsync.runtime.notices import some
from qatsync.training.controls import disabled


def write(
    model: nn.Module,
    example: Any,
    path: Path,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: Any = None,
) -> list[str]:
    """Export, and return what the user should be warned of."""
    with draft_of(path) as draft, borrowed(model) as portable:
        call = Call(portable, example)
        inputs, outputs = call.names(input_names, output_names)
        axes = as_asked({} if dynamic_axes is None else dynamic_axes, inputs, call.example)
        with sources.quiet():
            traced = trace(call, axes)
            _check_dynamic(axes, traced, inputs)
            unmarked = layers.float_weights(traced)
            in_float = _lower(traced)
            draft.write_bytes(_program(traced, call, inputs, outputs))
        notes = [*call.left_out(), *traced.marks.notes(), *_about_float(in_float)]
        notes += bypassed.notes(call.model, traced.marks, unmarked)
        notes += _check(Program(draft), call, traced, inputs)
    release_memory()
    return notes


def _check_dynamic(axes: Collection[Axis], traced: Trace, names: list[str]) -> None:
    if fixed := [axis for axis in axes if axis not in traced.dynamic]:
        raise ValueError(
            f"{describe(fixed, names)} cannot be dynamic. In a .pte file the example's size is the "
            "largest, so it must be above 1, and the model must neither need that size nor turn it "
            "into a Python int, as len(x) does and x.shape[0] does not."
        )


def _lower(traced: Trace) -> dict[str, str]:
    """Replace the markers, in place. Returns why some layers stay in float."""
    module = traced.module
    for branch in (each for each in module.modules() if isinstance(each, GraphModule)):
        if branch is not module and editing.calls(branch, ACTIVATION, FOLDED, WEIGHT):
            raise ValueError(
                "a .pte file cannot have quantized layers inside torch.cond. Run both branches "
                "and choose with torch.where, or keep them in float with Recipe(overrides=...)."
            )
    convolutions = editing.calls(module, torch.ops.aten.convolution.default)
    if any(len(editing.shape(node)) > 4 for node in convolutions):
        raise ValueError(
            "ExecuTorch has no kernel for a 3-D convolution, also in float. Use 2-D ones, or "
            "prepare the model for the target 'onnxruntime'."
        )
    respell(module)
    sites = Sites(module, traced.marks)
    sites.spread()
    constants = Constants(traced)
    in_float = layers.lower(module, constants, sites)
    constants.store()
    sites.lower()
    for node in module.graph.nodes:
        node.meta.pop("from_node", None)  # a history, which each pass would copy
    module.graph.set_codegen(CodeGen())
    module.recompile()
    return in_float


def _program(traced: Trace, call: Call, inputs: list[str], outputs: list[str]) -> bytes:
    described = [
        Input(name, _dtype(x), list(x.shape), [d for own, d in traced.dynamic if own == place])
        for place, (name, x) in enumerate(zip(inputs, call.example, strict=True))
    ]
    about = call.interface(inputs, "executorch"), described, outputs, _rows_are_independent(call)
    try:
        with _without_modes():
            edge = delegation.delegate(export(traced.module, call.example, traced.dynamic))
            metadata = Metadata(*about, delegation.layers_in_order(edge))
            return delegation.as_bytes(edge, {METADATA_METHOD: metadata.to_json()})
    except Exception as error:
        reason = sources.first_cause(error)
        raise ValueError(f"ExecuTorch cannot lower the model: {reason}") from error


@contextmanager
def _without_modes() -> Iterator[None]:
    """Those that guard the user's model would see each of the millions of calls in the passes."""
    modes = [private.pop_mode() for _ in range(private.mode_count())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            private.push_mode(mode)


def _dtype(x: torch.Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def _rows_are_independent(call: Call) -> bool:
    """Whether two batches give together what they give apart. In float, where no code flips."""
    if len({x.shape[:1] for x in (*call.example, *call.expected)}) > 1 or not call.example[0].dim():
        return False
    batches = call.example, with_other_statistics(call.example)
    with disabled(call.model):
        first, second = map(call.attempt, batches)
        whole = call.attempt([torch.cat(pair) for pair in zip(*batches, strict=True)])
    if first is None or second is None or whole is None:
        return False
    return all(
        a.shape[1:] == b.shape[1:] and verify.is_close(torch.cat([a, b]), together)
        for a, b, together in zip(first, second, whole, strict=True)
    )


def _about_float(reasons: dict[str, str]) -> list[str]:
    return [
        f"the file runs {some([name for name in reasons if reasons[name] == reason])} in float, "
        f"with the same values: {reason}. That costs only speed and size."
        for reason in dict.fromkeys(reasons.values())
    ]


def _check(file: Program, call: Call, traced: Trace, names: list[str]) -> list[str]:
    if wrong := verify.about_values(file, call, verify.compare_on_example(file, call)):
        return wrong
    below = {(frozenset([n]), axis.size(call.example) - 1) for axis, n in traced.dynamic.items()}
    for (axes, size), fault in sizes.faults(file, call, traced.dynamic, traced.beyond | below):
        if all(size <= axis.size(call.example) for axis in axes):
            raise ValueError(
                f"when {describe(axes, names)} has size {size}, the file {fault.text}. Leave that "
                "axis out of dynamic_axes."
            )
    return verify.about_ties(file, call)
