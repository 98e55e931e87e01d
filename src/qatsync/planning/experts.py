"""What a recipe with ``experts`` means: stacks are quantized, and routers are not."""

from collections.abc import Mapping
from dataclasses import replace

from qatsync.capture.graph import Graph, Key, module_of
from qatsync.formats.recipe import Recipe
from qatsync.ops.experts import EXPERTS

ROUTER = "it is a router, where a small error picks another expert"
NOT_ASKED = "it is a stack of experts, which 'w4a16', 'w8a8' and Recipe(experts=True) quantize"


def with_experts(
    graph: Graph, asked: Mapping[Key, Recipe | None]
) -> tuple[dict[Key, Recipe | None], dict[Key, str]]:
    """The recipe of each op, and the reason for those that now stay in float."""
    routers = _routers(graph)
    reasons = {
        key: ROUTER
        for key, node in graph.nodes.items()
        if node.op.is_layer and module_of(key.path) in routers
    }
    stacks = {k: own and replace(own, experts=True) for k, own in asked.items() if is_stack(k)}
    return {**asked, **stacks, **dict.fromkeys(reasons)}, reasons


def is_stack(key: Key) -> bool:
    return key.kind == EXPERTS.kind


def _routers(graph: Graph) -> set[str]:
    """All that is in a module named like ``gate`` or ``router``, beside experts."""
    stacks = {module_of(key.path) for key in graph.nodes if is_stack(key)}
    named = {name for name in graph.modules if name.rpartition(".")[2] == "experts"}
    blocks = stacks | {name.rpartition(".")[0] for name in stacks | named}
    found: set[str] = set()
    for name in graph.modules:  # parents come first
        parent, _, leaf = name.rpartition(".")
        if parent in found or (parent in blocks and (leaf.endswith("gate") or "router" in leaf)):
            found.add(name)
    return found - stacks
