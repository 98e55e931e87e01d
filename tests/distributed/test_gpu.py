"""NCCL with 1, 2 and 4 ranks, which share GPUs where there are fewer, and gloo on a GPU."""

import traceback

import pytest
import torch

import qatsync
from qatsync.distributed.workers import Workers
from tests.distributed import norms
from tests.distributed.helpers import (
    Run,
    assert_matches,
    build,
    images,
    loss_of,
    once,
    one_process,
    share,
    stacked,
    state_of,
    train,
    train_step,
)
from tests.processes import run_ranks

pytestmark = pytest.mark.cuda

SETUPS = {
    "nccl-1": ("nccl", 1),
    "gloo-2": ("gloo", 2),
    "nccl-2": ("nccl", 2),
    "nccl-4": ("nccl", 4),
}
_NCCL = [name for name in SETUPS if "nccl" in name]
NORMS = {
    1: norms.cases((12,), (12,)),
    2: norms.cases((5, 7), (0, 12)),
    4: norms.cases((1, 2, 4, 5), (0, 12, 0, 0)),
}
RUNS = {
    "ddp": Run(steps=5, device="cuda"),
    "ddp-w4a4": Run(recipe="w4a4", steps=3, device="cuda"),
    "ddp-float32": Run(steps=1, dtype=torch.float32, device="cuda"),
    "compiled": Run(compile="aot_eager", steps=2, device="cuda"),
    "fsdp": Run("fsdp", steps=3, device="cuda"),
    "fsdp-w4a4": Run("fsdp", "w4a4", steps=3, device="cuda"),
}
_GLOO_RUNS = ("ddp", "ddp-w4a4", "ddp-float32")
_FLOAT32 = Run("none", dtype=torch.float32, device="cuda")
_JOINED = Run(steps=3, device="cuda")


def steps_without_waiting(recipe):
    """Raises if a step, after the first, makes the host wait for the GPU."""
    model, _, optimizer = build(Run(**{**vars(_FLOAT32), "recipe": recipe}))
    x = share(images(0, torch.float32)).cuda()
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            optimizer.zero_grad()
            loss_of(model(x)).backward()
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return state_of(model)["qatsync_updates"]


def statistics_after(graphed):
    """Forwards with live batch norm, and commits: three as they are, then two more."""
    model = build(_FLOAT32)[0]
    batches = [share(images(step, torch.float32)).cuda() for step in range(5)]
    x, stream, graph = batches[0].clone(), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def step():
        loss_of(model(x)).backward()
        qatsync.update_ranges(model)

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for index, batch in enumerate(batches):
            x.copy_(batch)
            if graphed and index == 3:
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    step()
            graph.replay() if graphed and index >= 3 else step()
    torch.cuda.synchronize()
    return {**state_of(model), "gradient": model.conv.weight.grad.cpu()}


def joined(rank):
    model, wrapped, optimizer = build(_JOINED)
    with wrapped.join():
        for step in range(3 - 2 * (rank % 2)):
            train_step(wrapped, optimizer, _JOINED, step)
    return state_of(model)


def everything(rank, backend, size, _device):
    torch.backends.cudnn.allow_tf32 = False
    if size == 1:
        # One worker would skip every collective, and NCCL is what is under test.
        Workers.together = property(lambda self: True)
    jobs = {"norms": lambda: {n: norms.synced(case, "cuda") for n, case in NORMS[size].items()}}
    for name, run in RUNS.items():
        if name in _GLOO_RUNS or backend == "nccl":
            jobs[name] = lambda run=run: stacked(train(run))
    jobs["join"] = lambda: joined(rank)
    if backend == "nccl":
        jobs["no waiting"] = lambda: [steps_without_waiting(r) for r in ("int8", "w4a4")]
        jobs["graph"] = lambda: [statistics_after(graphed) for graphed in (False, True)]
    results = {}
    for name, job in jobs.items():
        try:
            results[name] = job()
        except Exception:
            results[name] = traceback.format_exc()
    return results


@once
def _ranks(setup):
    backend, size = SETUPS[setup]
    return run_ranks(everything, size, backend, size, "cuda", backend=backend)


def results(setup, name):
    found = [rank[name] for rank in _ranks(setup)]
    for result in found:
        assert not isinstance(result, str), result
    return found


@pytest.mark.parametrize("name", NORMS[2])
@pytest.mark.parametrize("setup", SETUPS)
def test_batch_norm(setup, name):
    norms.check(NORMS[SETUPS[setup][1]][name], [rank[name] for rank in results(setup, "norms")])


@pytest.mark.parametrize(
    ("setup", "name"),
    [(s, name) for s in SETUPS for name in RUNS if name in _GLOO_RUNS or "nccl" in s],
)
def test_training_matches_one_process(setup, name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    run = RUNS[name]
    tolerance = 1e-9 if run.dtype == torch.float64 else 1e-4
    assert_matches(results(setup, name), one_process(run), tolerance)


@pytest.mark.parametrize("setup", SETUPS)
def test_join(setup):
    states = results(setup, "join")
    assert_matches(states, states[0])
    assert states[0]["norm.num_batches_tracked"] == 3
    assert (states[0]["qatsync_updates"] == 4).all()


@pytest.mark.parametrize("setup", _NCCL)
def test_a_step_never_waits_for_the_gpu(setup):
    for updates in results(setup, "no waiting")[0]:
        assert (updates == 3).all()


@pytest.mark.parametrize("setup", _NCCL)
def test_batch_norm_and_the_commit_replay_in_a_cuda_graph(setup):
    for eager, graphed in results(setup, "graph"):
        assert (graphed["qatsync_updates"] == 6).all()
        torch.testing.assert_close(graphed, eager, rtol=1e-4, atol=1e-4)
