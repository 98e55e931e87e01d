"""Any number of workers, with whole or sharded weights, give the model of one process."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import qatsync
from tests.distributed.helpers import once
from tests.processes import run_ranks
from tests.tune.helpers import PostNorm, cnn, mlp, output, smooth_images, with_outliers

# The recipe, and how many of the seven batches the first of two workers has.
CASES = {
    "whole": ("w4a4", 4),
    "one has all": ("int8", 7),
    "sharded": (qatsync.Recipe(qatsync.Weights(4)), 5),
    "sharded and learned": ("w4a8", 1),
    "tensor parallel": ("int4-weight-only", None),
}
QUIET = {"progress": False, "float_if_faster": False}


def _model_and_batches(recipe):
    torch.manual_seed(0)
    model = nn.Sequential(cnn(), nn.Linear(10, 32), mlp(), nn.Linear(16, 32), PostNorm())
    if recipe != "int4-weight-only":  # a factor cannot be folded into a tensor-parallel shard
        with_outliers(model[2][0], [model[2][2]])
    batches = smooth_images(56).double().split(8)
    return qatsync.prepare(model.double().eval(), batches[0], recipe), batches


def _state(model):
    state = model.state_dict().items()
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v.clone() for k, v in state}


def _tuned(name, rank=None):
    recipe, first = CASES[name]
    model, batches = _model_and_batches(recipe)
    test = batches[0]
    if rank is not None:
        mesh = init_device_mesh("cpu", (2,))
        if name.startswith("sharded"):
            for module in (model[0], model[2], model[4], model):
                fully_shard(module, mesh=mesh)
        if first is None:
            parallelize_module(model[2], mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        else:
            batches = batches[first:] if rank else batches[:first]
    # A lift would change the length of the learned scales' parameter, which FSDP holds.
    budget = 0 if name == "sharded and learned" else 0.5
    result = qatsync.tune(model, batches, compute_budget=budget, size_budget=budget, **QUIET)
    state, outputs = _state(model), output(model, test)
    model.train()(test).square().mean().backward()
    return state, outputs, str(result)


def _failing(rank):
    model, batches = _model_and_batches("int8")
    before, wrong = copy.deepcopy(model.state_dict()), torch.ones(2, 5, 8, 8).double()
    with pytest.raises(RuntimeError) as caught:
        qatsync.tune(model, [*batches, wrong] if rank else batches, progress=False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    return str(caught.value)


def _all(rank):
    return {name: _tuned(name, rank) for name in CASES} | {"failing": _failing(rank)}


_two_workers = once(lambda: run_ranks(_all, 2))


@pytest.mark.parametrize("name", CASES)
def test_two_workers_give_the_model_of_one(name):
    (first, second), expected = (each[name] for each in _two_workers()), _tuned(name)
    torch.testing.assert_close(first[0], second[0], rtol=0, atol=0)
    torch.testing.assert_close(first[:2], expected[:2], rtol=1e-9, atol=1e-9)
    assert first[2] == expected[2]
    assert "Rounded 9 weights" in expected[2]


def test_a_bad_batch_on_one_worker_stops_all():
    first, second = (each["failing"] for each in _two_workers())
    assert first.startswith("tune failed on rank 1")
    assert second in first
