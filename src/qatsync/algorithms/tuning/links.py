"""Finding the module whose parameters can take the factors for a layer's input channels.

Its output must reach only those layers, and only through ops that pass a channel's scale on, such
as a ReLU, a gate's product, pooling, or attention's sum over values. No list of such ops is needed.
Scaling a channel at the module then does the same as scaling it at the layers, so the two have the
same gradient, and one backward pass shows all such pairs. Real factors then put each to the test.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qatsync.algorithms.output_error import Outputs
from qatsync.algorithms.trials import culprits
from qatsync.algorithms.tuning import matrices
from qatsync.algorithms.tuning.edits import Edits
from qatsync.algorithms.tuning.layers import Layer, names_per_parameter
from qatsync.algorithms.tuning.runs import Onlooker, Runs
from qatsync.capture.preserve import modes_kept, untouched
from qatsync.distributed import shards
from qatsync.formats.reference import Norm
from qatsync.ops import layers as ops
from qatsync.ops.adapters import is_adapter
from qatsync.ops.base import LayerCall
from qatsync.ops.sites import OpPlan
from qatsync.runtime.quantizer import Context

_SAME_GRADIENT = 0.05  # loose enough for half precision
_SAME_OUTPUT = 1e-5


class Producer(NamedTuple):
    """A norm, a layer or a gain. Each of its parameters has its output channels on ``axes``."""

    module: str
    axes: Mapping[str, int]  # by key
    width: int

    def scale(self, edits: Edits, factors: Tensor) -> None:
        for key, axis in self.axes.items():
            values = edits.read(key)
            edits.write(key, values * matrices.along(factors.to(values), axis - values.dim()))


def producers(runs: Runs, layers: Mapping[str, Layer]) -> list[Producer]:
    root, owners = runs.root, names_per_parameter(runs.root)
    axes = {each.slot.key: each.site.axis for each in layers.values() if each.slot}
    # An adapter that is off now would not be scaled with its layer.
    adapted = {inner for each in filter(is_adapter, root.modules()) for inner in each.modules()}
    found = []
    for path, module in root.named_modules():
        own = {} if module in adapted else dict(module.named_parameters(path, recurse=False))
        if not own or not path or any(owners[id(p)] > 1 or not p.dim() for p in own.values()):
            continue
        where = {key: axes.get(key, 0) for key in own}
        if len(widths := {p.shape[where[key]] for key, p in own.items()}) == 1:
            found.append(Producer(path, where, widths.pop()))
    return found


class _Scaling(Onlooker):
    """Multiplies the input channels of the named layers."""

    def __init__(self, factors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._factors = factors
        self.ran: set[str] = set()

    def layer(self, context: Context, call: LayerCall, norm: Norm | None) -> Tensor:
        assert call.plan.weight is not None
        self.ran.add(name := call.plan.weight.name)
        if (factors := self._factors.get(name)) is not None:
            args = list(call.args)
            scaled = matrices.along(factors.to(call.input), matrices.channel_axis(call))
            args[call.op.data[0]] = call.input * scaled
            call = LayerCall(call.op, call.plan, call.func, args, call.rest)
        return super().layer(context, call, norm)

    def note_float_input(self, context: Context, plan: OpPlan, maker: str) -> None:
        """The probes put products between layers, which are none of the model's doing."""


def likely_links(
    runs: Runs, groups: Sequence[Sequence[Layer]], widths: Sequence[int], made: list[Producer]
) -> dict[int, Producer]:
    """For each group of layers that share an input, by its index: the producer that it may have."""
    probes = [_probe(runs, width) for width in widths]
    scaling = _Scaling({each.name: probes[i] for i, group in enumerate(groups) for each in group})
    made = [each for each in made if each.width in widths]
    # Channels come second or last, and nothing says which.
    at_producers = [(each, axis, _probe(runs, each.width)) for each in made for axis in (1, -1)]
    leaves = [*probes, *(probe for *_, probe in at_producers)]
    sample = runs.sample(0)  # which runs the model, and would warn of the probes
    with _probed(runs.root, at_producers):
        gradients = runs.gradients(sample, scaling, leaves) or [None] * len(leaves)
    offered = [
        (producer, gradient)
        for (producer, *_), gradient in zip(at_producers, gradients[len(probes) :], strict=True)
        if gradient is not None
    ]
    unsafe = _widths_of_other_readers(runs, scaling.ran)
    links: dict[int, Producer] = {}
    for index, wanted in enumerate(gradients[: len(probes)]):
        if wanted is not None and len(wanted) not in unsafe:
            matches = [producer for producer, gradient in offered if _same(gradient, wanted)]
            if free := [producer for producer in matches if producer not in links.values()]:
                links[index] = free[-1]
    return runs.gather(links)[0]


def _probe(runs: Runs, width: int) -> Tensor:
    return torch.ones(width, device=runs.device, requires_grad=True)


def _same(gradient: Tensor, wanted: Tensor) -> bool:
    if gradient.shape != wanted.shape:
        return False
    return bool((gradient - wanted).norm() < _SAME_GRADIENT * wanted.norm())


@contextmanager
def _probed(root: nn.Module, probes: list[tuple[Producer, int, Tensor]]) -> Iterator[None]:
    def hook(axis: int, probe: Tensor, _module: nn.Module, _args: Any, y: Any) -> Any:
        fits = type(y) is Tensor and y.dim() > axis and y.dim() and y.shape[axis] == len(probe)
        return y * matrices.along(probe.to(y), axis % y.dim() - y.dim()) if fits else y

    with ExitStack() as stack:
        for producer, axis, probe in probes:
            module = root.get_submodule(producer.module)
            stack.enter_context(module.register_forward_hook(partial(hook, axis, probe)))
        yield


def _widths_of_other_readers(runs: Runs, ran: set[str]) -> set[int]:
    """A layer on a branch that the sample did not take may read any tensor of its width."""
    return {
        size
        for key, op in runs.plan.ops.items()
        if op.weight
        and op.weight.name not in ran
        and isinstance(runs.plan.graph.nodes[key].op, ops.Layer)
        for size in op.weight.shape[:2]
    }


def true_links(
    runs: Runs, edits: Edits, groups: Sequence[Sequence[Layer]], links: Mapping[int, Producer]
) -> dict[int, Producer]:
    """Those that leave the outputs alone. Large factors show up a clamp that the data missed."""
    if not links or not _can_train(runs):
        return {}
    # A product can change a tensor's layout, and with it a GPU's kernel, so every run has them all.
    ones = {
        layer.name: torch.ones(producer.width, device="cpu")
        for index, producer in links.items()
        for layer in groups[index]
    }
    exact = _in_both_modes(runs, _Scaling(ones))
    by_name = {producer.module: index for index, producer in links.items()}

    def effect(names: tuple[str, ...]) -> float:
        before, undoing = edits.snapshot(), dict(ones)
        try:
            for index in map(by_name.__getitem__, names):
                factors = 2.0 ** (2 + torch.arange(links[index].width, device="cpu") % 4)
                links[index].scale(edits, factors)
                undoing |= {layer.name: 1 / factors for layer in groups[index]}
            return max(runs.gather(float(_differ(_in_both_modes(runs, _Scaling(undoing)), exact))))
        finally:
            before.restore()

    tested = tuple(by_name)
    false = culprits(tested, effect, 0.5)
    kept = tuple(name for name in tested if name not in false)
    return {} if false and kept and effect(kept) else {by_name[n]: links[by_name[n]] for n in kept}


def _can_train(runs: Runs) -> bool:
    """Otherwise nothing shows whether training reads a tensor that a fold would scale."""
    cause = ""
    try:
        _in_training(runs, _Scaling({}))
    except Exception as error:  # as when it needs targets
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    if cause := next(filter(None, runs.gather(cause)), ""):
        warnings.warn(
            "qatsync: tune cannot run these batches in training mode, so it moves no outliers into "
            "the parameters of earlier layers, and may do less well. If training needs targets, "
            f"put them in the batches; batch norm needs two samples or more. The cause: {cause}",
            stacklevel=2,
        )
    return not cause


def _in_both_modes(runs: Runs, scaling: _Scaling) -> Outputs:
    """Training may have further readers, such as an auxiliary head or a loss on features."""
    outputs = {name: x.clone() for name, x in runs.one(runs.sample(0), scaling).items()}
    runs.reshard()
    return outputs | {f"train {name}": x for name, x in _in_training(runs, scaling).items()}


def _in_training(runs: Runs, scaling: _Scaling) -> Outputs:
    sample = runs.sample(0)
    with untouched(runs.model), modes_kept(runs.model):
        runs.model.train()
        try:
            return {name: x.clone() for name, x in runs.one(sample, scaling).items()}
        finally:
            shards.reshard(runs.model)


def _differ(actual: Outputs, exact: Outputs) -> bool:
    def differs(name: str, x: Tensor) -> bool:
        if name not in actual or actual[name].shape != x.shape:
            return True
        y, x = (each.float().nan_to_num(0, 0, 0) for each in (actual[name], x))
        return bool((y - x).norm() > _SAME_OUTPUT * x.norm())

    return any(differs(name, x) for name, x in exact.items())
