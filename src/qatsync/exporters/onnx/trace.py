"""Tracing a call into an ONNX graph with markers."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from qatsync.exporters import guards, output_layout, sources
from qatsync.exporters.call import Call, flat
from qatsync.exporters.markers import Marks, marking
from qatsync.exporters.onnx import branches, detectors, float_layers, marker_nodes, merging, tidy
from qatsync.exporters.onnx.branches import ControlFlowError, Deciding, Recording
from qatsync.exporters.onnx.recurrent import Sequences
from qatsync.exporters.onnx.respelling import Respelling

OPSET = 21  # the first with int4, 16-bit activations and groups
_NO_ONNX_FORM = (
    ". That op has no ONNX form, so build the model with plain torch ops in its place, before "
    'prepare. For the experts of a transformers model, that is experts_implementation="batched_mm".'
)


class Trace(NamedTuple):
    model: ir.Model
    marks: Marks
    beyond: set[guards.Probe]  # sizes next to those for which the trace is known to hold
    float_weights: set[int]


def trace(call: Call, inputs: Sequence[Tensor], axes: Sequence[Sequence[int]]) -> Trace:
    """``axes`` of each input are left dynamic, unless the model needs them to have one size."""
    tracer = _Tracer(call, inputs, axes)
    with sources.quiet():
        with Recording() as recording:
            call.run(inputs)
        try:
            paths = branches.explore(tracer.follow, recording.habits)
        except ControlFlowError:
            raise
        except Exception as error:
            raise _explained(error) from error
    return Trace(merging.merge(paths), tracer.marks, tracer.beyond, tracer.float_weights)


class _Tracer:
    def __init__(self, call: Call, inputs: Sequence[Tensor], axes: Sequence[Sequence[int]]) -> None:
        self.call, self.inputs, self.axes = call, inputs, axes
        self.marks = Marks()
        self.beyond: set[guards.Probe] = set()
        self.float_weights: set[int] = set()

    def follow(self, deciding: Deciding) -> ir.Model:
        program = self._program(deciding)
        self.beyond.update(guards.unproven_sizes(program))
        onnx = torch.onnx.export(
            program,
            dynamo=True,
            opset_version=OPSET,
            optimize=False,
            verbose=False,
            custom_translation_table=marker_nodes.TRANSLATIONS | detectors.TRANSLATIONS,
        )
        assert onnx is not None
        onnx.model.opset_imports[marker_nodes.DOMAIN] = 1
        tidy.drop_unused(onnx.model)
        self.float_weights |= float_layers.float_weights(onnx.model)
        float_layers.name_layers(onnx.model, self.call.model)
        tidy.simplify(onnx.model)
        return onnx.model

    def _program(self, deciding: Deciding) -> torch.export.ExportedProgram:
        model = self.call.model
        shapes = [dict.fromkeys(each, torch.export.Dim.AUTO) for each in self.axes]
        with self.call.untouched(), marking(model, self.marks), detectors.traceable():
            for module in model.modules():
                if isinstance(module, nn.RNNBase):  # its check would fix the batch size
                    vars(module)["check_forward_args"] = lambda *_: None
            inputs = [tensor.clone() for tensor in self.inputs]
            return torch.export.export(
                _Flat(self.call, deciding), (inputs,), dynamic_shapes=(shapes,), strict=False
            )


class _Flat(nn.Module):
    def __init__(self, call: Call, deciding: Deciding) -> None:
        super().__init__()
        self.model, self.call, self.deciding = call.model, call, deciding

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        with Respelling(), Sequences(), self.deciding:
            output = self.call.structured(inputs)
        if self.deciding.lines and output_layout.describe(output) != self.call.layout:
            problem = "its branches return different structures"
            raise ControlFlowError(self.deciding.lines[-1], problem)
        return [*flat(output), *self.deciding.conditions]


def _explained(error: BaseException) -> ValueError:
    line = sources.failing_line(error)
    if isinstance(error, GuardOnDataDependentSymNode):
        problem = "what Python does there depends on the values in a tensor"
        return ControlFlowError(line, problem + detectors.advice(error))
    problem = sources.about_failure(error)
    return ValueError(problem + _NO_ONNX_FORM * ("No ONNX function found" in problem))
