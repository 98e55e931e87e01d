"""Ops that XNNPACK lacks or gets wrong, spelled with those that it has.

Each op that stays outside the delegate splits it in two, with a change of layout on both sides.
"""

import itertools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch.fx import GraphModule, Node

from qatsync.exporters.executorch import editing
from qatsync.exporters.executorch.editing import Before, argument, operand, shape

aten = torch.ops.aten

_LARGEST_RANK = 6  # of a tensor in XNNPACK


def respell(module: GraphModule) -> None:
    for node in editing.calls(module, aten._assert_tensor_metadata.default):
        module.graph.erase_node(node)
    for node in editing.calls(module, *_SPELLINGS):
        new = _SPELLINGS[node.target](Before(node), node)
        if new is not None:
            editing.replace(node, new)
    module.graph.eliminate_dead_code()


def _is_like(a: Node, b: Node) -> bool:
    one, other = a.meta["val"], b.meta["val"]
    return one.dtype == other.dtype and str(one.shape) == str(other.shape)


def _unless_it_changes(add: Before, node: Node) -> Node | None:
    return operand(node) if _is_like(operand(node), node) else None


def _copy(add: Before, node: Node) -> Node | None:
    """What is left of a write in place."""
    return operand(node, 1) if _is_like(operand(node, 1), node) else None


def _reshaped(add: Before, x: Node, sizes: Sequence[int | None]) -> Node:
    """XNNPACK infers one size, and takes no other that varies."""
    return add.call(aten.reshape.default, x, [-1 if size is None else size for size in sizes])


def _is_plain(node: Node) -> bool:
    return shape(node).count(None) <= 1 and 0 not in shape(node)


def _reshape(add: Before, node: Node) -> Node | None:
    if _is_like(operand(node), node):
        return operand(node)
    if _is_plain(node):
        return _reshaped(add, operand(node), shape(node))
    # Without the copies that were dropped, a view may not fit the strides.
    return add.call(aten.reshape.default, *node.args) if node.target == aten.view.default else None


def _part(add: Before, node: Node) -> Node | None:
    """One result of a split, as a slice."""
    split, index = operand(node), argument(node, 1)
    if split.target != aten.split_with_sizes.default:
        return None
    sizes = argument(split, 1)
    if not all(isinstance(size, int) for size in sizes):
        return None
    ends = [0, *itertools.accumulate(sizes)][index : index + 2]
    dim = argument(split, 2, 0) % len(shape(node))
    return add.call(aten.slice.Tensor, operand(split), dim, *ends)


def _select(add: Before, node: Node) -> Node | None:
    x, index = operand(node), argument(node, 2)
    if None in shape(x) or not isinstance(index, int):
        return None
    dim = argument(node, 1) % len(shape(x))
    start = index % x.meta["val"].shape[dim]
    return _reshaped(add, add.call(aten.slice.Tensor, x, dim, start, start + 1), shape(node))


def _conv1d(add: Before, node: Node) -> Node | None:
    """Over one row of an image. The delegate's own rewriting mixes up float and int8."""
    x, weight, bias, stride, padding, dilation, transposed, extra, groups = cast(Any, node.args)
    if len(shape(node)) != 3 or not (_is_plain(x) and _is_plain(node)):
        return None
    image = _reshaped(add, x, [*shape(x)[:2], 1, shape(x)[2]])
    kernel = add.call(aten.unsqueeze.default, weight, 2)
    options = [1, *stride], [0, *padding], [1, *dilation], transposed, [0, *extra], groups
    return _reshaped(add, add.call(node.target, image, kernel, bias, *options), shape(node))


def _pool(add: Before, node: Node) -> Node | None:
    """On a batch of one. The partitioner takes an image without that axis, and then fails."""
    x = operand(node)
    if len(shape(x)) != 3 or not (_is_plain(x) and _is_plain(node)):
        return None
    y = add.call(node.target, _reshaped(add, x, [1, *shape(x)]), *node.args[1:])
    return _reshaped(add, y, shape(node))


def _mean(add: Before, node: Node) -> Node | None:
    """XNNPACK has only the mean of each channel of an image, with its axes kept."""
    x, rank = operand(node), len(shape(operand(node)))
    dims = sorted(dim % max(rank, 1) for dim in argument(node, 1) or ())
    is_global = rank in (3, 4) and dims == list(range(2, rank)) and not node.kwargs.get("dtype")
    if not (is_global and _is_plain(x)) or len(shape(node)) == 4:
        return None
    image = x if rank == 4 else _reshaped(add, x, [*shape(x)[:2], 1, shape(x)[2]])
    return _reshaped(add, add.call(aten.mean.dim, image, [2, 3], True), shape(node))


def _pad(add: Before, node: Node) -> Node | None:
    """Negative padding crops, which no kernel does."""
    x, amounts = operand(node), argument(node, 1)
    if not all(isinstance(each, int) for each in amounts) or min(amounts, default=0) >= 0:
        return None
    if max(amounts) > 0:
        x = add.call(node.target, x, [max(each, 0) for each in amounts], *node.args[2:])
    for back, (start, end) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        if min(start, end) < 0:
            dim = len(shape(x)) - 1 - back
            x = add.call(aten.slice.Tensor, x, dim, max(-start, 0), end if end < 0 else sys.maxsize)
    return x


def _renormalized(add: Before, node: Node) -> Node | None:
    """An embedding's ``max_norm`` acts on the rows that it reads, so it can act on all ahead."""
    table, ids, *norm = node.args
    if not all(u.target == aten.embedding.default and u.args[1] is ids for u in node.users):
        return None
    rows = add.call(aten.arange.default, shape(node)[0])
    rows.meta.pop("val")  # it has real values, unlike the table's
    whole = add.call(node.target, table, rows, *norm)
    whole.meta["val"] = node.meta["val"]
    return whole


def _addmm(add: Before, node: Node) -> Node | None:
    """The delegate ignores the factors, and reads any bias as one value for each column."""
    bias, beta, alpha = operand(node), node.kwargs.get("beta", 1), node.kwargs.get("alpha", 1)
    if (beta, alpha) == (1, 1) and shape(bias) in (shape(node)[1:], [1, shape(node)[1]]):
        return None
    product = add.call(aten.mm.default, *node.args[1:])
    terms = ((product, alpha), (bias, beta))
    return add.call(aten.add.Tensor, *(add.call(aten.mul.Tensor, *each) for each in terms))


def _softmax(add: Before, node: Node) -> Node | None:
    """Over the rows of a matrix. After a convolution, the delegate would take the wrong axis."""
    x, rank = operand(node), len(shape(node))
    if not 2 < rank <= _LARGEST_RANK or not _is_plain(x):
        return None
    dim = argument(node, 1) % rank
    order = [*(axis for axis in range(rank) if axis != dim), dim]
    if (length := shape(x)[dim]) is None or (dim == rank - 1 and rank != 4):
        return None
    moved = x if dim == rank - 1 else add.call(aten.permute.default, x, order)
    rows = add.call(aten._softmax.default, _reshaped(add, moved, [None, length]), -1, False)
    y = _reshaped(add, rows, shape(moved))
    back = [order.index(axis) for axis in range(rank)]
    return y if dim == rank - 1 else add.call(aten.permute.default, y, back)


def _safe_softmax(add: Before, node: Node) -> Node | None:
    """Attention's guard for rows that are all masked takes longer than all of its layers."""
    scores = operand(node)
    while scores.target == aten.reshape.default:
        scores = operand(scores)
    if scores.target not in (aten.bmm.default, aten.matmul.default) or argument(node, 2):
        return None  # a mask may have been added
    plain = add.call(aten._softmax.default, *node.args[:2], False)
    return _softmax(add, plain) or plain


def _times_a_number(add: Before, node: Node) -> Node | None:
    is_plain = _is_like(operand(node), node) and isinstance(argument(node, 1), float)
    return add.call(aten.mul.Tensor, *node.args) if is_plain else None


def _upsample_nearest(add: Before, node: Node) -> Node | None:
    """By whole factors: each pixel's channels are repeated, and then each row."""
    x = operand(node)
    batch, channels, height, width = shape(node)
    old_height, old_width = shape(x)[2:]
    if not (channels and height and width and old_height and old_width):
        return None
    factors = [height / old_height, width / old_width]
    if height % old_height or width % old_width or (argument(node, 2) or factors) != factors:
        return None
    for count, dim in (width // old_width, 1), (height // old_height, 3):
        x = add.call(aten.cat.default, [x] * count, dim) if count > 1 else x
    x = add.call(aten.permute.default, x, [0, 2, 3, 1])
    x = _reshaped(add, x, [batch, height, width, channels])
    return add.call(aten.permute.default, x, [0, 3, 1, 2])


_SPELLINGS: dict[Any, Callable[[Before, Node], Node | None]] = {
    aten._safe_softmax.default: _safe_softmax,
    aten._softmax.default: _softmax,
    aten._to_copy.default: _unless_it_changes,
    aten.addmm.default: _addmm,
    aten.alias.default: _unless_it_changes,
    aten.avg_pool2d.default: _pool,
    aten.clone.default: _unless_it_changes,
    aten.constant_pad_nd.default: _pad,
    aten.convolution.default: _conv1d,
    aten.copy.default: _copy,
    aten.embedding_renorm.default: _renormalized,
    aten.expand.default: _unless_it_changes,
    aten.max_pool2d.default: _pool,
    aten.mean.dim: _mean,
    aten.mul.Scalar: _times_a_number,
    aten.select.int: _select,
    aten.slice.Tensor: _unless_it_changes,
    aten.squeeze.dim: _reshape,
    aten.squeeze.dims: _reshape,
    aten.unsqueeze.default: _reshape,
    aten.upsample_nearest2d.vec: _upsample_nearest,
    aten.view.default: _reshape,
    operator.getitem: _part,
}
