"""A rank that dies, stalls or takes another path ends the job with an error that says so."""

import datetime
import os
import pickle
import re
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import qatsync
from qatsync.distributed import groups
from tests.distributed.helpers import (
    Run,
    build,
    ddp,
    float_model,
    images,
    setups,
    share,
    train_step,
)
from tests.processes import Failure, run_ranks, wait_for_all


def errors(fn, size, *args):
    outcomes = run_ranks(fn, size, *args, faults=True)
    return [outcome.message if isinstance(outcome, Failure) else None for outcome in outcomes]


def leaves(rank, how, run, folder):
    _, wrapped, optimizer = build(run)
    for step in range(4):
        wait_for_all(folder, f"before-{step}")
        if rank == 1 and step == 2:
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            return
        train_step(wrapped, optimizer, run, step)


@pytest.mark.parametrize(
    ("how", "run", "place"),
    [
        ("killed", Run(), "the batch norm 'stem.1' (forward)"),
        ("out of data", Run(), "the batch norm 'stem.1' (forward)"),
        ("killed", Run("none", frozen=True), "the commit of ranges"),
    ],
)
def test_a_rank_that_leaves(how, run, place, tmp_path):
    first, _, third = errors(leaves, 3, how, run, tmp_path)
    assert f"rank 0 lost the other workers at {place}" in first
    assert f"rank 2 lost the other workers at {place}" in third


def stalls(rank, steps_before, folder):
    run = Run()
    _, wrapped, optimizer = build(run)
    for step in range(steps_before):
        train_step(wrapped, optimizer, run, step)
    dist.barrier()
    if rank == 1:
        wait_for_all(folder, "given up")
        return
    # Only now, so that a slow start cannot be what runs into it.
    world = dist.group.WORLD
    for group in world, groups.for_messages(world):
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1), group)
    try:
        train_step(wrapped, optimizer, run, 0)
    finally:
        wait_for_all(folder, "given up")


@pytest.mark.parametrize(
    ("steps_before", "place"), [(0, "the first forward"), (2, "the batch norm 'stem.1'")]
)
def test_a_rank_that_stays_alive_and_never_comes(steps_before, place, tmp_path):
    waiting, stalled = errors(stalls, 2, steps_before, tmp_path)
    assert f"lost the other workers at {place}" in waiting
    assert "within 1 s" in waiting
    assert stalled is None


class Skipping(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.first, self.second, self.third = (
            nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width)) for width in widths
        )

    def forward(self, x, skip=None, detach=None):
        outputs = {name: part(x) for name, part in self.named_children() if name != skip}
        return sum((y.detach() if name == detach else y).sin().sum() for name, y in outputs.items())


def strays(rank, widths, options, dtype, folder, device="cpu"):
    x = torch.randn(6, 4, dtype=dtype, device=device)
    model = qatsync.prepare(Skipping(widths).to(device, dtype), x)
    wrapped = ddp(model, find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    try:
        for step in range(3):
            strayed = rank == 1 and step == 1
            wrapped(x, **(options if strayed and options else {})).backward()
            if options or not strayed:
                optimizer.step()
        x.sum().item()  # a GPU reports its errors when the host waits for it
    finally:
        if device == "cpu":
            wait_for_all(folder, "ended")


@pytest.mark.parametrize(
    ("widths", "options", "dtype", "expected", "actual"),
    [
        ((4, 4, 4), {"skip": "first"}, torch.float32, "first.1' (forward)", "second.1' (forward)"),
        ((2, 9, 4), {"skip": "first"}, torch.float64, "first.1' (forward)", "second.1' (forward)"),
        ((2, 9, 4), {"skip": "third"}, torch.float32, "third.1' (forward)", "second.1' (backward)"),
        ((4, 4, 4), {"detach": "third"}, torch.float32, "third.1' (backward)", "second.1' (back"),
        ((4, 4, 4), {"detach": "first"}, torch.float32, "first.1' (backward)", "end of backward"),
        ((2, 9, 4), None, torch.float32, "the commit of ranges", "first.1' (forward)"),
    ],
    ids=[
        "same width",
        "other width",
        "the last",
        "in backward",
        "last in backward",
        "an optimizer step",
    ],
)
def test_a_rank_that_skips(widths, options, dtype, expected, actual, tmp_path):
    for message in errors(strays, 2, widths, options, dtype, tmp_path):
        ours, theirs = message.split(", where rank 1 is at")
        assert "out of step: rank 0 is at" in ours
        assert expected in ours
        assert actual in theirs


def nccl_errors(capfd, fn, size, *args):
    """Each rank's ending, and all that they said. NCCL's faults are printed rather than raised."""
    outcomes = run_ranks(fn, size, *args, backend="nccl", faults=True)
    messages = [outcome.message for outcome in outcomes if isinstance(outcome, Failure)]
    return outcomes, "".join([*capfd.readouterr(), *messages])


@setups(gloo=[])
@pytest.mark.parametrize(
    "options", [{"skip": "first"}, {"detach": "first"}, None], ids=["forward", "backward", "step"]
)
def test_a_rank_that_skips_on_nccl(setup, options, tmp_path, capfd):
    arguments = (2, 9, 4), options, torch.float32, tmp_path, "cuda"
    outcomes, said = nccl_errors(capfd, strays, setup.size, *arguments)
    assert all(isinstance(outcome, Failure) for outcome in outcomes)
    assert "the workers are out of step at" in said


def vanishes(rank, how, folder):
    run = Run(device="cuda")
    _, wrapped, optimizer = build(run)
    train_step(wrapped, optimizer, run, 0)
    torch.cuda.synchronize()
    wait_for_all(folder, "stepped")
    if rank == 1:
        time.sleep(15 if how == "stalls" else 0)
        os.kill(os.getpid(), signal.SIGKILL)
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=5))
    train_step(wrapped, optimizer, run, 1)
    torch.cuda.synchronize()
    dist.barrier()


@setups(gloo=[])
@pytest.mark.parametrize("how", ["dies", "stalls"])
def test_a_lost_rank_ends_the_job_on_nccl(setup, how, tmp_path, capfd):
    outcomes, said = nccl_errors(capfd, vanishes, setup.size, how, tmp_path)
    assert all(isinstance(outcome, Failure) for outcome in outcomes)
    assert re.search("Watchdog caught|remote process exited|lost the other workers", said), said


def _message(action):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        action()
    return str(caught.value)


def disagrees(rank):
    """Each mistake is the last rank's alone, and all ranks go on from the error."""
    odd, x = rank == dist.get_world_size() - 1, torch.randn(2, 4)

    def layers(width=4, act=nn.ReLU, eps=1e-5, extra=0):
        return nn.Sequential(
            nn.Linear(4, width), nn.BatchNorm1d(width, eps), act(), *[nn.Tanh()] * extra
        )

    def prepared(model=None, example=x, **options):
        return _message(
            lambda: (
                qatsync.prepare(model or layers(), example, **options)
                if odd
                else qatsync.prepare(layers(), x)
            )
        )

    def calibrate():
        with qatsync.calibrate(model, "mse" if odd else "minmax"):
            model(x)

    found = {
        "width": prepared(layers(width=5)),
        "class": prepared(layers(act=nn.GELU)),
        "setting": prepared(layers(eps=0.1)),
        "length": prepared(layers(extra=1)),
        "dtype": prepared(layers().double()),
        "recipe": prepared(recipe="w4a8"),
        "momentum": prepared(recipe=qatsync.Recipe(momentum=0.5)),
        "target": prepared(target="tensorrt"),
        "example": prepared(example=torch.randn(2, 3)),
    }
    model = qatsync.prepare(layers(), x)
    found["method"] = _message(calibrate)
    qatsync.freeze(model, ranges=odd, batch_norm=False)
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    found["frozen"] = _message(lambda: ddp(model.to(device)))
    return found


@setups(gloo=[3])
def test_ranks_that_disagree_are_told_the_first_difference(setup):
    first, *others, odd = run_ranks(disagrees, setup.size, backend=setup.backend)
    assert all(other == first for other in others)
    expected = {
        "width": ("out_features=4", "out_features=5"),
        "class": ("'2', a ReLU", "'2', a GELU"),
        "setting": ("eps=1e-05", "eps=0.1"),
        "length": ("the tensor '0.weight'", "'3', a Tanh"),
        "dtype": ("'0.weight', torch.float32", "'0.weight', torch.float64"),
        "recipe": ("weights Weights(bits=8", "weights Weights(bits=4"),
        "momentum": ("momentum 0.01", "momentum 0.5"),
        "target": ("'onnxruntime'", "'tensorrt'"),
        "method": ("'minmax'", "'mse'"),
        "frozen": ("moving ranges", "frozen ranges"),
    }
    for name, (usual, other) in expected.items():
        assert odd[name] == first[name]
        ours, theirs = first[name].split(f"where rank {setup.size - 1} has")
        assert usual in ours
        assert other in theirs
    assert f"failed on rank {setup.size - 1}: the example does not fit" in first["example"]
    assert odd["example"].startswith("the example does not fit")


def misuses(rank):
    x, groups = images(0), [dist.new_group([0, 1]), dist.new_group([2])]
    outside = groups[0] if rank == 2 else groups[1]
    found = {"outside": _message(lambda: qatsync.prepare(float_model(), x, process_group=outside))}
    found["wrapped"] = _message(lambda: qatsync.prepare(ddp(float_model()), x, "w4a4"))
    with pytest.warns(UserWarning, match="synced over another group, of 1"):
        ddp(qatsync.prepare(float_model(), x, alone=True))
    model = qatsync.prepare(float_model(), x, process_group=groups[rank // 2])
    found["pickled"] = _message(lambda: pickle.loads(pickle.dumps(model))(x))
    threaded = qatsync.DataParallel(qatsync.prepare(float_model(), x), ["cpu", "cpu"])
    found["threads"] = _message(lambda: threaded(share(x)))
    return found


def test_misuse_is_refused():
    for found in run_ranks(misuses, 3):
        assert "a group that this process belongs to" in found["outside"]
        assert "call prepare before wrapping" in found["wrapped"]
        assert "prepared for a sub-group and then pickled" in found["pickled"]
        assert "from inside qatsync.DataParallel" in found["threads"]


def prepares_by_itself(rank):
    if rank == 0:
        qatsync.prepare(float_model(), images(0))


def test_preparing_on_one_rank_only():
    assert "pass alone=True" in errors(prepares_by_itself, 2)[0]


def prepared_apart(rank, connect):
    model = qatsync.prepare(float_model(), images(0), target=["onnxruntime", "tensorrt"][rank])
    connect()
    return _message(lambda: ddp(model)), _message(lambda: qatsync.update_ranges(model))


def test_models_prepared_before_the_group_exists_are_compared_later():
    for messages in run_ranks(prepared_apart, 2, backend=None):
        assert all("where rank 1 has the target 'tensorrt'" in message for message in messages)
