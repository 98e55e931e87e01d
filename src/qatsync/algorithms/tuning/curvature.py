"""Which of a layer's errors reach a language model's predictions, from its gradients.

The KL divergence that an error ``E`` of the weights causes is about ``trace(G E H E^T)``. In ``H``
each token counts by its gradient (GuidedQuant, Kim et al., 2025). ``G`` is the mean of ``g^T g``
over the gradients of the layer's outputs (YAQA, Tseng et al., 2025). For all layers that would be
larger than the model, so only its diagonal and a random sketch are kept.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from qatsync.algorithms.tuning import matrices
from qatsync.algorithms.tuning.batches import Batch, Part
from qatsync.algorithms.tuning.layers import Layer
from qatsync.algorithms.tuning.pieces import in_pieces
from qatsync.algorithms.tuning.runs import Onlooker, Runs, exact_sum_device
from qatsync.formats.reference import Norm, widened
from qatsync.ops.base import LayerCall
from qatsync.runtime.quantizer import Context

_RANK = 128
# One backward pass is a noisy estimate, so a token counts by less than its gradient's square.
_TOKEN_POWER = 0.7
_LEAST_SHARE = 0.05  # if the model returns few tokens' logits, most have no gradient at all

Use = tuple[str, int, int]  # a layer's name, the batch's seed, and how often it has run on that


class Uses:
    """Names each call of a layer alike in all passes over the same batches."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._calls: Counter[tuple[str, int]] = Counter()

    def next(self, layer: str) -> Use:
        key = layer, self._runs.seed
        self._calls[key] += 1
        return *key, self._calls[key]


class OutputHessian(NamedTuple):
    """``G``, as ``diag(diagonal) + factor @ factor.T``."""

    diagonal: Tensor
    factor: Tensor


class Curvature(NamedTuple):
    part: Part  # the batches that it was measured on
    tokens: dict[Use, Tensor]  # what each counts for; 1 on average
    outputs: dict[str, OutputHessian]


def measured(runs: Runs, layers: Iterable[Layer]) -> Curvature:
    """It is empty unless this is a language model with weights of few bits, and with gradients."""
    names = [layer.name for layer in layers if runs.vocabularies and _gains(layer)]
    if not names or not all(runs.gather(_Gradients(runs, names).take(runs.sample(0)))):
        return Curvature(runs.tuning, {}, {})
    part, gradients, succeeded = in_pieces(runs), _Gradients(runs, names), False
    with runs.failing_together():
        # A worker of a sharded model cannot give up alone, while the others wait in a forward.
        take = partial(gradients.take, raises=runs.is_sharded)
        succeeded = all(map(take, runs.progress.track(part.own, "measuring what the tokens need")))
        for batch in runs.spares(part):
            _Gradients(runs, names).take(batch, raises=True)
    if not all(runs.gather(succeeded)):
        return Curvature(runs.tuning, {}, {})
    return Curvature(part, gradients.tokens, gradients.output_hessians())


def _gains(layer: Layer) -> bool:
    is_matrix = layer.slot is not None and not matrices.is_convolution(layer.op)
    return is_matrix and layer.site.format.number.bits < 6


class _Gradients(Onlooker):
    def __init__(self, runs: Runs, layers: Collection[str]) -> None:
        super().__init__()
        self._probes: list[Tensor] = []
        self.tokens: dict[Use, Tensor] = {}
        self._runs, self._layers = runs, layers
        self._uses = Uses(runs)
        self._sums: dict[str, Tensor] = {}  # the diagonal, and then the sketch's columns
        self._directions: dict[int, Tensor] = {}
        # Each worker has the sums of all layers, for which a sharded model leaves no room.
        self._device = torch.device("cpu") if runs.is_sharded else exact_sum_device(runs.device)

    def take(self, batch: Batch, raises: bool = False) -> bool:
        """Add a batch. Returns False if the model gave no gradients for it."""
        self._probes.clear()
        run = self._runs.backward if raises else self._runs.gradients
        return run(batch, self, self._probes) is not None or not self._probes

    def layer(self, context: Context, call: LayerCall, norm: Norm | None) -> Tensor:
        y, site = super().layer(context, call, norm), call.plan.weight
        if site is None or site.name not in self._layers or y.is_nested or not y.numel():
            return y
        use = self._uses.next(site.name)
        self._probes.append(y.new_zeros((), requires_grad=True))
        y = y + self._probes[-1]
        if y.requires_grad:
            sizes = widened(call.input.detach()).norm(dim=-1).reshape(-1, 1).nan_to_num(0, 0, 0)
            y.register_hook(partial(self._add, use, sizes))
        return y

    def _add(self, use: Use, input_sizes: Tensor, gradient: Tensor) -> None:
        with torch.autocast(gradient.device.type, enabled=False):
            rows = widened(gradient).reshape(len(input_sizes), -1).nan_to_num(0, 0, 0)
            sizes = rows.norm(dim=1, keepdim=True)
            self.tokens[use] = _over_mean(_over_mean(sizes ** (2 * _TOKEN_POWER)) + _LEAST_SHARE)
            shares = _over_mean(sizes * input_sizes).sqrt()
            rows = rows * (shares / sizes).nan_to_num(0, 0, 0)
            sketch = rows.T @ (rows @ self._random(rows.shape[1], rows.device).to(rows))
            sums = torch.cat([rows.square().sum(0)[:, None], sketch], 1).to(self._device).double()
        self._sums[use[0]] = sums.add_(self._sums.get(use[0], 0))

    def _random(self, outputs: int, device: torch.device) -> Tensor:
        """The sketch's directions, which are the same on all workers."""
        if outputs not in self._directions:
            shape, generator = (outputs, min(outputs, _RANK)), torch.Generator().manual_seed(0)
            signs = torch.randint(2, shape, generator=generator, device="cpu") * 2.0 - 1
            self._directions[outputs] = signs.to(device)
        return self._directions[outputs]

    def output_hessians(self) -> dict[str, OutputHessian]:
        """On the CPU, for each layer that any worker has had a gradient for."""
        runs, found = self._runs, {}
        own = {name: tuple(sums.shape) for name, sums in self._sums.items()}
        shapes = {name: shape for each in runs.gather(own) for name, shape in each.items()}
        for name, shape in sorted(shapes.items()):
            sums = self._sums.pop(name, None)
            sums = torch.zeros(shape, dtype=torch.float64, device="cpu") if sums is None else sums
            sums = runs.workers.sum_(sums.to(exact_sum_device(runs.device))).cpu()
            if sums[:, 0].any():
                sums /= sums[:, 0].mean()
                directions = self._random(shape[0], runs.device).cpu().double()
                found[name] = _from_sketch(sums[:, 0], sums[:, 1:], directions)
        return found


def _over_mean(values: Tensor) -> Tensor:
    return (values / values.mean()).nan_to_num(1, 1, 1)


def _from_sketch(diagonal: Tensor, sketch: Tensor, directions: Tensor) -> OutputHessian:
    """Nystrom's approximation, from ``sketch = G @ directions``. The diagonal counts twice.

    Few tokens show correlations that other text does not have, so that much damping does best.
    """
    values, vectors = torch.linalg.eigh(directions.T @ sketch)
    kept = values > 1e-4 * values[-1]
    factor = sketch @ (vectors[:, kept] / values[kept].sqrt())
    rest = (diagonal - factor.square().sum(1)).clamp(min=0)
    return OutputHessian((rest + diagonal + 0.01).float(), factor.float())
