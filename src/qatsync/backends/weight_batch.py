"""The weights of several layers, rounded by one launch and one node of autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qatsync import _torch_private as private
from qatsync.backends.opaque import kernels
from qatsync.formats import reference
from qatsync.formats.scaled import StoredScales, WeightFormat

Maybe = Tensor | None
PER_LAYER = 6  # tensors: the weight and bias, and the norm's mean, variance, gamma and beta
_PLAIN = {Tensor, nn.Parameter, type(None)}
_ALIGNMENT = 64  # elements; cuDNN's faster kernels need aligned weights


class Rounding(NamedTuple):
    """What a layer's rounding depends on, besides its six tensors."""

    format: WeightFormat
    eps: float | None  # of the norm that is folded in
    ratio: Maybe
    pinned: Maybe
    first_delta: int  # where its log-scale deltas start among all
    bias_rows: int  # if not 0, the folded bias comes as a matrix of so many equal rows


def takes(tensors: Sequence[Any], rounding: Rounding, device: torch.device) -> bool:
    """Whether the kernels can read a layer's tensors, which they do by their addresses."""
    weight, *vectors = tensors
    vectors = [v for v in (*vectors, rounding.ratio, rounding.pinned) if v is not None]
    return (
        type(weight) is nn.Parameter
        and (weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last))
        and weight.numel() > 0
        and all(type(v) in (Tensor, nn.Parameter) and v.is_contiguous() for v in vectors)
        and all(v.shape == weight.shape[:1] for v in vectors)
        and all(t.dtype == torch.float32 and t.device == device for t in (weight, *vectors))
        # A hook would be called with None if its layer turned out not to be used.
        and not any(map(private.tensor_hooks, (weight, *vectors)))
    )


def takes_deltas(deltas: Tensor, device: torch.device) -> bool:
    return type(deltas) is nn.Parameter and (deltas.dtype, deltas.device) == (torch.float32, device)


def signature(tensors: Sequence[Any]) -> list[Any]:
    """While this stays the same, so do ``takes`` and a ``Layout``."""
    kinds = list(map(type, tensors))
    if not _PLAIN.issuperset(kinds):
        return kinds
    present, weights = [t for t in tensors if t is not None], tensors[::PER_LAYER]
    layouts = [(w.shape, w.stride()) for w in weights if w is not None]
    hooks = any(map(private.tensor_hooks, present))
    return [kinds, _addresses(present), [t.dtype for t in present], layouts, hooks]


def _addresses(tensors: Sequence[Any]) -> list[int]:
    return [t.data_ptr() for t in tensors if t is not None]


class Layout:
    """The kernels' tables for some layers, and where their results lie in one flat tensor."""

    def __init__(self, tensors: Sequence[Any], roundings: Sequence[Rounding]) -> None:
        self.kernels = kernels("many_weights")
        self.signature, self.roundings = signature(tensors), roundings
        self.addresses = _addresses(tensors)
        self.channels = self.size = 0
        self.learns = any(rounding.ratio is not None for rounding in roundings)
        self.matrices: list[tuple[Any, ...]] = []  # for each layer, the arguments of as_strided
        self.vectors: list[list[tuple[Any, ...]]] = []  # three for a layer that folds
        self.shifts: list[tuple[Any, ...] | None] = []
        self.memory_formats = [
            torch.contiguous_format if weight.is_contiguous() else torch.channels_last
            for weight in tensors[::PER_LAYER]
        ]
        layers = zip(by_layer(tensors), roundings, strict=True)
        self.table = self.kernels.rows_of([self._add(*layer) for layer in layers])

    def _add(self, tensors: Sequence[Any], rounding: Rounding) -> list[int]:
        weight, channels = tensors[0], len(tensors[0])
        self.channels += channels
        matrix = self._reserve(weight.numel())
        vectors = 0 if rounding.eps is None else self._reserve(3 * channels)
        self.matrices.append((weight.shape, weight.stride(), matrix))
        starts = [] if rounding.eps is None else range(vectors, vectors + 3 * channels, channels)
        self.vectors.append([((channels,), (1,), start) for start in starts])
        rows = rounding.bias_rows
        shift = ((rows, channels), (0, 1), vectors) if rows else ((channels,), (1,), vectors)
        self.shifts.append(None if rounding.eps is None else shift)
        sources = rounding.ratio, rounding.pinned, *tensors
        return [
            *(self.channels, weight.numel() // channels, int(rounding.format.number.qmax)),
            self.kernels.float_bits(rounding.eps or 0.0),
            *(0 if source is None else source.data_ptr() for source in sources),
            *(matrix, vectors, rounding.first_delta, max(rows, 1)),
        ]

    def _reserve(self, elements: int) -> int:
        start = self.size
        self.size += -(-elements // _ALIGNMENT) * _ALIGNMENT
        return start


def by_layer(items: Sequence[Any], each: int = PER_LAYER) -> list[Sequence[Any]]:
    return [items[start : start + each] for start in range(0, len(items), each)]


class _RoundAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], deltas: Maybe, *tensors: Any) -> Any:
        layout, dtype, versions = settings
        flat = tensors[0].new_empty(layout.size, dtype=dtype)
        layout.kernels.forward(flat, layout.table, layout.channels)
        view, constants = flat.as_strided, []
        results: list[Any] = []
        learns = deltas is not None and deltas.requires_grad
        needs = by_layer(ctx.needs_input_grad[2:])
        for index, (weight, bias, _, _, gamma, beta) in enumerate(needs):
            shift = layout.shifts[index]
            results += view(*layout.matrices[index]), view(*shift) if shift else None
            if not (weight or gamma or (learns and layout.roundings[index].ratio is not None)):
                constants.append(results[-2])
            if shift and not (bias or gamma or beta):
                constants.append(results[-1])
        ctx.mark_non_differentiable(*constants)
        ctx.set_materialize_grads(False)
        # Separate backwards may each pass through some of the layers, and autograd would free what
        # is saved at the first. So backward reads its own list; saving only tells hooks of it.
        if private.top_saved_tensors_hooks() is not None:
            ctx.save_for_backward(*tensors)
            versions = None  # as in autograd: a CUDA graph's backward outlives many steps
        ctx.given = layout, deltas, tensors, versions
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Maybe) -> Any:
        layout, deltas, tensors, before = ctx.given
        pairs = by_layer(grads, 2)
        used = [grad is not None or shift is not None for grad, shift in pairs]
        if before is not None and (now := private.versions_or_zeros(tensors)) != before:
            _check_unchanged(layout, used, before, now)
        if torch.is_grad_enabled() or _addresses(tensors) != layout.addresses or not any(used):
            return None, *_by_reference(layout, deltas, tensors, pairs)
        flat, grad_deltas = _launch_backward(layout, deltas, tensors[0], pairs)
        view, results = flat.as_strided, []
        for (grad, _), matrix, vectors, is_used, needs in zip(
            pairs,
            layout.matrices,
            layout.vectors,
            used,
            by_layer(ctx.needs_input_grad[2:]),
            strict=True,
        ):
            results.append(view(*matrix) if needs[0] and grad is not None else None)
            if vectors and is_used:
                gamma, beta, bias = vectors
                results += view(*bias) if needs[1] else None, None, None
                results += view(*gamma) if needs[4] else None, view(*beta) if needs[5] else None
            else:
                results += [None] * (PER_LAYER - 1)
        return None, grad_deltas, *results


_round_all = private.bare_apply(_RoundAll)


def _launch_backward(
    layout: Layout, deltas: Maybe, like: Tensor, pairs: Sequence[Sequence[Any]]
) -> tuple[Tensor, Maybe]:
    dense = [
        (
            None if grad is None else grad.contiguous(memory_format=memory_format),
            None if shift is None else shift.contiguous(),
        )
        for (grad, shift), memory_format in zip(pairs, layout.memory_formats, strict=True)
    ]
    given = layout.kernels.rows_of([[0 if g is None else g.data_ptr() for g in p] for p in dense])
    flat = like.new_empty(layout.size)
    grad_deltas = None if deltas is None or not deltas.requires_grad else torch.zeros_like(deltas)
    any_grad = next(grad for pair in dense for grad in pair if grad is not None)
    layout.kernels.backward(flat, grad_deltas, any_grad, layout.table + given, layout.channels)
    return flat, grad_deltas


def _check_unchanged(layout: Layout, used: list[bool], before: list[int], now: list[int]) -> None:
    """As autograd does for what a backward reads. A plain rounding's reads nothing."""
    layers = zip(layout.roundings, used, by_layer(before), by_layer(now), strict=True)
    for (_, eps, ratio, pinned, *_), is_used, old, new in layers:
        if is_used and old != new and not (eps is None and ratio is None and pinned is None):
            raise RuntimeError(
                "qatsync: a weight or batch norm that is needed for gradient computation has been "
                "modified by an inplace operation, such as an optimizer's step, since its forward"
            )


def _by_reference(
    layout: Layout, deltas: Maybe, tensors: Sequence[Any], pairs: Sequence[Sequence[Any]]
) -> list[Maybe]:
    """In torch's ops, for gradient penalties and for weights that have moved in memory."""
    again = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        # Views, since layers may share a tensor, and each of its uses has a gradient.
        sources: list[Any] = [None if t is None else t.view_as(t) for t in (deltas, *tensors)]
        ends = [
            (result.to(grad.dtype).expand_as(grad), grad)
            for own, how, pair in zip(by_layer(sources[1:]), layout.roundings, pairs, strict=True)
            for result, grad in zip(_reference(own, how, sources[0]), pair, strict=True)
            if grad is not None
        ]
    wanted = [t for t in sources if t is not None and t.requires_grad]
    outputs, grads = [result for result, _ in ends], [grad for _, grad in ends]
    found = (
        torch.autograd.grad(outputs, wanted, grads, None, again, allow_unused=True) if ends else ()
    )
    by_id = dict(zip(map(id, wanted), found, strict=False))
    return [by_id.get(id(source)) for source in sources]


def _reference(tensors: Sequence[Any], rounding: Rounding, deltas: Any) -> tuple[Any, Any]:
    (weight, bias, *statistics), (fmt, eps, ratio, pinned, first, _) = tensors, rounding
    delta = None if ratio is None else deltas[first : first + len(ratio)]
    stored = None if ratio is None and pinned is None else StoredScales(ratio, delta, pinned)
    norm = None if eps is None else reference.Norm._make([*statistics, eps])
    return reference.layer_parameters(weight, bias, fmt, norm, stored)


def rounded(
    layout: Layout, dtype: torch.dtype, deltas: Maybe, tensors: Sequence[Maybe], versions: list[int]
) -> list[Sequence[Any]]:
    """Each layer's weight, and its folded bias or None. See ``reference.layer_parameters``."""
    return by_layer(_round_all((layout, dtype, versions), deltas, *tensors), 2)
