"""Which model is timed with which tool, and how."""

from typing import NamedTuple

from benchmarks.speed.models import CLASSIFIERS, CNNS
from benchmarks.speed.tools import FOR_LLAMA, OURS, PEERS


class Case(NamedTuple):
    model: str
    tool: str
    frozen: bool  # batch norm
    compiled: bool

    def __str__(self):
        norm, mode = ("live", "frozen")[self.frozen], ("eager", "compiled")[self.compiled]
        return f"{self.model}/{self.tool}/{norm}/{mode}"


def all_cases():
    for model in CLASSIFIERS:
        for compiled in (True, False):
            yield Case(model, "float", False, compiled)
            if model in CNNS and compiled:
                yield Case(model, "folded", True, compiled)
            for tool in (*OURS, *PEERS):
                # Compiling is slow, and peers mostly fail at it, so they try it on one model.
                if compiled and tool not in OURS and model != "mobilenet_v2":
                    continue
                # Without batch norm, and so without residual convolutions, the targets are alike.
                if model in CNNS or tool != "tensorrt":
                    yield Case(model, tool, True, compiled)
                if model in CNNS and tool != "nncf" and (not compiled or tool in OURS):
                    yield Case(model, tool, False, compiled)
    for compiled in (True, False):
        for tool in FOR_LLAMA:
            yield Case("llama", tool, False, compiled)
