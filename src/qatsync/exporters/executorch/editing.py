"""Small tools for editing a graph of ATen ops."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg


def calls(module: GraphModule, *targets: Any) -> list[Node]:
    """The nodes that call one of these ops, or any, in order."""
    found = (node for node in module.graph.nodes if node.op == "call_function")
    return [node for node in found if not targets or node.target in targets]


def operand(node: Node, position: int = 0) -> Node:
    found = node.args[position]
    assert isinstance(found, Node)
    return found


def argument(node: Node, position: int, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else default


def shape(node: Node) -> list[int | None]:
    """With None for a size that may vary."""
    return [size if isinstance(size, int) else None for size in node.meta["val"].shape]


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


class Before:
    """Adds nodes in front of one."""

    def __init__(self, anchor: Node) -> None:
        self.anchor, self.graph = anchor, anchor.graph

    def call(self, target: Any, *args: Any) -> Node:
        """A node whose shape later steps can read, unless it takes a new constant."""
        with self.graph.inserting_before(self.anchor):
            node = self.graph.call_function(target, args)
        if all("val" in each.meta for each in node.all_input_nodes):
            node.meta["val"] = target(*map_arg(args, lambda each: each.meta["val"]))
        return node

    def constant(self, tensor: Tensor) -> Node:
        """A copy for one reader, since the delegate converts a constant for its first reader."""
        module = self.graph.owning_module
        assert module is not None
        with self.graph.inserting_before(self.anchor):
            node = self.graph.create_node("get_attr", "constant", name="constant")
        node.target = f"{node.name}_value"
        module.register_buffer(node.target, tensor.clone(memory_format=torch.contiguous_format))
        return node
