"""Tracing a call into an ONNX graph with markers."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from qatsync.export import markers, tidy
from qatsync.export.call import Call, flat
from qatsync.export.markers import Marking, Marks
from qatsync.model.preserve import untouched
from qatsync.model.state import computing_with, roots

OPSET = 21  # the first with int4, 16-bit activations and groups


class _Traced(nn.Module):
    def __init__(self, call: Call) -> None:
        super().__init__()
        self.model, self.call = call.model, call

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return flat(self.call.structured(inputs))


def trace(
    call: Call, inputs: Sequence[Tensor], axes: Sequence[Sequence[int]], marks: Marks
) -> ir.Model:
    shapes = [dict.fromkeys(each, torch.export.Dim.AUTO) for each in axes]
    with ExitStack() as stack:
        stack.enter_context(untouched(call.model))
        stack.enter_context(_quiet())
        for root in roots(call.model):
            if root._qatsync.arithmetic is not None:
                stack.enter_context(computing_with(root, Marking(root, marks)))
        program = torch.export.export(
            _Traced(call), (list(inputs),), dynamic_shapes=(shapes,), strict=False
        )
        onnx = torch.onnx.export(
            program,
            dynamo=True,
            opset_version=OPSET,
            optimize=False,
            verbose=False,
            custom_translation_table=markers.TRANSLATIONS,
        )
    tidy.simplify(onnx.model)
    return onnx.model


@contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
