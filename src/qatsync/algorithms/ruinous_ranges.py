"""Finding the few ranges that ruin a model, in a run or two if there are none.

A large error in the output is no proof by itself: a healthy classifier has one on a borderline
sample, and a 4-bit model has one everywhere. So a range must both lose much of its own tensor,
which one run shows for all of them, and spoil the output when nothing else is quantized.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qatsync.algorithms.output_error import OutputError, channel_axes, errors_by_part
from qatsync.algorithms.trials import Call, Only, Trials, culprits
from qatsync.formats import reference
from qatsync.formats.integer import Integer
from qatsync.formats.scaled import ActivationFormat
from qatsync.ops.sites import ActivationSite, WeightSite
from qatsync.runtime.quantizer import Context
from qatsync.runtime.state import Root

# Errors in a site's own tensor. From the first on it is a suspect, and from the second, wiped out.
_SUSPECT, _WIPED_OUT = 0.15, 0.9
# Errors in the output: that of a ruined model, and that of a site which is worth an override.
_RUINED, _HARMFUL = 0.15, 0.03
_FEW_VALUES = 16
_MOST_RUNS = 80  # of the search, which in an untrained model would find every site to blame
_VALUES_PER_CHANNEL = 64

UNLIKE_CHANNELS = "channels of unlike size share it"
OUTLIERS = "outliers stretch it, so the other values get too few steps"
CLIPPED = "it cuts off large values that matter"


class Damage(NamedTuple):
    """What a range does to its own tensor."""

    error: float
    cause: str
    wiped_out: bool = False  # next to nothing is left of a good part of it


class Ruin(NamedTuple):
    sites: list[str]  # worst first
    cause: str  # of the first
    error: OutputError  # with only these quantized


def find_ruin(model: nn.Module, root: Root, call: Call, real_data: bool) -> Ruin | None:
    """Look at ``root`` while ``model``, which is or holds it, runs ``call``.

    Args:
        real_data: False if the call may be made up, as an example for export often is.
    """
    trials = Trials(model, root, [call], survey := _Probe((), real_data))
    suspects = survey.suspects()

    @functools.cache
    def error(names: tuple[str, ...]) -> OutputError:
        return trials.error(_Probe(names, real_data))

    def effect(names: tuple[str, ...]) -> float:
        return error(names).size

    def effect_if_affordable(names: tuple[str, ...]) -> float:
        tried.add(names)
        return effect(names) if len(tried) <= _MOST_RUNS else 0.0

    tried: set[tuple[str, ...]] = set()
    if not suspects:
        return None
    values = error(suspects).values
    # The fewer values an error was measured on, the larger it can be by chance.
    ruined = min(_RUINED + max(values, 1) ** -0.5, 0.5)
    if effect(suspects) < ruined:
        return None
    worst = culprits(suspects, effect_if_affordable, ruined / 2)
    if values < _FEW_VALUES and not error(suspects).tier:  # it may be a borderline sample
        worst = [name for name in worst if survey.damage[name].wiped_out]
    if not worst:
        return None
    harmful = culprits(suspects, effect_if_affordable, _HARMFUL)
    sites = sorted({*worst, *harmful}, key=lambda name: (-effect((name,)), name))
    return Ruin(sites, survey.damage[sites[0]].cause, error(tuple(sorted(sites))))


class _Probe(Only):
    """Rounds the named sites. With none named, it notes what rounding would do to each.

    Fewer than 8 bits lose much at any site, and training is there to win it back. So such a range
    is tried with 8, and is to blame only if those would not be enough.
    """

    def __init__(self, names: tuple[str, ...], real_data: bool) -> None:
        super().__init__(names)
        self.real_data = real_data
        self.damage: dict[str, Damage] = {}
        self.fills_range: dict[str, bool] = {}

    def suspects(self) -> tuple[str, ...]:
        """Worst first. A made-up input that is far too small shows nothing by being lost."""
        like_data = self.real_data or next(iter(self.fills_range.values()), True)
        return tuple(
            name
            for name in sorted(self.damage, key=lambda name: -self.damage[name].error)
            if self.damage[name].error >= _SUSPECT and (like_data or self.fills_range.get(name))
        )

    def rounded(self, context: Context, site: ActivationSite, x: Tensor) -> Tensor:
        span, fmt = context.root.qatsync_ranges[site.row].to(x.device), site.format
        if fmt.number.bits < 8:
            fmt = ActivationFormat(Integer.of(8, signed=fmt.symmetric))
        y = reference.fake_quantize(x, span, fmt)
        return y if self._clips(site) else y.where((x >= span[0]) & (x <= span[1]), x)

    def _clips(self, site: ActivationSite) -> bool:
        """Made-up data may lie anywhere, and a range for few bits is meant to cut values off."""
        return self.real_data and site.format.number.bits >= 8

    def see(self, context: Context, site: ActivationSite, x: Tensor) -> None:
        if self.names or site.format.dynamic_dims or x.is_nested or x.numel() == 0:
            return
        x = x.clamp(*site.limits) if any(map(math.isfinite, site.limits)) else x
        reach = reference.extremes(x).max().item()
        covered = context.root.qatsync_ranges[site.row].abs().max().item()
        self.fills_range.setdefault(site.name, reach >= covered / 8)
        if self._clips(site) and reach > 1.5 * covered:  # a sample would miss the rare values
            self._note(site.name, Damage(1 - covered / reach, CLIPPED))
        x = x if x.dim() > 1 else x.reshape(-1, 1)
        for axis in channel_axes(x):
            sample = _sample(x, axis)
            rounded = self.rounded(context, site, sample)
            self._note(site.name, _damage_to_channels(rounded, sample))
            self._note(site.name, _damage_to_most(rounded, sample))

    def see_weight(self, context: Context, site: WeightSite, weight: Tensor) -> None:
        fmt = site.format
        if not self.names and fmt.axis is None and fmt.number.bits >= 8 and weight.numel():
            rounded = reference.fake_quantize_weight(weight, fmt)
            self.fills_range[site.name] = True
            self._note(
                site.name, _damage_to_channels(*(w.flatten(1)[None] for w in (rounded, weight)))
            )

    def _note(self, name: str, damage: Damage) -> None:
        known = self.damage.get(name, damage)
        wiped_out = known.wiped_out or damage.wiped_out
        self.damage[name] = max(known, damage)._replace(wiped_out=wiped_out)


def _sample(x: Tensor, axis: int) -> Tensor:
    """Some values of each channel, as the columns of a matrix on the CPU."""
    x = x.detach().movedim(axis, -1)
    if (rows := x.numel() // x.shape[-1]) > _VALUES_PER_CHANNEL:
        generator = torch.Generator().manual_seed(0)
        chosen = torch.randint(rows, (_VALUES_PER_CHANNEL,), generator=generator, device="cpu")
        x = x[torch.unravel_index(chosen, x.shape[:-1])]
    return reference.widened(x.reshape(-1, x.shape[-1]).cpu()).nan_to_num(0, 0, 0)


def _damage_to_channels(rounded: Tensor, x: Tensor) -> Damage:
    """Tiers after the first are left out: healthy layers have channels that are all but dead."""
    parts = errors_by_part([{"": rounded}], [{"": x}])
    worst = max((part for part in parts if part.tier == 1), default=OutputError())
    share = worst.values / max(int(x.count_nonzero()), 1)
    # One lost channel among a hundred is still a suspect, and one among thousands is not.
    error = worst.size * share**0.25
    return Damage(error, UNLIKE_CHANNELS, worst.size >= _WIPED_OUT and share >= 0.1)


def _damage_to_most(rounded: Tensor, x: Tensor) -> Damage:
    """The error without the largest 1% of the values, whose norm would hide it."""
    sizes, errors = x[x != 0].abs(), (rounded - x)[x != 0]
    if not len(sizes):
        return Damage(0.0, OUTLIERS)
    usual = sizes <= sizes.kthvalue(max(int(0.99 * len(sizes)), 1)).values
    error = (errors[usual].norm() / sizes[usual].norm()).item()
    return Damage(error, OUTLIERS, error >= _WIPED_OUT)
