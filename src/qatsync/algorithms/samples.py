"""A few samples of what the user calls a model with, to run it on again."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qatsync import _trees as trees
from qatsync._examples import copied
from qatsync.algorithms.trials import Call
from qatsync.data_parallel.seat import current_seat
from qatsync.data_parallel.wrappers import unwrap
from qatsync.distributed import shards
from qatsync.runtime.state import Root, roots

# A batch is cut to about so many values, but keeps so many samples.
_OF_FLOATS, _OF_TOKENS = (2**17, 4), (2**8, 1)

# By the id of a prepared model. Not in its hook, where DataParallel would take it for model state.
_recorded: dict[int, Call] = {}


@contextmanager
def first_calls(model: nn.Module) -> Iterator[dict[Root, Call]]:
    """Once the block ends: the first call of each prepared model that can be repeated here."""
    calls: dict[Root, Call] = {}
    found = list(filter(_runs_alone, roots(model)))
    try:
        with ExitStack() as stack:
            for root in found:
                hook = functools.partial(_record, id(root))
                # Wrappers too: they see the whole batch, and their hooks are not compiled.
                for module in [each for each in model.modules() if unwrap(each) is root]:
                    stack.enter_context(
                        module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
                    )
            yield calls
    finally:
        calls.update({root: call for root in found if (call := _recorded.pop(id(root), None))})


def _runs_alone(root: Root) -> bool:
    """Among several workers a forward may send messages, for which the others would not come."""
    return not shards.has_shards(root) and not root._qatsync.workers.together


def _record(key: int, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # In training mode, the ranges would be those of other values than a repeat in eval mode has.
    if torch.compiler.is_compiling() or key in _recorded or unwrap(module).training:
        return
    # A wrapper that was made inside the block has no hook, and its replicas see only chunks.
    if id(unwrap(module)) != key or current_seat() is not None:
        return
    try:
        leaves = [leaf for _, leaf in trees.leaves((args, kwargs))]
    except ValueError:  # a batch that refers to itself cannot be cut; calibration takes it as it is
        return
    # Any other object, such as a key-value cache, may be changed by a second call.
    plain = all(isinstance(leaf, Tensor) or type(leaf) in trees.ATOMS for leaf in leaves)
    if plain and any(isinstance(leaf, Tensor) and leaf.numel() for leaf in leaves):
        _recorded[key] = copied((args, kwargs))


def forms_of(call: Call, model: nn.Module) -> Iterator[Call]:
    """Ways to make a call, cheapest first. Which of them a model takes shows only when it runs."""
    weight = next(p for p in model.parameters() if p.is_floating_point())

    def moved(x: Tensor) -> Tensor:
        return x.to(weight) if x.is_floating_point() else x.to(weight.device)

    if (short := cut_short(call)) is not None:
        yield trees.map_tensors(moved, short)
    yield call
    yield trees.map_tensors(moved, call)  # export takes a float32 example on any device


def cut_short(call: Call) -> Call | None:
    """The call's first few samples, if it has more and they seem to be on the first axis."""
    count = enough_samples(trees.tensors(call))
    return None if count is None else trees.map_tensors(lambda x: x[:count], call)


def enough_samples(tensors: list[Tensor], times: int = 1) -> int | None:
    """How much of the first axis to keep, if it is safe and worth while to cut it."""
    if not tensors or any(x.dim() < 2 or x.is_nested or x.layout != torch.strided for x in tensors):
        return None
    # Integers beside floats may be indices into them, and a GPU does not survive a wrong index.
    if len({(len(x), x.is_floating_point()) for x in tensors}) > 1:
        return None
    largest = max(tensors, key=Tensor.numel)
    values, fewest = _OF_FLOATS if largest.is_floating_point() else _OF_TOKENS
    count = max(fewest, times * values * len(largest) // max(largest.numel(), 1))
    return count if count < len(largest) else None
