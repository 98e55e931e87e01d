"""Training on N ranks gives what one process gives, at every step."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import qatsync
from tests.distributed.helpers import (
    Run,
    assert_matches,
    build,
    images,
    once,
    one_process,
    share,
    stacked,
    state_of,
    train,
    train_all,
    train_step,
)
from tests.processes import run_ranks

_ACCUMULATE = {"frozen": True, "passes": 3, "steps": 6}
_LEARNED_WEIGHTS = qatsync.Recipe(qatsync.Weights(4, "group", learned=True), None)
RUNS = {
    1: {"ddp": Run()},
    2: {
        "ddp": Run(),
        "ddp-w4a4": Run(recipe="w4a4"),
        "ddp-weight-only": Run(recipe=_LEARNED_WEIGHTS, steps=4),
        "ddp-no-broadcast": Run(broadcast_buffers=False),
        "accumulate": Run(**_ACCUMULATE),
        "accumulate-no-sync": Run(**_ACCUMULATE, no_sync=True),
        "accumulate-no-broadcast": Run(**_ACCUMULATE, no_sync=True, broadcast_buffers=False),
        "accumulate-w4a4": Run(**_ACCUMULATE, no_sync=True, recipe="w4a4"),
        "fsdp": Run("fsdp"),
        "fsdp-accumulate": Run("fsdp", **_ACCUMULATE, no_sync=True),
        "float32": Run(dtype=torch.float32, steps=1),
        "first-rank-empty": Run(sizes=(0, 12), steps=4),
    },
    3: {
        "ddp": Run(),
        "fsdp-w4a4": Run("fsdp", "w4a4"),
        "unequal": Run(sizes=(1, 8, 3), steps=4),
        "one-empty-w4a4": Run(recipe="w4a4", sizes=(5, 0, 7), steps=4),
    },
    4: {"ddp": Run(), "hsdp-w4a4": Run("hsdp", "w4a4", steps=4)},
}


@once
def trained(size):
    return run_ranks(train_all, size, RUNS[size])


@pytest.mark.parametrize(("size", "name"), [(size, name) for size in RUNS for name in RUNS[size]])
def test_ranks_match_each_other_and_one_process(size, name):
    run = RUNS[size][name]
    expected = one_process(run)
    tolerance = 1e-9 if run.dtype == torch.float64 else 1e-4
    assert_matches([results[name] for results in trained(size)], expected, tolerance)
    moving = "qatsync_clips" if run.recipe == _LEARNED_WEIGHTS else "qatsync_ranges"
    assert not torch.equal(expected[moving][-1], state_of(build(run)[0])[moving])


def without_one_sync(_rank, part):
    from qatsync.distributed import batch_norm
    from qatsync.distributed.workers import Workers
    from qatsync.training import sync

    if part == "ranges":
        sync.from_all_workers = lambda root: (root._qatsync_pending, None)
    else:
        sync.messages.expect = lambda *_: None  # which would notice
        synced = batch_norm.batch_norm
        batch_norm.batch_norm = lambda *a: synced(*a[:4], Workers(alone=True), *a[5:])
    return stacked(train(Run(steps=2)))


@pytest.mark.parametrize(
    ("part", "key"), [("ranges", "qatsync_ranges"), ("batch norm", "norm.running_mean")]
)
def test_the_comparison_fails_without_the_sync(part, key):
    states, expected = run_ranks(without_one_sync, 2, part), one_process(Run(steps=2))
    with pytest.raises(AssertionError):
        assert_matches(states, expected)
    assert (states[0][key] - states[1][key]).abs().max() > 1e-3
    assert (states[0][key] - expected[key]).abs().max() > 1e-3


def in_pairs(rank):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    # The pairs train different models for different times, so nothing may pass between them.
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "qatsync")
        states = train(Run(seed=rank % 2, steps=3 + rank % 2), groups[rank % 2])
    dist.barrier(dist.new_group())
    return stacked(states)


def test_sub_groups():
    states = run_ranks(in_pairs, 4)
    for pair in (0, 1):
        assert_matches(states[pair::2], one_process(Run(seed=pair, steps=3 + pair)))


def checkpointed(_rank, run, folder, saves):
    model, wrapped, optimizer = build(run if saves else Run(run.wrap, run.recipe, seed=5))
    if saves:
        for step in range(2):
            train_step(wrapped, optimizer, run, step)
        qatsync.freeze(model, ranges=False)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    (dcp.save if saves else dcp.load)(state, checkpoint_id=folder)
    if not saves:
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    for step in range(2, 4):
        train_step(wrapped, optimizer, run, step)
    return state_of(model)


@pytest.mark.parametrize("recipe", [pytest.param("int8", marks=pytest.mark.slow), "w4a4"])
def test_a_sharded_checkpoint_resumes_on_another_number_of_ranks(recipe, tmp_path):
    run = Run("fsdp", recipe)
    uninterrupted = run_ranks(checkpointed, 2, run, tmp_path, True)
    assert uninterrupted[0]["qatsync_frozen"].tolist() == [0, 1]
    assert_matches(run_ranks(checkpointed, 3, run, tmp_path, False), uninterrupted[0])


def reestimated(_rank, wrap):
    run = Run(wrap, "w4a4", frozen=True)
    model, wrapped, optimizer = build(run)
    train_step(wrapped, optimizer, run, 0)
    with qatsync.reestimate_batch_norm(wrapped):
        for step, sizes in enumerate([(6, 6), (1, 11), (12, 0)]):
            wrapped(share(images(step), sizes=sizes))
    train_step(wrapped, optimizer, run, 1)
    return state_of(model)


@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_reestimating_batch_norm(wrap):
    expected = reestimated(0, wrap)
    assert expected["norm.running_mean"].abs().min() > 0
    assert_matches(run_ranks(reestimated, 2, wrap), expected)


@pytest.mark.parametrize(
    "run",
    [
        Run(compile="aot_eager", recipe="w4a4", steps=3),
        pytest.param(
            Run(compile="aot_eager", dtype=torch.float32, steps=1), marks=pytest.mark.slow
        ),
        pytest.param(
            Run(compile="inductor", recipe="w4a4", sizes=(5, 7), steps=3), marks=pytest.mark.slow
        ),
        pytest.param(Run(compile="aot_eager", sizes=(12, 0), steps=3), marks=pytest.mark.slow),
    ],
    ids=["aot-w4a4", "aot-float32", "inductor-w4a4", "aot-empty"],
)
def test_one_compiled_graph_with_live_batch_norm(run):
    states = [results["run"] for results in run_ranks(train_all, 2, {"run": run})]
    assert_matches(states, one_process(run), 1e-9 if run.dtype == torch.float64 else 1e-4)
