"""How far a model's outputs are from the right ones, with each judged on its own scale.

One norm over everything would hide a ruined logit beside box coordinates in pixels. So each output
is judged alone, and so is each set of its channels that are far smaller than the others. Channels
of like size are judged together: a class score that happens to be near zero is no small channel.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Outputs = Mapping[str, Tensor]  # the float tensors that one call returned, by their paths
# By output, axis and number of channels, since an axis of tokens may differ between batches.
Sums = dict[tuple[str, int | None, int], Tensor]

_UNLIKE = 8  # channels are of unlike size if one varies so many times as much as the other
_CHUNK = 2**18  # values at a time: a language model's logits may not fit in float64


class OutputError(NamedTuple):
    """The error of one part of the outputs, over the norm of its right values."""

    size: float = 0.0
    where: str = "the output"
    values: int = 0  # how many it was measured on
    tier: int = 0  # 0 for a whole output, 1 for its largest set of small channels, and so on


def output_error(actual: Sequence[Outputs], exact: Sequence[Outputs]) -> OutputError:
    """The error of the worst part, over all batches."""
    return max(errors_by_part(actual, exact), default=OutputError())


def errors_by_part(actual: Sequence[Outputs], exact: Sequence[Outputs]) -> list[OutputError]:
    return errors_in(sums_by_part(*pair) for pair in zip(actual, exact, strict=True))


@torch.no_grad()
def sums_by_part(actual: Outputs, exact: Outputs) -> Sums:
    """An output that is missing or of another shape, as a detector's may be, is wholly wrong."""
    return {
        (name, axis, part.shape[1]): part
        for name, tensor in exact.items()
        for axis, part in _sums(actual.get(name), tensor)
    }


def errors_in(batches: Iterable[Sums]) -> list[OutputError]:
    sums: Sums = {}
    for batch in batches:
        sums |= {key: sums[key] + part if key in sums else part for key, part in batch.items()}
    return [error for (name, axis, _), part in sums.items() for error in _errors(name, axis, part)]


def squared_total(parts: Sequence[OutputError]) -> float:
    """Of all parts but those that may be small by chance, as one class score of a thousand may."""
    whole = max((part.values for part in parts), default=0)
    return math.fsum(p.size**2 for p in parts if not p.tier or _is_telling(p.values, whole))


def _is_telling(values: float, whole: float) -> bool:
    return values >= min(64, whole / 50)


@torch.no_grad()
def weights_of_parts(exact: Tensor) -> Tensor:
    """On the CPU. An error times these has ``squared_total`` as its squared norm."""
    squares = torch.zeros((), dtype=torch.float64, device="cpu")
    for axis, (count, total, power, _) in _sums(exact, exact):
        if axis is None:
            squares = squares + (1 / power[0] if power > 0 else 0)
            continue
        own = torch.zeros_like(power)
        for _, channels in _small_channels(count, total, power):
            if _is_telling(count[channels].sum().item(), count.sum().item()):
                own[channels] += 1 / power[channels].sum()
        squares = squares + own.view(-1, *[1] * (exact.dim() - 1 - axis))
    return squares.sqrt()


def channel_axes(x: Tensor) -> list[int]:
    """Channels come second or last, and nothing says which."""
    return sorted({1, x.dim() - 1}) if x.dim() > 1 else []


def _sums(got: Tensor | None, wanted: Tensor) -> Iterator[tuple[int | None, Tensor]]:
    """The sums of the whole, and then of the channels on each axis."""
    if wanted.numel() == 0:
        return
    if got is None or got.shape != wanted.shape:
        got = torch.zeros_like(wanted)
    by_axis = {
        axis: _channel_sums(got.movedim(axis, 0), wanted.movedim(axis, 0))
        for axis in channel_axes(wanted)
    }
    parts = next(iter(by_axis.values())) if by_axis else _channel_sums(got[None], wanted[None])
    yield None, parts.sum(1, keepdim=True)
    yield from by_axis.items()


def _channel_sums(got: Tensor, wanted: Tensor) -> Tensor:
    """The count, sum, power and error power of each slice of the first axis."""
    sums, step = [], max(_CHUNK // wanted[0].numel(), 1)
    for y, x in zip(got.split(step), wanted.split(step), strict=True):
        # A masked score is infinite or the dtype's lowest value, and says nothing about the scale.
        counted = (x.abs() < torch.finfo(x.dtype).max / 2).cpu()
        x = x.cpu().double().where(counted, 0)  # not every device has float64
        error = (y.cpu().double().nan_to_num(0, 0, 0) - x).where(counted, 0)
        terms = ((x != 0).double(), x, x.square(), error.square())
        sums.append(torch.stack([term.reshape(len(x), -1).sum(1) for term in terms]))
    return torch.cat(sums, dim=1)


def _errors(name: str, axis: int | None, sums: Tensor) -> Iterator[OutputError]:
    output = f"the output {name!r}" if name else "the output"
    count, total, power, noise = sums
    if axis is None:
        if power > 0:
            yield OutputError(math.sqrt(noise / power), output, int(count))
        return
    for tier, channels in _small_channels(count, total, power):
        size = math.sqrt(noise[channels].sum() / power[channels].sum())
        first, more = channels[0].item(), len(channels) - 1
        which = f"channel {first}" + (f" and {more} more" if more else "")
        where = f"{which} on axis {axis} of {output}"
        yield OutputError(size, where, int(count[channels].sum()), tier)


def _small_channels(count: Tensor, total: Tensor, power: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Sets of channels of like size, but for the largest, each with its tier.

    Among many channels with few values each, some look small by chance, so the fewer values a
    channel has, the smaller it must be.
    """
    channels, n = len(count), count.clamp(min=1)
    spread = (power / n - (total / n).square()).clamp(min=0).sqrt()
    chance = (1000.0 * channels) ** (1 / (n - 1))
    yield from _tiers(spread, chance.clamp(min=_UNLIKE), power > 0)
    # Channels can also differ in their offsets, of which each has only one.
    yield from _tiers((power / n).sqrt(), torch.full_like(n, 32.0 * channels), power > 0)


def _tiers(sizes: Tensor, ratios: Tensor, left: Tensor) -> list[tuple[int, Tensor]]:
    """Tier 0 is within ``ratios`` of the largest, tier 1 of the largest that is left, and so on."""
    tiers = []
    while left.any():
        smaller = left & (sizes * ratios < sizes[left].max())
        tiers.append((left & ~smaller).nonzero().flatten())
        left = smaller
    return list(enumerate(tiers))[1:]
