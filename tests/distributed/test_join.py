"""Inside torch's Join, ranks may have different numbers of batches."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer

from tests.distributed.helpers import (
    Run,
    assert_identical,
    assert_matches,
    build,
    collectives,
    images,
    loss_of,
    once,
    share,
    state_of,
    train_step,
)
from tests.processes import run_ranks, wait_for_all

# For each case: the run, and each rank's number of steps.
CASES = {
    "live": (Run(), (1, 4, 2)),
    "no batch at all": (Run(broadcast_buffers=False), (0, 2, 3)),
    "accumulating": (Run(frozen=True, passes=2), (3, 1, 2)),
    "no_sync": (Run(frozen=True, passes=2, no_sync=True), (1, 1, 3)),
    "learned": (Run(recipe="w4a4"), (1, 3, 2)),
    "even": (Run(), (2, 2, 2)),
}
EPOCHS = 2


def uneven(rank, run, steps, sharded=False):
    model, wrapped, _ = build(run)
    # No momentum: Join leaves a finished rank's optimizer behind, with or without qatsync.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    if sharded:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.05)
    for _ in range(EPOCHS):
        with Join([wrapped, optimizer]) if sharded else wrapped.join():
            for step in range(steps[rank]):
                train_step(wrapped, optimizer, run, step)
    return state_of(model)


def on_the_rows_that_remain(run, steps):
    model = build(run)[0]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in [*range(max(steps))] * EPOCHS:
        shares = images(step).chunk(len(steps))
        optimizer.zero_grad()
        rows = [x for x, count in zip(shares, steps, strict=True) if step < count]
        for index, parts in enumerate(zip(*(x.chunk(run.passes) for x in rows), strict=True)):
            if index and not run.no_sync:
                # DDP averages what has accumulated again, and a finished rank gives it zeros.
                for parameter in model.parameters():
                    parameter.grad *= len(rows) / len(steps)
            loss_of(model(torch.cat(parts))).backward()
        optimizer.step()
    return state_of(model)


def afterwards():
    model, wrapped, optimizer = build(Run())
    with wrapped.join():
        train_step(wrapped, optimizer, Run(), 0)
    used = collectives(lambda: model(share(images(0))))
    twin = copy.deepcopy(wrapped)
    gc.disable()
    alive = weakref.ref(wrapped)
    del wrapped
    freed = alive() is None
    gc.enable()
    with twin.join():
        for step in range(dist.get_rank()):
            train_step(twin, torch.optim.SGD(twin.parameters(), 0.1), Run(), step)
    return used, freed, state_of(twin)


def two_models(rank):
    models, wrappers, optimizers = zip(*(build(Run(seed=seed)) for seed in (0, 1)), strict=True)
    with Join(list(wrappers)):
        for step in range(rank):
            for wrapped, optimizer in zip(wrappers, optimizers, strict=True):
                train_step(wrapped, optimizer, Run(), step)
    return [state_of(model) for model in models]


def disabled():
    model, wrapped, _ = build(Run())
    with wrapped.join(enable=False):
        return collectives(lambda: model(share(images(0))))


def everything(rank):
    found = {name: uneven(rank, *case) for name, case in CASES.items()}
    found |= {"two models": two_models(rank), "disabled": disabled()}
    return {**found, "sharded": uneven(rank, *CASES["learned"], True), "after": afterwards()}


@once
def _ranks():
    return run_ranks(everything, 3)


@pytest.mark.parametrize("name", CASES)
def test_uneven_ranks_match_one_process(name):
    run, steps = CASES[name]
    assert_matches([rank[name] for rank in _ranks()], on_the_rows_that_remain(run, steps))


def test_a_sharded_optimizer_steps_on_finished_ranks_without_committing():
    # There it steps on old gradients, so no single process gives the same weights.
    states = [rank["sharded"] for rank in _ranks()]
    assert_identical(states)
    assert (states[0]["qatsync_updates"] == 1 + 3 * EPOCHS).all()
    assert not states[0]["qatsync_nudges"].any()


def test_two_models_in_one_join():
    states = [rank["two models"] for rank in _ranks()]
    assert_identical(states)
    assert [state["norm.num_batches_tracked"] for state in states[0]] == [2, 2]


def test_a_disabled_join_changes_nothing():
    assert [rank["disabled"] for rank in _ranks()] == [["allreduce"] * 2] * 3


def test_join_leaves_nothing_behind_and_covers_a_copy():
    used, freed, states = zip(*(rank["after"] for rank in _ranks()), strict=True)
    assert used == (["allreduce"] * 2,) * 3
    assert all(freed)
    assert_identical(states)
    assert states[0]["module.norm.num_batches_tracked"] == 4


def in_a_sub_group(rank):
    group = dist.new_group([1, 2])
    if rank > 0:
        model, wrapped, optimizer = build(Run(), group)
        with wrapped.join():
            for step in range(rank):
                train_step(wrapped, optimizer, Run(), step, group)
    # Group names come from a counter, which the members alone must not have moved.
    dist.barrier(dist.new_group())
    return state_of(model) if rank > 0 else None


def test_in_a_sub_group():
    states = run_ranks(in_a_sub_group, 3)[1:]
    assert_identical(states)
    assert states[0]["norm.num_batches_tracked"] == 2


def ending_early(rank, reuse, folder):
    _, wrapped, optimizer = build(Run())
    join = wrapped.join(throw_on_early_termination=not reuse)
    try:
        for steps in (1, 1 + rank):
            with join:
                for step in range(steps):
                    train_step(wrapped, optimizer, Run(), step)
    finally:
        if not reuse:
            wait_for_all(folder, "ended")


@pytest.mark.parametrize(
    ("reuse", "expected"),
    [
        (False, ["exhausted all inputs", "exhausted inputs"]),
        (True, ["create a new one for each loop", "Error"]),
    ],
)
def test_a_join_that_cannot_cover_ends_with_an_error(reuse, expected, tmp_path):
    failures = run_ranks(ending_early, 2, reuse, tmp_path, faults=True)
    for failure, text in zip(failures, expected, strict=True):
        assert text in failure.message
