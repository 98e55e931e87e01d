"""Skipping those of XNNPACK's passes that have nothing to do.

Each one traces its graph anew even then, for each part of the delegate. That was most of an export.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from executorch.backends.xnnpack import xnnpack_preprocess
from torch.export import ExportedProgram

from qatsync.exporters.executorch import editing

_STOCK = xnnpack_preprocess.XNNPACKPassManager
# A pass changes nothing unless the name of some op has one of these words. Others always run.
_ACTS_ON = {
    "ConvertToLinearPass": ("mm.",),
    "ConvertToSDPAPass": ("bmm.",),
    "ConvertToUpsampleBilinear2d": ("index.",),
    "DecomposeBatchNorm": ("batch_norm",),
    "DecomposeConcatenate": ("cat.",),
    "DimOrderOpsRevertPass": ("dim_order",),
    "FuseActivationPass": ("clamp", "hardtanh", "relu"),
    "FuseBatchNormPass": ("batch_norm",),
    "PReLUReshapePass": ("prelu",),
    "PropagateCustomMetaPass": (),  # for weights in a file of their own
    "RemoveGetItemPass": ("getitem",),
    "RemoveRedundantCopyPass": ("_to_copy",),
}


def _has_work(name: str, program: ExportedProgram) -> bool:
    nodes = editing.calls(program.graph_module)
    if name == "Conv1dUnsqueezePass":
        return any("convolution" in str(n.target) and len(editing.shape(n)) == 3 for n in nodes)
    if name == "ConstPropPass":  # to which a placeholder is no constant
        has_attributes = any(node.op == "get_attr" for node in program.graph.nodes)
        return has_attributes or not all(node.all_input_nodes for node in nodes)
    ops = " ".join({getattr(node.target, "__name__", "") for node in nodes})
    return name not in _ACTS_ON or any(word in ops for word in _ACTS_ON[name])


class _Manager(_STOCK):  # type: ignore[misc, valid-type]
    def transform(self) -> ExportedProgram:
        program = self.exported_program
        for each in self.passes:
            if _has_work(each.__name__, program):
                program = _STOCK(program, [each]).transform()
        return program


@contextmanager
def only_with_work() -> Iterator[None]:
    """The backend takes no list of passes, so this replaces its manager."""
    xnnpack_preprocess.XNNPACKPassManager = _Manager
    try:
        yield
    finally:
        xnnpack_preprocess.XNNPACKPassManager = _STOCK
