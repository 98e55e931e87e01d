"""Choosing a weight's scales and codes so that the layer's output changes least.

That error is ``E H E^T``, where ``E`` is the change of the weights and the Hessian ``H`` is the
mean of ``x^T x`` over the layer's inputs. Codes are chosen as in GPTQ (Frantar et al., 2022): one
input at a time, with each making up for the errors of those before it. Where it is known how
the outputs' errors add up, they too take turns.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor

from qatsync.algorithms.tuning.curvature import OutputHessian
from qatsync.algorithms.tuning.matrices import Layout
from qatsync.formats import reference
from qatsync.formats.numbers import NumberFormat
from qatsync.formats.scaled import StoredScales, WeightFormat

_NARROWING, _MOST_NARROWINGS = 0.94, 50
_WIDTHS = (1.0, 1.12, 0.89)
_SHARES_KEPT = (0.25, 0.4, 0.55, 0.7, 0.85, 1.0)
_COLUMNS_AT_A_TIME = 128
# The share of the outputs that is done after each turn. None make up for those of the last.
_TURNS = (0.5, 0.75, 0.9, 1.0)


class Feedback(NamedTuple):
    """How each input makes up for the errors of those before it."""

    order: Tensor
    pivots: Tensor
    shares: Tensor

    @classmethod
    def of(cls, hessian: Tensor) -> Self:
        # The strongest inputs go first, while there are most others to make up for them.
        order = hessian.diagonal(dim1=1, dim2=2).argsort(dim=-1, descending=True, stable=True)
        factor = _upper_factor(hessian, order)
        pivots = factor.diagonal(dim1=1, dim2=2)[..., None].clone()
        return cls(order, pivots, factor.mT / pivots)


def damped(hessian: Tensor, samples: float) -> Tensor:
    """The fewer samples there were for each input, the less their correlations can be trusted.

    Each input is damped by its own power, since an outlier's would drown all others.
    """
    hessian, share = hessian.clone(), 0.01 + 0.5 * hessian.shape[-1] / max(samples, 1)
    power = hessian.diagonal(dim1=1, dim2=2)
    power.copy_(floored(power * (1 + share)))
    return hessian


def floored(power: Tensor) -> Tensor:
    """An input that was always zero may not be on other data, so it gets a little power too."""
    middle = power.sort().values[..., power.shape[-1] // 2, None]
    usual = middle + 1e-3 * power.mean(-1, keepdim=True)
    return power + torch.where(usual > 0, 0.01 * usual, 1.0)


def best_scales(weight: Tensor, fmt: WeightFormat, importance: Tensor) -> Tensor:
    """The scales with the least squared error, weighted by ``importance``, in grouped form."""
    grouped, shared, _ = fmt.grouped(weight)
    importance = fmt.grouped(importance)[0]

    def tried(ratio: float) -> tuple[Tensor, Tensor]:
        codes, scales = reference.quantize_weight(
            weight, fmt, StoredScales(weight.new_tensor(ratio))
        )
        errors = codes.mul_(scales).sub_(grouped).square_().mul_(importance)
        return scales, errors.sum(shared, keepdim=True)

    best, least = tried(1.0)
    for step in range(1, _MOST_NARROWINGS):
        scales, errors = tried(_NARROWING**step)
        best, least = torch.where(errors < least, scales, best), torch.minimum(errors, least)
        # Clipping only grows from here. A scale for a whole channel is worth more patience.
        in_reach = (errors < 1.5 * least).float().mean()
        if in_reach <= (0.1 if fmt.group_size else 0.0):
            break
    return best


def reconstructed(
    weight: Tensor,
    fmt: WeightFormat,
    layout: Layout,
    hessian: Tensor,
    scales: Tensor,
    outputs: OutputHessian | None,
) -> tuple[Tensor, Tensor]:
    """The rounded weight, and its scales. ``scales`` are those to start from, in grouped form."""
    # Where few codes serve a whole channel, the best width shows only after rounding.
    by_channel = fmt.axis is not None and fmt.group_size is None and fmt.number.bits < 6
    widths = [fmt.representable(scales * width) for width in (_WIDTHS if by_channel else [1.0])]
    shape = fmt.grouped(weight)[0].shape
    steps = [layout.matrices(each.expand(shape).reshape(weight.shape)) for each in widths]
    rows, feedback = layout.matrices(weight), Feedback.of(hessian)
    rounded = rows.clone()
    best = rows.new_zeros((len(rows), 1, rows.shape[1]), dtype=torch.long)
    for turn, wanted in _in_turns(rows, rounded, outputs):
        own = torch.cat([each[:, turn] for each in steps], 1)
        tried, errors = with_feedback(wanted.repeat(1, len(widths), 1), own, feedback, fmt.number)
        best[..., turn] = least = errors.unflatten(1, (len(widths), -1)).argmin(1, keepdim=True)
        tried = tried.unflatten(1, (len(widths), -1))
        rounded[:, turn] = tried.take_along_dim(least[..., None], 1)[:, 0]
    if by_channel:
        scales = torch.stack(widths).take_along_dim(best.view(1, *scales.shape), 0)[0]
    return layout.weight(rounded), scales


def _in_turns(
    rows: Tensor, rounded: Tensor, outputs: OutputHessian | None
) -> Iterator[tuple[Tensor | slice, Tensor]]:
    """Sets of outputs, with the weights that best make up for those in ``rounded`` so far."""
    if outputs is None:
        yield slice(None), rows
        return
    diagonal, factor = (each.to(rows) for each in outputs)
    scaled = factor / diagonal[:, None]
    order = (diagonal + factor.square().sum(1)).argsort(descending=True, stable=True)
    ends = sorted({0, *(int(share * len(order)) for share in _TURNS)})
    for start, end in pairwise(ends):
        turn, rest = order[start:end], order[start:]
        # By Woodbury's identity, the system to solve is only as large as the factor's rank.
        system = factor[rest].T @ scaled[rest]
        system.diagonal().add_(1)
        change = scaled[turn] @ torch.linalg.solve(system, factor.T @ (rows - rounded)[0])
        yield turn, (rows[:, turn] + change).masked_fill_(rows[:, turn] == 0, 0)


def least_moved(
    weight: Tensor, rounded: Tensor, fmt: WeightFormat, scales: Tensor, dtype: torch.dtype
) -> Tensor:
    """Values of ``dtype`` that stay close to ``weight``, and yet round to ``rounded``."""
    stored = StoredScales(pinned=scales.flatten())

    def codes(values: Tensor) -> Tensor:
        return reference.quantize_weight(values, fmt, stored)[0].reshape(weight.shape)

    wanted, best = codes(rounded), rounded
    for share in _SHARES_KEPT:
        nearer = rounded.lerp(weight, share).to(dtype).to(weight.dtype)
        best = nearer.where(codes(nearer) == wanted, best)
    return best


def with_feedback(
    weights: Tensor, steps: Tensor, of_inputs: Feedback, number: NumberFormat
) -> tuple[Tensor, Tensor]:
    """Rounded ``(groups, outputs, inputs)`` matrices, and each output's error. Zeros stay zeros."""
    order, pivots, feedback = of_inputs
    weights, steps = (each.mT.take_along_dim(order[..., None], 1) for each in (weights, steps))
    divisors = steps.masked_fill(weights == 0, torch.inf)
    wanted, rounded, errors = weights.clone(), torch.empty_like(weights), torch.empty_like(weights)
    for start in range(0, weights.shape[1], _COLUMNS_AT_A_TIME):
        block = slice(start, start + _COLUMNS_AT_A_TIME)
        wanted[:, block] += feedback[:, block, :start] @ errors[:, :start]
        parts = (each[:, block] for each in (wanted, divisors, steps, weights, rounded, errors))
        columns = zip(*(each.split(1, dim=1) for each in parts), strict=True)
        for k, (value, divisor, step, weight, result, error) in enumerate(columns, start):
            value.baddbmm_(feedback[:, k : k + 1, start:k], errors[:, start:k])
            codes = number.round(value / divisor).clamp_(number.qmin, number.qmax)
            torch.sub(weight, torch.mul(codes, step, out=result), out=error)
    left = ((wanted - rounded) * pivots).square().sum(1)
    return rounded.take_along_dim(order.argsort(-1)[..., None], 1).mT, left


def _upper_factor(hessian: Tensor, order: Tensor) -> Tensor:
    """The upper triangular ``U`` with ``U U^T = H``, for the inputs in this order."""
    backwards = order.flip(-1)
    hessian = hessian.take_along_dim(backwards[..., None], 1).take_along_dim(backwards[:, None], 2)
    for _ in range(8):
        lower, failed = torch.linalg.cholesky_ex(hessian)
        if not failed.any():
            return lower.flip(1, 2)
        hessian.diagonal(dim1=1, dim2=2).mul_(1.5)  # rounding has made it indefinite
    return hessian.diagonal(dim1=1, dim2=2).flip(1).sqrt().diag_embed()
