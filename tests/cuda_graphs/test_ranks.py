"""Under DistributedDataParallel, with batch norm's all-reduces between the graphs."""

import warnings
from dataclasses import replace

import pytest
import torch

import qatsync
from tests.cuda_graphs import emulation
from tests.cuda_graphs.helpers import replays
from tests.distributed.helpers import (
    Run,
    assert_matches,
    build,
    once,
    one_process,
    stacked,
    state_of,
    train_step,
)
from tests.processes import run_ranks

STEPS = 7
RUNS = {
    "live": Run(steps=STEPS),
    "frozen": Run(steps=STEPS, frozen=True),
    "learned": Run(steps=STEPS, recipe="w4a4"),
    "accumulated": Run(steps=STEPS, passes=2, no_sync=True, frozen=True),
    "one rank is eager": Run(steps=STEPS, sizes=(5, 7)),
}


def graphed(rank, name, device):
    run = replace(RUNS[name], device=device)
    model, wrapped, optimizer = build(run)
    is_eager = name == "one rank is eager" and rank == 1
    qatsync.use_cuda_graphs(wrapped, max_graphs=0 if is_eager else 4)
    states = []
    for step in range(run.steps):
        train_step(wrapped, optimizer, run, step)
        states.append(state_of(model))
    assert is_eager or replays(model) == [run.steps * run.passes - 3]
    return stacked(states)


def everything(rank, device):
    warnings.filterwarnings("error", ".*CUDA graphs")
    torch.backends.cudnn.allow_tf32 = False
    if device == "cpu":
        emulation.install(setattr)
    return {name: graphed(rank, name, device) for name in RUNS}


@once
def _ranks(device, backend):
    return run_ranks(everything, 2, device, backend=backend)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("cpu", "gloo"),
        pytest.param("cuda", "nccl", marks=pytest.mark.cuda),
        pytest.param("cuda", "gloo", marks=pytest.mark.cuda),
    ],
)
def test_two_graphed_ranks_train_as_one_eager_process(device, backend, name):
    expected = one_process(replace(RUNS[name], device=device))
    assert_matches([rank[name] for rank in _ranks(device, backend)], expected)
