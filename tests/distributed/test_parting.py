"""However a model is wrapped or loaded, its ranks end with one state, or all get an error."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import qatsync
from tests.distributed.helpers import (
    Cases,
    assert_identical,
    assert_matches,
    ddp,
    float_model,
    images,
    loss_of,
    setups,
    share,
    state_of,
    world_size,
)

case = Cases()


def _rows(step, device):
    return share(images(step).flatten(1)[:, :8]).to(device)


def _in_parts(device):
    torch.manual_seed(0)
    first = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.ReLU())
    model = nn.Sequential(first, nn.Sequential(nn.Linear(8, 8), nn.GELU()), nn.Linear(8, 2))
    qatsync.prepare(model.to(device, torch.float64), _rows(0, device), "w4a4")
    with qatsync.calibrate(model):
        model(_rows(0, device))
    return model


def _train_parts(model, parts, device, clip=True):
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, foreach=False)
    for step in range(3):
        optimizer.zero_grad()
        x = _rows(step, device)
        for part in parts:
            x = part(x)
        (loss_of(x) * world_size()).backward()
        if clip:  # which would part the weights, if any gradient differed
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return state_of(model)


@case
def ddp_on_parts(device):
    model = _in_parts(device)
    return _train_parts(model, [ddp(p) for p in model] if world_size() > 1 else model, device)


@case
def fsdp_on_parts(device):
    model = _in_parts(device)
    for part in model if world_size() > 1 else ():
        fully_shard(part, mesh=init_device_mesh(device, (world_size(),)))
    return _train_parts(model, model, device, clip=False)


@setups()
@pytest.mark.parametrize("fn", [ddp_on_parts, fsdp_on_parts])
def test_learned_scales_of_parts_that_are_wrapped_one_by_one(fn, setup):
    expected = fn(setup.device)
    assert_matches(case.results(fn, setup), expected)
    assert not torch.equal(expected["qatsync_clips"], _in_parts(setup.device).qatsync_clips.cpu())


@case
def unwrapped(device):
    model = _in_parts(device)
    state = _train_parts(model, [model], device)
    return {key: value for key, value in state.items() if key.startswith("qatsync")}


@setups()
def test_learned_scales_agree_where_nothing_averages_gradients(setup):
    assert_identical(case.results(unwrapped, setup))


def _prepared(device, seed, **options):
    x = images(seed).to(device) * (1 + seed)
    model = qatsync.prepare(float_model(seed=seed).to(device), x, "w4a4", **options)
    with qatsync.calibrate(model):
        model(x)
    return model


def _checkpoint(device, frozen):
    model = _prepared(device, 1, alone=True)
    model(images(2).to(device))  # moves the statistics
    qatsync.freeze(model, ranges=frozen, batch_norm=frozen)
    return model.state_dict()


def _steps(wrapped, device, count=2):
    optimizer = torch.optim.SGD(wrapped.parameters(), 0.05)
    for step in range(count):
        optimizer.zero_grad()
        (loss_of(wrapped(share(images(step)).to(device))) * world_size()).backward()
        optimizer.step()


def _load_on_rank_0(model, checkpoint):
    if not dist.is_initialized() or dist.get_rank() == 0:
        model.load_state_dict(checkpoint)
    for parameter in model.parameters() if dist.is_initialized() else ():
        dist.broadcast(parameter.data, 0)


@case
def loading_after_wrapping(device):
    states = []
    for frozen in False, True:
        model = _prepared(device, 0)
        wrapped = ddp(model) if dist.is_initialized() else model
        _load_on_rank_0(model, _checkpoint(device, frozen))
        _steps(wrapped, device)
        states.append(state_of(model))
    return states


@setups()
def test_a_checkpoint_that_rank_0_loads_after_wrapping_reaches_all(setup):
    expected = loading_after_wrapping(setup.device)
    assert_matches(case.results(loading_after_wrapping, setup), expected)


@case
def loading_in_mid_training(device):
    if device != "cpu":
        return None  # there the error ends the process
    errors = []
    for frozen in False, True:
        model = _prepared(device, 0)
        qatsync.freeze(model, ranges=frozen, batch_norm=frozen)
        wrapped = ddp(model)
        _steps(wrapped, device)
        _load_on_rank_0(model, _checkpoint(device, frozen))
        with pytest.raises(RuntimeError) as caught:
            _steps(wrapped, device, 1)
        errors.append(str(caught.value))
    return errors


@setups(nccl=[])
def test_a_later_load_on_one_rank_is_an_error_on_all(setup):
    for errors in case.results(loading_in_mid_training, setup):
        assert all("batch-norm statistics differ. Load a checkpoint on all" in e for e in errors)


@case
def loading_into_shards(device):
    if device != "cpu":
        return None
    model = _prepared(device, 0)
    qatsync.freeze(model)
    _steps(fully_shard(model, mesh=init_device_mesh(device, (world_size(),))), device, 1)
    if dist.get_rank() == 0:
        model.load_state_dict({"qatsync_ranges": 2 * model.qatsync_ranges}, strict=False)
    with pytest.raises(RuntimeError) as caught:
        _steps(model, device, 1)
    return str(caught.value)


@setups(nccl=[])
def test_frozen_ranges_of_a_sharded_model_are_compared_too(setup):
    assert all("statistics differ" in error for error in case.results(loading_into_shards, setup))


@case
def evaluating_other_weights(device):
    model = _prepared(device, 0)
    wrapped = ddp(model) if dist.is_initialized() else model
    for _ in range(2):
        if dist.is_initialized() and dist.get_rank() == 0:
            own = {key: value.clone() for key, value in model.state_dict().items()}
            model.load_state_dict(_checkpoint(device, frozen=True))
            model.load_state_dict(own)
        _steps(wrapped, device, 1)
    return state_of(model)


@setups(nccl=[])
def test_one_rank_may_swap_other_weights_in_and_out_again(setup):
    assert_matches(case.results(evaluating_other_weights, setup), evaluating_other_weights("cpu"))


@case
def sharding_beyond_the_workers(device):
    if device != "cpu":
        return None
    model, x = nn.Linear(8, 8).double(), _rows(0, device)
    qatsync.prepare(model, x, alone=True)
    fully_shard(model, mesh=init_device_mesh(device, (world_size(),)))
    with pytest.raises(ValueError, match="has shards") as calibrating, qatsync.calibrate(model):
        model(x)
    model(x).sum().backward()
    with pytest.raises(ValueError, match="has shards") as stepping:
        torch.optim.SGD(model.parameters(), 0.1).step()
    return str(calibrating.value), str(stepping.value)


@setups(nccl=[])
def test_shards_on_ranks_that_do_not_sync_ranges_are_an_error_on_all(setup):
    for errors in case.results(sharding_beyond_the_workers, setup):
        assert all("process_group with all ranks of the mesh" in error for error in errors)


@case
def reducing_in_python(device):
    model = _prepared(device, 0)
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        _steps(ddp(model) if dist.is_initialized() else model, device, 2)
    return state_of(model)


@setups(nccl=[])
def test_ddps_python_reducer_gives_the_state_of_one_process(setup):
    assert_matches(case.results(reducing_in_python, setup), reducing_in_python("cpu"))
