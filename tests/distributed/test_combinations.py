"""Two ranks together with the rest of what a real job uses."""

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import qatsync
from tests.distributed.helpers import (
    Run,
    assert_identical,
    assert_matches,
    build,
    ddp,
    float_model,
    images,
    loss_of,
    one_process,
    share,
    state_of,
    train_step,
)
from tests.models import KINDS, logits
from tests.processes import run_ranks


def in_bfloat16(_rank):
    states = []
    for wrap in ("ddp", "fsdp"):
        model = qatsync.prepare(float_model(torch.float32), images(0, torch.float32), "w4a4")
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
        wrapped = ddp(model) if wrap == "ddp" else fully_shard(model, mesh=mesh, mp_policy=policy)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        for step in range(2):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=wrap == "ddp"):
                loss = loss_of(wrapped(share(images(step, torch.float32))))
            loss.backward()
            optimizer.step()
        states.append(state_of(model))
    return states


def test_mixed_precision():
    states = run_ranks(in_bfloat16, 2)
    assert_identical(states)
    for state in states[0]:
        assert state["qatsync_ranges"].dtype == state["norm.running_var"].dtype == torch.float32
        assert (state["qatsync_updates"] == 2).all()
        assert all(value.isfinite().all() for value in state.values())


def overflowing(rank, fused):
    model, wrapped, _ = build(Run(dtype=torch.float32))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, fused=fused)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(3):
        optimizer.zero_grad()
        loss = loss_of(wrapped(share(images(step, torch.float32))))
        scaler.scale(loss * (torch.inf if (rank, step) == (1, 1) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    return state_of(model)


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_on_one_rank_skips_the_commit_on_all(fused):
    states = run_ranks(overflowing, 2, fused)
    assert_identical(states)
    assert (states[0]["qatsync_updates"] == 3).all()


def compiled_outside(rank):
    """The shares change, which recompiles with a dynamic size, and rank 1 runs one step eagerly."""
    model, wrapped, optimizer = build(Run())
    compiled = torch.compile(wrapped, backend="aot_eager")
    for step, sizes in enumerate([(6, 6), (5, 7), (12, 0), (9, 3)]):
        train_step(compiled if sizes[rank] else wrapped, optimizer, Run(sizes=sizes), step)
    return state_of(model)


@pytest.mark.slow
def test_compiling_the_wrapper_with_changing_shares():
    expected = {key: steps[-1] for key, steps in one_process(Run(steps=4)).items()}
    assert_matches(run_ranks(compiled_outside, 2), expected)


def real_architecture(_rank, name):
    torch.manual_seed(0)
    model = KINDS[name].build().double()
    args, kwargs = KINDS[name].inputs(4, 2)
    args = tuple(share(x.double()) for x in args)
    kwargs = {key: share(value) for key, value in kwargs.items()}
    qatsync.prepare(model, kwargs or args)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    with qatsync.calibrate(model):
        model(*args, **kwargs)
    wrapped = ddp(model) if torch.distributed.is_initialized() else model
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        logits(wrapped(*args, **kwargs)).sin().mean().backward()
        optimizer.step()
    return state_of(model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenet_v3", "vit", "gpt2"])
def test_real_architectures(name):
    assert_matches(run_ranks(real_architecture, 2, name), real_architecture(0, name))


def exporting(rank, path):
    run = Run(dtype=torch.float32)
    model, wrapped, optimizer = build(run)
    train_step(wrapped, optimizer, run, 0)
    if rank == 0:
        qatsync.export(wrapped, images(0, torch.float32), path)
    train_step(wrapped, optimizer, run, 1)
    return state_of(model)


@pytest.mark.slow
def test_one_rank_may_export_alone(tmp_path):
    assert_identical(run_ranks(exporting, 2, tmp_path / "model.onnx"))
    assert qatsync.load(tmp_path / "model.onnx")(images(0, torch.float32)).shape == (12, 4)
