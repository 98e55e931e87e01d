"""Checking a written file against the model."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from qatsync.exporters.call import Call
from qatsync.exporters.variations import with_other_values
from qatsync.formats.reference import Clamp
from qatsync.ops.sites import ActivationSite
from qatsync.runtime.quantizer import Context, Quantizer
from qatsync.runtime.state import computing_with, roots

FLOAT_NOISE = 1e-3
_MARGIN = 3
_MOST_JITTERS = 8
_WORTH_A_WORD = 0.05


class File(Protocol):
    """An exported file on its runtime."""

    output_names: list[str]
    noise: float  # the relative error of an output that its float arithmetic explains

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]: ...


class Fault(NamedTuple):
    text: str  # goes on from "the file"
    silent: bool  # the runtime raises no error


def compare(
    file: File, call: Call, inputs: Sequence[Tensor], expected: Sequence[Tensor]
) -> Fault | None:
    """How the file differs from the model, if by more than rounding explains.

    A kernel may round a value that is near a tie the other way, and some networks amplify that a
    thousandfold. So the yardstick is how far the model itself moves when its ties are disturbed.
    """
    try:
        actual = file.run(inputs)
    except (RuntimeError, TypeError, ValueError) as error:
        return Fault(f"does not run: {error}", silent=False)
    errors = [_distance(a, e) for a, e in zip(actual, expected, strict=True)]
    unexplained = {place for place, error in enumerate(errors) if error > file.noise}
    for seed in range(_MOST_JITTERS):
        if not unexplained:
            break
        for place, (a, e) in enumerate(zip(_jittered(call, inputs, seed), expected, strict=False)):
            if errors[place] <= _MARGIN * _distance(a, e):
                unexplained.discard(place)
    if not unexplained:
        return None
    place = max(unexplained, key=errors.__getitem__)
    name = file.output_names[place]
    by = "in shape or in what is finite" if math.isinf(errors[place]) else f"by {errors[place]:.1%}"
    return Fault(f"disagrees with the model: {name} differs {by}", silent=True)


def compare_on_any(file: File, call: Call, made_up: Iterable[list[Tensor]]) -> Fault | None:
    """The first fault, unless the file is right on one of these inputs that the model takes."""
    faults = []
    for inputs in made_up:
        expected = call.attempt(inputs)
        if expected is None or (_is_void(expected) and not _is_void(call.expected)):
            continue
        if (fault := compare(file, call, inputs, expected)) is None:
            return None
        faults.append(fault)
    return faults[0] if faults else None


def compare_on_example(file: File, call: Call) -> Fault | None:
    return compare(file, call, call.example, call.expected)


def about_values(file: File, call: Call, on_example: Fault | None) -> list[str]:
    """The warning for a file that is wrong at the example's sizes. Raises if it does not run."""
    if on_example is not None:
        note = f"on the example, the file {on_example.text}"
        if not on_example.silent:
            raise ValueError(note)
        return [note]
    made_up = with_other_values(call.example)
    new = (inputs for inputs in made_up if not all(map(torch.equal, inputs, call.example)))
    if (fault := compare_on_any(file, call, new)) is None:
        return []
    return [
        f"on other values than the example's, the file {fault.text}. It may have a value built in "
        "that the model takes from its input outside torch, or keeps from an earlier call."
    ]


def about_ties(file: File, call: Call) -> list[str]:
    """For a file that has passed, if that has allowed it to be far from the model."""
    pairs = zip(file.output_names, file.run(call.example), call.expected, strict=True)
    errors = {name: _distance(a, e) for name, a, e in pairs if e.is_floating_point()}
    name, error = max(errors.items(), key=lambda item: item[1], default=("", 0.0))
    if error <= max(_WORTH_A_WORD, file.noise):
        return []
    return [
        f"this model amplifies rounding: on the example, the file's {name!r} is {error:.0%} from "
        "the model's, all from a few codes that round the other way. Its predictions may differ "
        "too, so score the file itself."
    ]


def is_close(actual: Tensor, expected: Tensor) -> bool:
    return _distance(actual, expected) <= FLOAT_NOISE


def _is_void(outputs: Sequence[Tensor]) -> bool:
    """NaN, as from ``x.std()`` of one value, or nothing at all, is a way of refusing an input."""
    return any(x.isnan().any() for x in outputs) or not any(x.numel() for x in outputs)


def _distance(actual: Tensor, expected: Tensor) -> float:
    """The relative error, or for integers the share that differs."""
    # What a model's squeeze() does to a batch of one is not worth a warning.
    actual, expected = actual.squeeze(), expected.squeeze()
    if actual.shape != expected.shape:
        return math.inf
    if not expected.is_floating_point():
        return (actual != expected).sum().item() / max(expected.numel(), 1)
    finite = expected.isfinite()
    if not torch.equal(actual.isfinite(), finite):
        return math.inf
    error, size = (x.where(finite, 0).double().norm().item() for x in (actual - expected, expected))
    return error / max(size, 1e-30)


class _Jitter(Quantizer):
    """Moves each value by up to a quarter of an 8-bit step before it is rounded."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def activation(
        self,
        context: Context,
        site: ActivationSite,
        x: Tensor,
        clamp: Clamp | None = None,
        in_place: bool = False,
    ) -> Tensor:
        low, high = (
            x.aminmax() if site.format.dynamic_dims else context.root.qatsync_ranges[site.row]
        )
        step = (high - low) / max(site.format.number.qmax - site.format.number.qmin, 255)
        noise = torch.empty_like(x).uniform_(-0.25, 0.25, generator=self.generator).mul_(step)
        moved = x.add_(noise) if in_place else noise.add_(x)
        return super().activation(context, site, moved, clamp, in_place)


def _jittered(call: Call, inputs: Sequence[Tensor], seed: int) -> list[Tensor]:
    with ExitStack() as stack:
        for root in roots(call.model):
            if root._qatsync.quantizer is not None:
                stack.enter_context(computing_with(root, _Jitter(seed)))
        return call.attempt(inputs) or []
