"""Preparing, calibrating and committing across ranks, and the collectives that they cost."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.checkpoint import checkpoint

import qatsync
from qatsync.algorithms.calibration import METHODS
from tests.distributed.helpers import (
    Run,
    assert_identical,
    assert_matches,
    build,
    collectives,
    ddp,
    float_model,
    images,
    loss_of,
    once,
    shard,
    share,
    state_of,
    train_step,
)
from tests.model.helpers import notices
from tests.models import Dynamic, Residual
from tests.processes import run_ranks

CASES = {}


def case(fn):
    """All cases run on one pair of ranks, since starting them is what takes time."""
    CASES[fn.__name__] = fn
    return fn


def everything(rank):
    return {name: fn(rank) for name, fn in CASES.items()}


@once
def _ranks():
    return run_ranks(everything, 2)


def results(fn):
    return [rank[fn.__name__] for rank in _ranks()]


def step(wrapped, x, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(wrapped.parameters(), 0.05)
    optimizer.zero_grad()
    (loss_of(wrapped(x)) * (dist.get_world_size() if dist.is_initialized() else 1)).backward()
    optimizer.step()


@case
def one_and_hundred(rank):
    model = qatsync.prepare(nn.Linear(2, 2).double(), torch.randn(1, 2).double())
    wrapped, seen = ddp(model), []
    for values in [[-3.0, 1.0], [0.0, 100.0]][rank], [[0.0, 200.0], [-3.0, 1.0]][rank]:
        step(wrapped, torch.tensor([values]).double())
        seen.append(next(iter(qatsync.ranges(model).values())))
    return seen


def test_both_commit_from_the_larger_maximum():
    assert results(one_and_hundred) == [[(-3, 100), (-3, pytest.approx(101, abs=1e-12))]] * 2


def _branching(rank):
    torch.manual_seed(0)
    x = torch.randn(2, 3, 8, dtype=torch.float64) + torch.tensor([2, -2]).view(2, 1, 1)
    return Dynamic().double(), x if rank is None else x[rank]


@case
def skipping_a_branch(rank):
    model, x = _branching(rank)
    provisional = state_of(qatsync.prepare(model, x))
    wrapped = ddp(model, find_unused_parameters=True)
    for scale in (1, 2, 3):
        step(wrapped, x * scale)
    return provisional, state_of(model)


def test_ranks_may_prepare_and_train_different_branches():
    model, x = _branching(None)
    provisional, trained = zip(*results(skipping_a_branch), strict=True)
    assert_matches(provisional, state_of(qatsync.prepare(model, x[0], more_examples=[x[1]])))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for scale in (1, 2, 3):
        optimizer.zero_grad()
        sum(loss_of(model(part * scale)) for part in x).backward()
        optimizer.step()
    assert_matches(trained, state_of(model))
    assert (trained[0]["qatsync_updates"] == 3).all()


# For each rank, the rows of each of its forwards.
SPLITS = {"even": [[6], [6]], "ragged": [[1, 0, 4], [7]], "one idle": [[], [5, 7]]}


def _calibrated(method, batches, wrap):
    model = qatsync.prepare(float_model(), images(1), "w4a8")
    wrapped = wrap(model)
    options = {"percentile": 99} if method == "percentile" else {}
    with qatsync.calibrate(wrapped, method, **options):
        for x in batches:
            wrapped(x)
    return state_of(model)


@case
def calibrating(rank):
    return {
        (method, name): _calibrated(
            method, images(0).split([*split[0], *split[1]])[len(split[0]) * rank :][:count], ddp
        )
        for method in METHODS
        for name, split in SPLITS.items()
        for count in [len(split[rank])]
    }


@pytest.mark.parametrize("method", METHODS)
def test_calibration_does_not_depend_on_the_split(method):
    expected = _calibrated(method, [images(0)], lambda model: model)
    for name in SPLITS:
        assert_matches([rank[method, name] for rank in results(calibrating)], expected)


def _only_the_commit(model, x, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05)
    loss_of(model(x)).backward()
    return collectives(optimizer.step)


@case
def counting(rank):
    x, counts = share(images(0)), {}
    for depth in (1, 20):
        layers = nn.Sequential(*[nn.Linear(4, 4) for _ in range(depth)])
        counts[depth] = _only_the_commit(qatsync.prepare(layers, torch.ones(4)), torch.ones(1, 4))
    for run in Run("fsdp", "w4a4"), Run(recipe="w4a4"), Run():
        model, wrapped, optimizer = build(run)
        counts[run.wrap, run.recipe] = _only_the_commit(wrapped, x, optimizer)
    train_step(wrapped, optimizer, run, 0)  # DDP settles its buckets
    with wrapped.no_sync():
        counts["live"] = collectives(lambda: loss_of(wrapped(x)).backward())
    qatsync.freeze(model, ranges=False)
    step(wrapped, x)
    with wrapped.no_sync():
        counts["frozen"] = collectives(lambda: loss_of(wrapped(x)).backward())
    qatsync.freeze(model)
    counts["frozen ranges"] = collectives(optimizer.step)
    qatsync.unfreeze(model)
    counts["eval"] = collectives(lambda: (wrapped.eval()(x), optimizer.step()))
    return counts


def test_collectives():
    for counts in results(counting):
        for name in 1, 20, ("ddp", "int8"), ("ddp", "w4a4"), ("fsdp", "w4a4"):
            assert counts[name] == ["allreduce"], name
        assert counts["live"] == ["allreduce"] * 4
        assert counts["frozen"] == counts["frozen ranges"] == counts["eval"] == []


@case
def evaluating_alone(rank):
    run = Run()
    model, wrapped, optimizer = build(run)
    for index in range(2):
        train_step(wrapped, optimizer, run, index)
        if rank == 0:
            with torch.no_grad():
                wrapped.eval()(images(7) * 100)
            wrapped.train()
    return state_of(model)


def test_one_rank_may_evaluate_alone_through_the_wrapper():
    assert_matches(results(evaluating_alone), evaluating_alone(1))


@case
def sharded_optimizer(_rank):
    model, wrapped, optimizer = build(Run(recipe="w4a4"))
    if dist.is_initialized():
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, **optimizer.defaults
        )
    for index in range(3):
        step(wrapped, share(images(index)), optimizer)
    state = state_of(model)
    return state, dist.is_initialized() and _only_the_commit(wrapped, share(images(0)), optimizer)


def test_zero_redundancy_optimizer_commits_once():
    states, used = zip(*results(sharded_optimizer), strict=True)
    assert_matches(states, sharded_optimizer(0)[0])
    assert [names.count("allreduce") for names in used] == [1, 1]


class Recomputed(Residual):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def _trained(model):
    for index in range(3):
        step(model, share(images(index)))
    return {key.removeprefix("module."): value for key, value in state_of(model).items()}


def _prepared(kind, wrap=lambda model: model):
    model = kind().double()
    model.load_state_dict(float_model().state_dict())
    return qatsync.prepare(wrap(model), images(0))


@case
def recomputing(_rank):
    return _trained(ddp(_prepared(Recomputed)))


@case
def wrapped_first(_rank):
    return _trained(_prepared(Residual, ddp))


@case
def copied(_rank):
    return _trained(ddp(copy.deepcopy(_prepared(Residual))))


@pytest.mark.parametrize("fn", [recomputing, wrapped_first, copied])
def test_other_ways_to_the_same_model(fn):
    assert_matches(results(fn), _trained(_prepared(Residual)))


class Handmade(nn.BatchNorm1d):
    def forward(self, x):
        if self.training:
            self.running_mean.lerp_(x.detach().mean(0), 0.1)
        return x * self.weight + self.bias


@case
def unsynced_statistics(_rank):
    model = nn.Sequential(nn.Linear(2, 2), Handmade(2), nn.BatchNorm1d(2))
    wrapped = ddp(qatsync.prepare(model, torch.randn(2, 2)))
    return {name for name, _ in model.named_buffers()} - wrapped.parameters_to_ignore


def test_ddp_still_broadcasts_the_buffers_that_are_not_synced():
    names = {"1.running_mean", "1.running_var", "1.num_batches_tracked"}
    assert results(unsynced_statistics) == [names] * 2


@case
def alone(rank):
    model = qatsync.prepare(float_model(), images(0), alone=True)
    used = collectives(lambda: [step(model, images(index)) for index in range(1 + rank)])
    return used, int(model.qatsync_updates.max())


def test_alone_uses_no_collective():
    assert results(alone) == [([], 1), ([], 2)]


@case
def loaded_on_one_rank(rank):
    source, optimizer = build(Run("none"))[::2]
    train_step(source, optimizer, Run(), 0)
    model = qatsync.prepare(float_model(seed=rank), images(0) * 1000)
    if rank == 0:
        model.load_state_dict(source.state_dict())
    ddp(model, broadcast_buffers=False)
    return state_of(model)["qatsync_ranges"], state_of(source)["qatsync_ranges"], state_of(model)


def test_wrapping_spreads_a_checkpoint_that_only_rank_0_loaded():
    ranges, loaded, states = zip(*results(loaded_on_one_rank), strict=True)
    assert torch.equal(ranges[1], loaded[0])
    assert_identical(states)
    assert states[1]["norm.num_batches_tracked"] == 1


def _checkpoint():
    source = qatsync.prepare(float_model(), images(0), alone=True)
    with qatsync.calibrate(source):
        source(images(0))
    qatsync.freeze(source)
    return source.state_dict()


@case
def frozen_on_one_rank(rank):
    model = qatsync.prepare(float_model(seed=1), images(0))
    with qatsync.calibrate(model):
        model(images(0) * 1000)
    if rank == 0:
        model.load_state_dict(_checkpoint())
    return _trained(ddp(model))


def test_a_checkpoint_on_rank_0_brings_its_frozen_flags_and_outranks_a_calibration():
    model = qatsync.prepare(float_model(), images(0))
    model.load_state_dict(_checkpoint())
    assert_matches(results(frozen_on_one_rank), _trained(model))


@case
def through_torchs_functions(rank):
    states = []
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    for wrap in ddp, shard:
        model = qatsync.prepare(float_model(seed=1), images(0))
        wrapped = wrap(model)
        set_model_state_dict(wrapped, {} if rank else _checkpoint(), options=options)
        assert get_model_state_dict(wrapped).keys() == _checkpoint().keys()
        states.append(state_of(model))
    return states


def test_torchs_broadcast_of_a_checkpoint_brings_all_of_it():
    for states in results(through_torchs_functions):
        assert_identical([*states, _checkpoint()])


@case
def loaded_by_halves(rank):
    early, late = (qatsync.prepare(float_model(seed=1), images(0)) for _ in range(2))
    late.load_state_dict(late.state_dict())
    (late if rank else early).load_state_dict(_checkpoint())
    before = state_of(late)
    with notices() as messages:
        with qatsync.calibrate(early):
            early(images(0))
        ddp(late)
        ddp(early)
        with qatsync.calibrate(early):
            early(images(0))
    return messages, before, state_of(late)


def test_a_checkpoint_that_not_all_ranks_go_on_with_is_pointed_out():
    ranks = results(loaded_by_halves)
    for (calibrating, wrapping), _, state in ranks:
        assert "ranks 0 and 1 differ in 'stem.0.weight'" in calibrating
        assert "rank 1 has loaded a state dict that rank 0" in wrapping
        assert_identical([state, ranks[0][1]])


@case
def with_a_mask_for_a_parameter(rank):
    model = float_model()
    model.mask = nn.Parameter(torch.tensor([True, bool(rank)]), requires_grad=False)
    qatsync.prepare(model, images(0))
    with notices() as messages, qatsync.calibrate(model):
        model(images(0))
    return messages


def test_parameters_of_any_dtype_are_compared():
    for (message,) in results(with_a_mask_for_a_parameter):
        assert "differ in 'mask'" in message


def prepared_early(rank, connect, wrap):
    x = images(0) if connect is None else images(0).chunk(2)[rank]
    model = qatsync.prepare(float_model(), x)
    with qatsync.calibrate(model):
        model(x)
    if connect is not None:
        connect()
    if wrap:
        return _trained(ddp(model, broadcast_buffers=False) if connect else model)
    qatsync.update_ranges(model)
    return state_of(model)


@pytest.mark.parametrize("wrap", [True, False])
def test_calibrating_before_the_group_exists(wrap):
    assert_matches(run_ranks(prepared_early, 2, wrap, backend=None), prepared_early(0, None, wrap))
