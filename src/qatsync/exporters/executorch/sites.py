"""From activation markers to the Q and DQ nodes around each op that can run on integers.

The delegate takes an op as int8 only if each input comes straight from a DQ, and its output goes
straight to a Q. So markers are first copied through the ops that only move values, which is exact.
"""

import math
import operator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from qatsync.exporters.executorch import editing
from qatsync.exporters.executorch.constants import ACTIVATION
from qatsync.exporters.executorch.editing import Before, argument, operand
from qatsync.exporters.markers import ActivationMark, Marks

aten = torch.ops.aten

# Training has codes from 0 to 255. XNNPACK takes uint8 without a word, and reads it as int8.
_SHIFT = -128
_REARRANGING = (aten.cat.default, aten.permute.default, aten.reshape.default)
_MOVING = (*_REARRANGING, aten.constant_pad_nd.default, aten.max_pool2d.default, aten.slice.Tensor)
# These pick values from their first operand too, mostly outside the delegate.
_PICKING = """
    _unsafe_index amax amin clone expand flip gather index index_select max_pool2d_with_indices
    max_pool3d_with_indices pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d repeat
    replication_pad1d replication_pad2d select split_with_sizes squeeze unsqueeze
    upsample_nearest2d view
"""
_KEEPING = {*_MOVING, operator.getitem} | {
    getattr(packet, name)
    for packet in (getattr(aten, each) for each in _PICKING.split())
    for name in packet.overloads()
}


class Sites:
    def __init__(self, module: GraphModule, marks: Marks) -> None:
        self._module, self._marks = module, marks

    def mark(self, node: Any) -> ActivationMark | None:
        """The site whose grid ``node`` is on, if it is a marker."""
        is_marker = isinstance(node, Node) and node.target == ACTIVATION
        return self._marks.items[argument(node, 1)] if is_marker else None

    def spread(self) -> None:
        self._merge_repeats()
        for node in editing.calls(self._module, *_MOVING):
            self._carry_through(node)
        for marker in editing.calls(self._module, ACTIVATION):
            self._move_up(marker)
        self._merge_repeats()

    def mark_again(self, layer: Node, position: int) -> None:
        """If that operand is still on a site's grid, after ops that ran in float."""
        x = operand(layer, position)
        if self.mark(x) is None and (mark := self._origin(x)) is not None:
            layer.update_arg(position, self._add_marker(layer, x, replace(mark, clamp=None)))

    def _origin(self, node: Node) -> ActivationMark | None:
        if node.target not in _KEEPING or _pads_with_a_value(node):
            return self.mark(node)
        marks = [self._origin(x) for x in _data(node)]
        return marks[0] if len(set(map(_grid, marks))) == 1 else None

    def _add_marker(self, before: Node, x: Node, mark: ActivationMark) -> Node:
        return Before(before).call(ACTIVATION, x, self._marks.index(mark))

    def _merge_repeats(self) -> None:
        """Each reader of a site leaves a marker, and a marker may get values that are rounded."""
        first: dict[tuple[Node, object], Node] = {}
        for marker in editing.calls(self._module, ACTIVATION):
            x, mark = operand(marker), self.mark(marker)
            assert mark is not None
            if mark.code_limits() == (0, 255) and _grid(self.mark(x)) == _grid(mark):
                editing.replace(marker, x)
            elif first.setdefault((x, (_grid(mark), mark.code_limits())), marker) is not marker:
                editing.replace(marker, first[x, (_grid(mark), mark.code_limits())])

    def _carry_through(self, node: Node) -> None:
        marks = [self.mark(x) for x in _data(node)]
        if marks[0] is None or len(set(map(_grid, marks))) > 1:
            return
        if _pads_with_a_value(node):
            return
        readers = list(node.users)
        marker = self._add_marker(node.next, node, replace(marks[0], clamp=None))
        for reader in readers:
            reader.replace_input_with(node, marker)

    def _move_up(self, marker: Node) -> None:
        """Towards the op that makes the values, which can then round and clamp them for free."""
        x, mark = operand(marker), self.mark(marker)
        assert mark is not None
        if len(x.users) > 1:
            return
        if (ends := _clamp_of(x)) is not None and ends[0] <= 0 <= ends[1]:
            low, high = mark.clamp or ends
            both = replace(mark, clamp=(max(low, ends[0]), min(high, ends[1])))
            marker.args = operand(x), self._marks.index(both)
            self._module.graph.erase_node(x)
            self._move_up(marker)
        elif x.target in _REARRANGING and all(self._is_float(each) for each in _data(x)):
            earlier = [self._add_marker(x, each, mark) for each in _data(x)]
            x.update_arg(0, earlier if x.target == aten.cat.default else earlier[0])
            marker.update_arg(1, self._marks.index(replace(mark, clamp=None)))
            for each in earlier:
                self._move_up(each)

    def _is_float(self, node: Node) -> bool:
        """A concatenation may promote its inputs, and leaves out empty ones."""
        return node.meta["val"].dtype == torch.float32 and 0 not in editing.shape(node)

    def lower(self) -> None:
        for marker in editing.calls(self._module, ACTIVATION):
            mark = self.mark(marker)
            assert mark is not None
            _lower_marker(marker, mark)


def _grid(mark: ActivationMark | None) -> tuple[float, int] | None:
    return None if mark is None else (mark.scale, mark.zero_point)


def _data(node: Node) -> list[Node]:
    return list(argument(node, 0)) if node.target == aten.cat.default else [operand(node)]


def _pads_with_a_value(node: Node) -> bool:
    return node.target == aten.constant_pad_nd.default and argument(node, 2, 0) != 0


def _clamp_of(node: Node) -> tuple[float, float] | None:
    if node.target == aten.hardtanh.default:
        return argument(node, 1, -1.0), argument(node, 2, 1.0)
    return (0.0, math.inf) if node.target == aten.relu.default else None


def _lower_marker(marker: Node, mark: ActivationMark) -> None:
    ops, add, x = torch.ops.quantized_decomposed, Before(marker), operand(marker)
    # Narrower limits on a Q would be ignored, so they are a clamp that the kernel before absorbs.
    grid = mark.scale, mark.zero_point + _SHIFT, -128, 127, torch.int8
    if (limits := mark.code_limits()) != (0, 255):
        ends = [(code - mark.zero_point) * mark.scale for code in limits]
        x = add.call(aten.hardtanh.default, x, *ends)
    codes = add.call(ops.quantize_per_tensor.default, x, *grid)

    def feed(reader: Node) -> None:
        """With a DQ for each use: a shared one would be int8 for one reader, and so for all."""

        def own(node: Node) -> Node:
            dequantize = ops.dequantize_per_tensor.default
            return Before(reader).call(dequantize, codes, *grid) if node is marker else node

        reader.args, reader.kwargs = map_arg((reader.args, reader.kwargs), own)

    for reader in list(marker.users):
        feed(reader)
    marker.graph.erase_node(marker)
