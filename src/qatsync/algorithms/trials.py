"""Running a prepared model with only some sites quantized, to learn which of them do harm."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qatsync import _trees as trees
from qatsync._examples import copied
from qatsync.algorithms.output_error import OutputError, Outputs, output_error
from qatsync.capture.preserve import modes_kept, untouched
from qatsync.formats import reference
from qatsync.formats.reference import Clamp, Norm
from qatsync.ops.base import LayerCall
from qatsync.ops.sites import ActivationSite, WeightSite
from qatsync.runtime.quantizer import Context, Quantizer
from qatsync.runtime.state import Root, computing_with

Call = tuple[tuple[Any, ...], dict[str, Any]]  # arguments and keywords


class Only(Quantizer):
    """Quantizes the sites and weights that are named. Ops are split and folded as when all are."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names = frozenset(names)

    def activation(
        self,
        context: Context,
        site: ActivationSite,
        x: Tensor,
        clamp: Clamp | None = None,
        in_place: bool = False,
    ) -> Tensor:
        x = reference.clamped(x, clamp, in_place)
        if site.name not in self.names:
            self.see(context, site, x)
            return x
        rounded = self.rounded(context, site, x)
        return x.copy_(rounded) if in_place else rounded

    def weight(
        self,
        context: Context,
        site: WeightSite,
        weight: Tensor,
        bias: Tensor | None,
        norm: Norm | None,
    ) -> tuple[Tensor, Tensor | None]:
        if site.name in self.names:
            return super().weight(context, site, weight, bias, norm)
        self.see_weight(context, site, weight)
        return reference.folded(weight, bias, norm)

    def bias(self, context: Context, call: LayerCall, bias: Tensor, norm: Norm | None) -> Tensor:
        is_chosen = call.plan.weight is not None and call.plan.weight.name in self.names
        return super().bias(context, call, bias, norm) if is_chosen else bias

    def rounded(self, context: Context, site: ActivationSite, x: Tensor) -> Tensor:
        return super().activation(context, site, x)

    def see(self, context: Context, site: ActivationSite, x: Tensor) -> None:
        """Called with each activation that is left in float."""

    def see_weight(self, context: Context, site: WeightSite, weight: Tensor) -> None:
        """Called with each weight that is left in float."""


class Trials:
    """Runs of ``model`` on the same batches, with other quantizers in its prepared ``root``.

    They run in eval mode, uncompiled and on this worker alone, draw the same random numbers, and
    leave the model as it was. The first, under ``baseline``, gives the outputs that count as right.
    """

    def __init__(
        self, model: nn.Module, root: Root, calls: Sequence[Call], baseline: Quantizer
    ) -> None:
        self.model, self.root, self.calls = model, root, calls
        self.exact = self.outputs(baseline)

    def error(self, quantizer: Quantizer) -> OutputError:
        return output_error(self.outputs(quantizer), self.exact)

    def outputs(self, quantizer: Quantizer) -> list[Outputs]:
        with (
            untouched(self.model),
            modes_kept(self.model),
            computing_with(self.root, quantizer),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
        ):
            self.model.eval()
            return [
                _floats(self.model(*args, **kwargs)) for args, kwargs in map(copied, self.calls)
            ]


def does_not_fit(model: nn.Module, error: Exception) -> ValueError:
    return ValueError(
        f"a batch does not fit this {type(model).__name__}. Leave the labels out, as in "
        f"`(x for x, _ in loader)`. The model raised {type(error).__name__}: {error}"
    )


def _floats(output: Any) -> Outputs:
    """Copies, since a model may return a buffer that its next call overwrites."""
    return {
        name: leaf.detach().clone()
        for name, leaf in trees.leaves(output)
        if isinstance(leaf, Tensor) and leaf.is_floating_point()
    }


def culprits(
    names: tuple[str, ...], effect: Callable[[tuple[str, ...]], float], least: float
) -> list[str]:
    """Those of ``names`` that each have an ``effect`` of ``least`` or more, in their order.

    It halves the list, and drops any part that is harmless as a whole. So a healthy model costs one
    run, and each culprit about twice the logarithm of the list's length.
    """
    if not names or effect(names) < least:
        return []
    if len(names) == 1:
        return list(names)
    half = len(names) // 2
    return culprits(names[:half], effect, least) + culprits(names[half:], effect, least)
