"""Switches and read-outs of a prepared model."""

from collections.abc import Iterator
from contextlib import ExitStack

from torch import nn

from qatsync.planning.summary import Summary
from qatsync.runtime.changes import present_layers
from qatsync.runtime.freezing import set_frozen
from qatsync.runtime.state import computing_with, roots
from qatsync.runtime.weight_cache import caching
from qatsync.training.blocks import block


def freeze(model: nn.Module, *, ranges: bool = True, batch_norm: bool = True) -> None:
    """Stop ranges and batch-norm statistics from moving. ``False`` leaves that part as it is.

    This survives ``train()`` and a state-dict round trip. A frozen batch norm stays in eval mode
    and is folded into its layer; its weight and bias still train.

    Args:
        ranges: Whether to freeze the ranges.
        batch_norm: Whether to freeze batch norm, which also makes a step faster.
    """
    for root in roots(model):
        state = root._qatsync
        set_frozen(root, ranges or state.frozen_ranges, batch_norm or state.frozen_batch_norm)


def unfreeze(model: nn.Module, *, ranges: bool = True, batch_norm: bool = True) -> None:
    """Let ranges and batch-norm statistics move again. ``False`` leaves that part as it is.

    Args:
        ranges: Whether to let the ranges move.
        batch_norm: Whether to make batch norm live.
    """
    for root in roots(model):
        state = root._qatsync
        set_frozen(
            root, state.frozen_ranges and not ranges, state.frozen_batch_norm and not batch_norm
        )


@block
def disabled(model: nn.Module) -> Iterator[None]:
    """Inside ``with qatsync.disabled(model):``, the model runs in float.

    Nothing is observed, and batch norm stays synced or frozen.
    """
    with ExitStack() as stack:
        for root in roots(model):
            stack.enter_context(computing_with(root, None))
        yield


@block
def cached(model: nn.Module) -> Iterator[None]:
    """Inside ``with qatsync.cached(model):``, each weight is rounded once and that copy is kept.

    A weight is rounded again after a backward, an optimizer's step or any other write that torch
    keeps track of, but not after one through ``.data``. A model's ``generate`` does this by itself.
    """
    with caching(roots(model)):
        yield


def ranges(model: nn.Module) -> dict[str, tuple[float, float]]:
    """The committed ``(low, high)`` of every activation site, by name.

    A site that has seen no data has ``(0, 0)``, and passes values through until it has.
    """
    found = roots(model)
    paths = {id(module): f"{name}/" for name, module in model.named_modules()}
    return {
        (paths[id(root)] if len(found) > 1 else "") + site.name: (low, high)
        for root in found
        for site, (low, high) in zip(
            root._qatsync.plan.sites, root.qatsync_ranges.tolist(), strict=False
        )
    }


def summary(model: nn.Module) -> Summary:
    """List what ``prepare`` quantized, and what it left in float and why. Print the result."""
    return Summary(tuple(layer for root in roots(model) for layer in present_layers(root)))
