"""Handing a graph with Q and DQ nodes to XNNPACK.

ExecuTorch's partitioner runs an op on integers wherever it lies between a DQ and a Q, whatever
their scales. Here it does so only if the kernel computes the right values for those scales. It also
does so for activation functions, which XNNPACK turns into tables.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from executorch.backends.transforms.remove_clone_ops import RemoveCloneOpsTransform
from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.utils.configs import (
    get_transform_passes,
    get_xnnpack_edge_compile_config,
)
from executorch.backends.xnnpack.utils.quant_utils import is_dequant, is_quant
from executorch.exir import EdgeProgramManager, to_edge_transform_and_lower
from executorch.exir.lowered_backend_module import get_lowered_submodules
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.infra.partitioner import Partition

from qatsync.exporters.executorch import editing, passes
from qatsync.exporters.executorch.layers import LAYER_KEY
from qatsync.exporters.executorch.runtime import Runtime

Grid = tuple[float, int]  # a scale and a zero point
Rule = Callable[[list[Grid], Grid], bool]


def _one_grid(inputs: list[Grid], output: Grid) -> bool:
    return set(inputs) == {output}


def _ratios_from(lowest: float) -> Rule:
    return lambda inputs, output: all(lowest <= scale / output[0] < 256 for scale, _ in inputs)


def _product_fits(inputs: list[Grid], output: Grid) -> bool:
    return 2**-16 <= math.prod(scale for scale, _ in inputs) / output[0] < 256


_MOVES = """
    _to_dim_order_copy.default cat.default clamp.default constant_pad_nd.default hardtanh.default
    max_pool2d.default permute_copy.default relu.default slice_copy.Tensor unsqueeze_copy.default
    view_copy.default
"""
_TABLES = "gelu.default hardswish.default sigmoid.default tanh.default"
_RULES: dict[str, Rule] = {
    **dict.fromkeys(_MOVES.split(), _one_grid),
    **dict.fromkeys(_TABLES.split(), lambda inputs, output: True),
    **dict.fromkeys(["add.Tensor", "sub.Tensor"], _ratios_from(2**-10)),
    "mean.dim": _ratios_from(2**-8),
    "mul.Tensor": _product_fits,
}
_ABSORB_A_CLAMP = ("add.Tensor", "mul.Tensor")


def _with_rule(stock: Any) -> Any:
    class Config(stock):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options)
            self.fused_acts = ["hardtanh.default"] if self.target_name in _ABSORB_A_CLAMP else []

        def supported_precision_types(self) -> list[ConfigPrecisionType]:
            return [ConfigPrecisionType.FP32, ConfigPrecisionType.STATIC_QUANT]

        def get_node_and_deps(self, node: Node, program: ExportedProgram) -> list[Node]:
            if _fits(node, _RULES[self.target_name], bool(self.fused_acts)):
                return super().get_node_and_deps(node, program)
            return [node]  # in float, between its DQ and Q

    return Config


def _fits(node: Node, rule: Rule, absorbs_clamp: bool) -> bool:
    readers = list(node.users)
    if absorbs_clamp and len(readers) == 1 and "hardtanh" in str(readers[0].target):
        readers = list(readers[0].users)
    inputs = node.all_input_nodes
    if len(readers) != 1 or not is_quant(readers[0]) or not all(map(is_dequant, inputs)):
        return False
    return rule([_grid(each) for each in inputs], _grid(readers[0]))


def _grid(node: Node) -> Grid:
    return editing.argument(node, 1), editing.argument(node, 2)


def _scales_by_sizes(node: Node) -> bool:
    """XNNPACK resizes by the ratio of the sizes, and torch by the factor that it was given."""
    sizes = zip(editing.shape(editing.operand(node))[2:], editing.shape(node)[2:], strict=True)
    factors, aligns_corners = editing.argument(node, 3), editing.argument(node, 2)
    ratios = [old and new and new / old for old, new in sizes]
    return aligns_corners or factors is None or list(factors) == ratios


# What the stock partitioner takes, though XNNPACK then fails on it or computes something else.
_CONDITIONS: dict[str, Callable[[Node], bool]] = {
    "max.dim": lambda node: False,
    "upsample_bilinear2d.vec": _scales_by_sizes,
}


def _with_condition(stock: Any) -> type:
    class Config(stock):
        def check_constraints(self, node: Node, program: ExportedProgram) -> bool:
            return super().check_constraints(node, program) and _CONDITIONS[self.target_name](node)

    return Config


class _Partitioner(XnnpackPartitioner):
    def generate_partitions(self, program: ExportedProgram) -> list[Partition]:
        """One for all that lies behind the same number of breaks in the delegate.

        The stock search tries each pair of ops against the whole graph, which takes minutes.
        """
        groups = self.get_matched_nodes_from_configs(program)
        group_of = {node: place for place, group in enumerate(groups) for node in group}
        stages: dict[Node | int, int] = defaultdict(int)  # by group, or by node outside any
        before = None
        while stages != before:
            before = stages.copy()
            for node in editing.calls(program.graph_module):
                own = group_of.get(node, node)
                for x in (x for x in node.all_input_nodes if x.op == "call_function"):
                    returns = node in group_of and x not in group_of
                    stages[own] = max(stages[own], stages[group_of.get(x, x)] + returns)
        nodes = defaultdict(list)
        for node in filter(group_of.__contains__, program.graph.nodes):
            nodes[stages[group_of[node]]].append(node)
        return [Partition(stage, nodes[stage]) for stage in sorted(nodes)]


def delegate(program: ExportedProgram) -> ExportedProgram:
    configs = [_with_rule(c) if c.target_name in _RULES else c for c in ALL_PARTITIONER_CONFIGS]
    configs = [_with_condition(c) if c.target_name in _CONDITIONS else c for c in configs]
    with passes.only_with_work():
        edge = to_edge_transform_and_lower(
            program,
            transform_passes=get_transform_passes([RemoveCloneOpsTransform(True, False)]),
            partitioner=[_Partitioner(configs)],
            compile_config=get_xnnpack_edge_compile_config(),
        ).exported_program()
    # Outside the delegate these would need kernels that an app does not link by default.
    for node in editing.calls(edge.graph_module):
        if is_quant(node) or is_dequant(node):
            readers = ", ".join(each.name for each in node.users)
            raise ValueError(f"XNNPACK does not take the quantized input of {readers}")
    return edge


def layers_in_order(edge: ExportedProgram) -> list[str | None]:
    """The name of each op that XNNPACK runs as a convolution or a linear layer."""
    parts = get_lowered_submodules(edge.graph_module)
    nodes = [node for _, part, _ in parts for node in part.original_module.graph.nodes]
    return [node.meta.get("custom", {}).get(LAYER_KEY) for node in nodes if _is_layer(node)]


def _is_layer(node: Node) -> bool:
    """A batch norm that follows no layer becomes a depthwise convolution."""
    name = getattr(node.target, "__name__", "")
    if "batch_norm" in name:
        return not _is_layer(editing.operand(node))
    return name.startswith(("aten.addmm.", "aten.convolution.", "aten.linear.", "aten.mm."))


def as_bytes(edge: ExportedProgram, constant_methods: dict[str, str]) -> bytes:
    manager = EdgeProgramManager(edge, constant_methods, get_xnnpack_edge_compile_config())
    program = manager.to_executorch()
    plans = program.executorch_program.execution_plan
    used = {f"{op.name}.{op.overload}".rstrip(".") for plan in plans for op in plan.operators}
    if missing := used - Runtime.get().operator_registry.operator_names:
        raise NotImplementedError(f"it has no kernel for {', '.join(sorted(missing))}")
    return program.buffer
