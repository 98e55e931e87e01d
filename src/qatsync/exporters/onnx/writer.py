"""The steps of an export, in order."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from qatsync.exporters import bypassed, sizes, verify
from qatsync.exporters.call import Call
from qatsync.exporters.interface import METADATA_KEY
from qatsync.exporters.onnx import axes, half, lowering, saving, tidy
from qatsync.exporters.onnx.branches import ControlFlowError
from qatsync.exporters.onnx.runtime import Exported
from qatsync.exporters.onnx.trace import Trace, trace
from qatsync.exporters.portable import borrowed
from qatsync.exporters.saving import draft_of, release_memory
from qatsync.exporters.variations import Axis, as_asked, describe
from qatsync.runtime.state import Root, roots

_MENDING = (
    "\nThe model runs at that size, so it probably has an `if` on a shape, of which the file has "
    "only the example's side. Run that code always, or keep to sizes that the file takes."
)


def write(
    model: nn.Module,
    example: Any,
    path: Path,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    dynamic_axes: Any,
    float16: bool | None = None,
) -> list[str]:
    """Export, and return what the user should be warned of."""
    for root in roots(model):
        _check_target(root, bool(float16))
    with draft_of(path) as draft, borrowed(model) as portable:
        writer = _Writer(Call(portable, example), draft, input_names, output_names, bool(float16))
        notes = writer.write(dynamic_axes)
    release_memory()
    return notes


def _check_target(root: Root, float16: bool) -> None:
    plan = root._qatsync.plan
    if float16 and not plan.target.computes_in_float16:
        raise ValueError(f"float16 is for a GPU's runtime, and the target is {plan.target.name!r}")
    if root._qatsync.quantizer is not None and (
        problem := plan.target.cannot_ship(plan.ops, plan.recipes)
    ):
        raise ValueError(problem)


class _Writer:
    def __init__(
        self,
        call: Call,
        path: Path,
        inputs: Sequence[str] | None,
        outputs: Sequence[str] | None,
        float16: bool,
    ) -> None:
        self.call, self.path, self.float16 = call, path, float16
        self._file: Exported | None = None
        self.inputs, self.outputs = call.names(inputs, outputs)

    def write(self, dynamic_axes: Any) -> list[str]:
        try:
            if dynamic_axes is None:
                notes = self.write_any_axes()
            else:
                notes = self.write_axes(as_asked(dynamic_axes, self.inputs, self.call.example))
        finally:
            self._close()
        return [*self.call.left_out(), *notes]

    def _close(self) -> None:
        """A session maps the draft's weights, and Windows deletes no file that is mapped."""
        if self._file is not None:
            del self._file.session
            self._file = None

    def write_any_axes(self) -> list[str]:
        """Where dynamic axes are the trouble, a file with fixed sizes is better than none."""
        if not (wanted := axes.by_default(self.call)):
            return self.write_axes({})
        inputs = axes.grown(self.call, wanted)
        grown = [axis for axis in wanted if axis.size(inputs) != axis.size(self.call.example)]
        try:
            traced, file = self._draft(inputs, wanted, required=grown)
            fault = verify.compare_on_example(file, self.call)
            if fault is None or (fault.silent and not grown):
                return self._finish(traced, file, fault, wanted, required=False)
            reason = f"it {fault.text}"
        except ControlFlowError:
            raise
        except ValueError as error:
            reason = str(error)
        notes = self.write_axes({})
        return [f"the file takes only the example's shapes. With dynamic axes, {reason}", *notes]

    def write_axes(self, wanted: dict[Axis, str | None]) -> list[str]:
        traced, file = self._draft(axes.grown(self.call, wanted), wanted, wanted)
        fault = verify.compare_on_example(file, self.call)
        return self._finish(traced, file, fault, wanted, required=True)

    def _draft(
        self, inputs: list[Tensor], wanted: Collection[Axis], required: Collection[Axis]
    ) -> tuple[Trace, Exported]:
        self._close()
        dims = [[dim for own, dim in wanted if own == place] for place in range(len(inputs))]
        traced = trace(self.call, inputs, dims)
        model, marks = traced.model, traced.marks
        if fixed := [axis for axis in required if axis not in axes.dynamic(model)]:
            raise ValueError(
                f"{describe(fixed, self.inputs)} cannot be dynamic: the model needs one size "
                "there, or turns the size into a Python int, as len(x) does and x.shape[0] does not"
            )
        lowering.lower(model, marks)
        tidy.name_ends(model, [*self.inputs, *self.outputs])
        model.producer_name, model.producer_version = "qatsync", None
        interface = self.call.interface(self.inputs, marks.target())
        model.metadata_props[METADATA_KEY] = interface.to_json()
        saving.save_draft(model, self.path)
        if self.float16:
            half.convert(model, self.path, self.call.example)
        self._file = Exported(self.path)
        self._file.noise = half.NOISE if self.float16 else self._file.noise
        return traced, self._file

    def _finish(
        self,
        traced: Trace,
        file: Exported,
        fault: verify.Fault | None,
        wanted: dict[Axis, str | None],
        required: bool,
    ) -> list[str]:
        notes = [*traced.marks.notes(), *lowering.notes(traced.model, traced.marks)]
        notes += bypassed.notes(self.call.model, traced.marks, traced.float_weights)
        if wanted and not axes.dynamic(traced.model):
            notes.append(
                "the file takes only the example's shapes: the model needs these, or turns them "
                "into Python ints, as len(x) does and x.shape[0] does not"
            )
        if wrong := verify.about_values(file, self.call, fault):
            notes += wrong
        else:
            notes += verify.about_ties(file, self.call)
            notes += self._check_other_sizes(traced, file, required)
        axes.rename(traced.model, wanted)
        self._close()
        saving.save_final(traced.model, self.path)
        return notes

    def _check_other_sizes(self, traced: Trace, file: Exported, required: bool) -> list[str]:
        notes, dynamic = [], axes.dynamic(traced.model)
        for (group, size), fault in sizes.faults(file, self.call, dynamic, traced.beyond):
            note = f"when {describe(group, self.inputs)} has size {size}, the file {fault.text}"
            if fault.silent and required:
                raise ValueError(f"{note}. The model must take another path at that size.")
            if fault.silent:
                axes.fix(traced.model, group, self.call.example)
                note += ". So the file takes only the example's size there."
            else:
                note += _MENDING
            notes.append(note)
        return notes
