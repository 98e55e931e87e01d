"""Counting a file's quantized weights against the plan.

Comparing outputs cannot find a layer that escapes its quantizer, since it does so in the model too.
"""

from collections.abc import Collection, Iterator

import onnx_ir as ir
from torch import Tensor, nn

from qatsync.exporters.markers import Marks, WeightMark
from qatsync.exporters.onnx import editing
from qatsync.exporters.onnx.marker_nodes import WEIGHT
from qatsync.ops.sites import WeightSite
from qatsync.runtime.notices import CALL_REFRESH, some
from qatsync.runtime.state import Root, roots

_LAYERS = ("Conv", "ConvTranspose", "Einsum", "Gather", "Gemm", "GRU", "LSTM", "MatMul", "RNN")


def float_weights(model: ir.Model) -> set[int]:
    """The addresses of the tensors that reach a layer with no marker. Folding would hide them."""
    made_of: dict[ir.Value | None, frozenset[int]] = {None: frozenset()}
    for value in model.graph.initializers.values():
        tensor = None if value.const_value is None else value.const_value.raw
        made_of[value] = frozenset([tensor.data_ptr()] if isinstance(tensor, Tensor) else [])
    found: set[int] = set()
    for node in editing.nodes(model):
        inputs = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
        constants = [made_of[value] for value in inputs if value in made_of]
        if node.op_type in (WEIGHT, "Shape"):
            made_of.update(dict.fromkeys(node.outputs, frozenset()))
        elif len(constants) == len(inputs):
            made_of.update(dict.fromkeys(node.outputs, frozenset().union(*constants)))
        elif node.op_type in _LAYERS:
            found.update(*constants)
    return found


def notes(model: nn.Module, marks: Marks, in_float: Collection[int]) -> Iterator[str]:
    """A layer that the call does not reach, such as a head for training, is not missed."""
    marked = {(mark.model, mark.name) for mark in marks.items if isinstance(mark, WeightMark)}
    for root in roots(model):
        sites = [site for site in root._qatsync.plan.weights if all(site.shape)]
        absent = [site for site in sites if (id(root), site.name) not in marked]
        is_bypassed = root is model and len(absent) == len(sites) and in_float
        missed = absent if is_bypassed else _feeding(root, absent, in_float)
        if missed and root._qatsync.quantizer is not None:
            yield (
                f"the file has {len(sites) - len(absent)} of the {len(sites)} quantized weights "
                f"that prepare planned, and runs {some([site.name for site in missed])} in float. "
                "The model does too: it reads the weight without calling its module, or a forward "
                f"was replaced and not wrapped. {CALL_REFRESH}"
            )


def _feeding(root: Root, sites: list[WeightSite], in_float: Collection[int]) -> list[WeightSite]:
    parameters = root.named_parameters(remove_duplicate=False)
    names = {name for name, parameter in parameters if parameter.data_ptr() in in_float}
    return [site for site in sites if any(each.parameters & names for each in site.sources)]
