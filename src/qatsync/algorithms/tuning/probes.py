"""What each of many errors would do to the outputs, for all of them in one backward pass.

An error is added to its tensor times a probe of zeros, and the outputs get a random direction. The
probe's gradient is then the change along it, whose square is on average the outputs' squared error.
"""

from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

import torch
from torch import Tensor

from qatsync.algorithms.tuning.batches import Batch
from qatsync.algorithms.tuning.runs import Onlooker, Runs
from qatsync.formats import reference
from qatsync.formats.reference import Clamp
from qatsync.ops.sites import ActivationSite
from qatsync.runtime.quantizer import Context

Label = TypeVar("Label")

_MOST_SAMPLES = 4


def samples(runs: Runs, title: str) -> Iterator[Batch]:
    """Those that get a backward pass."""
    count = min(_MOST_SAMPLES, len(runs.tuning.seeds) // 3 + 1)
    return map(runs.sample, runs.progress.track(range(count), title))


class Probing(Onlooker, Generic[Label]):
    """For one run. A subclass says which errors to probe at a site, and gives each a label."""

    def __init__(self) -> None:
        super().__init__()
        self._labels: list[Label] = []
        self._probes: list[Tensor] = []

    def errors(self, context: Context, site: ActivationSite, x: Tensor) -> Mapping[Label, Tensor]:
        raise NotImplementedError

    def activation(
        self,
        context: Context,
        site: ActivationSite,
        x: Tensor,
        clamp: Clamp | None = None,
        in_place: bool = False,
    ) -> Tensor:
        y = reference.clamped(x.clone() if in_place else x, clamp)
        if y.dim() and not y.is_nested:
            with torch.no_grad():
                errors = self.errors(context, site, y.detach())
            for label, error in errors.items():
                y = self.with_error(label, y, error, 1 if y.dim() > 3 else -1)
        return x.copy_(y) if in_place else y

    def with_error(self, label: Label, x: Tensor, error: Tensor, axis: int) -> Tensor:
        """Samples, and channels on ``axis``, are all but independent, so each has its own probe."""
        shape = [size if each in (0, axis % x.dim()) else 1 for each, size in enumerate(x.shape)]
        self._labels.append(label)
        self._probes.append(x.new_zeros(shape, requires_grad=True))
        return torch.addcmul(x, error.to(x.dtype), self._probes[-1])

    def squared_effects(self, runs: Runs, sample: Batch) -> list[tuple[Label, float]] | None:
        """Of each error that reaches the outputs, or None if the model gives no gradients."""
        if (gradients := runs.gradients(sample, self, self._probes)) is None:
            return None
        # A checkpoint's second forward has added probes that lead nowhere.
        return [
            (label, reference.widened(gradient).square().sum().nan_to_num(0).item())
            for label, gradient in zip(self._labels, gradients, strict=False)
            if gradient is not None
        ]
