"""NCCL needs one order of collectives on all ranks, and no new communicator in mid-step."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import qatsync
from qatsync.distributed.buckets import Buckets
from tests.distributed.helpers import (
    Cases,
    assert_matches,
    ddp,
    setups,
    share,
    state_of,
    world_size,
)

case = Cases()


class Branching(nn.Module):
    """Backward meets the branch between two batch norms."""

    def __init__(self):
        super().__init__()
        self.branch = nn.Linear(4, 4)
        self.stem = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.head = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 40))

    def forward(self, x, rows):
        side = self.branch(x[:rows]).sin().sum() if rows else 0
        return self.head(self.stem(x)).sin().sum() + side


class BranchLast(Branching):
    """DDP's first buckets are those of the last parameters, so they wait for this branch."""

    def __init__(self):
        super().__init__()
        self.branch = self._modules.pop("branch")


def _batch(step, device):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(12, 4, generator=generator, dtype=torch.float64).to(device)


def _wrapped(device, kind=BranchLast):
    torch.manual_seed(0)
    model = qatsync.prepare(kind().to(device, torch.float64).eval(), (_batch(0, device), 3)).train()
    if not dist.is_initialized():
        return model, model
    return model, ddp(model, find_unused_parameters=True, bucket_cap_mb=1e-5)


def _train(model, wrapped, device, steps=2):
    """Only rank 0 has rows for the branch."""
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    rows = 0 if dist.is_initialized() and dist.get_rank() else 3
    for step in range(steps):
        optimizer.zero_grad()
        (wrapped(share(_batch(step, device)), rows) * world_size()).backward()
        optimizer.step()
    return state_of(model)


@contextmanager
def _launches():
    """The size and the group of each all-reduce, in the order of their launches."""
    found = []
    all_reduce = dist.all_reduce

    def recording(tensor, op=dist.ReduceOp.SUM, group=None, **options):
        found.append((tensor.numel(), group is dist.group.WORLD))
        return all_reduce(tensor, op, group, **options)

    with mock.patch.object(dist, "all_reduce", recording):
        yield found


@case
def skipping(device):
    model, wrapped = _wrapped(device)
    with _launches() as order, mock.patch.object(dist, "new_group") as new_group:
        state = _train(model, wrapped, device)
    return order, state, new_group.call_count


@setups()
def test_ranks_that_skip_a_branch_launch_in_one_order(setup):
    orders, states, groups_made = zip(*case.results(skipping, setup), strict=True)
    assert all(order == orders[0] for order in orders)
    assert len({size for size, _ in orders[0]}) > 2
    assert all(on_world for _, on_world in orders[0]) == (setup.backend == "nccl")
    assert not any(groups_made)
    assert_matches(states, _train(*_wrapped(setup.device), setup.device))


@case
def not_holding(device):
    if device != "cpu":
        return None  # it would hang
    model, wrapped = _wrapped(device)
    wrapped.register_comm_hook(None, allreduce_hook)
    with _launches() as order, mock.patch.object(Buckets, "hold"):
        _train(model, wrapped, device)
    return order


@setups(nccl=[])
def test_the_orders_would_differ_if_the_buckets_did_not_wait(setup):
    first, second = case.results(not_holding, setup)
    assert first != second


@case
def with_a_hook(device):
    model, wrapped = _wrapped(device)
    calls = []
    wrapped.register_comm_hook(
        calls, lambda calls, bucket: (calls.append(bucket.index()), allreduce_hook(None, bucket))[1]
    )
    with pytest.raises(RuntimeError, match="only be called once"):
        wrapped.register_comm_hook(None, allreduce_hook)
    with _launches() as order:
        return _train(model, wrapped, device), calls, order


@setups()
def test_the_users_communication_hook_gets_every_bucket(setup):
    states, calls, orders = zip(*case.results(with_a_hook, setup), strict=True)
    assert_matches(states, _train(*_wrapped(setup.device), setup.device))
    assert calls[0] == [*range(max(calls[0]) + 1)] * 2
    assert all(order == orders[0] for order in orders)


@case
def copying(device):
    model, wrapped = _wrapped(device)
    _train(model, wrapped, device, steps=1)
    twin = copy.deepcopy(wrapped)
    with _launches() as order:
        return _train(twin.module, twin, device), _train(model, wrapped, device), order


@setups(nccl=[])
def test_a_copy_of_the_wrapper_holds_its_own_buckets(setup):
    twins, states, orders = zip(*case.results(copying, setup), strict=True)
    assert_matches(twins, states[0])
    assert orders[0] == orders[1]
    assert orders[0][: len(orders[0]) // 2] == orders[0][len(orders[0]) // 2 :]


@case
def freezing(device):
    model, wrapped = _wrapped(device, Branching)
    _train(model, wrapped, device, steps=1)
    qatsync.freeze(model, ranges=False)
    seen = []
    model.stem[0].weight.register_hook(lambda _: seen.append(len(order)))
    with _launches() as order:
        _train(model, wrapped, device, steps=1)
    return seen[0]


@setups(nccl=[])
def test_buckets_overlap_with_backward_once_batch_norm_is_frozen(setup):
    assert all(launched > 0 for launched in case.results(freezing, setup))


class Sparse(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(5, 4, sparse=True), nn.BatchNorm1d(4), nn.Linear(4, 4))


@case
def sparse(device):
    if device != "cpu":
        return None  # NCCL takes no sparse gradients
    torch.manual_seed(0)
    tokens = torch.arange(12) % 5
    model = qatsync.prepare(Sparse().double(), tokens)
    wrapped = ddp(model) if dist.is_initialized() else model
    (wrapped(share(tokens)).sin().sum() * world_size()).backward()
    return model[0].weight.grad.to_dense()


@setups(nccl=[])
def test_sparse_gradients(setup):
    assert_matches(case.results(sparse, setup), sparse("cpu"))


@case
def joining(device):
    """The last rank has one batch more than the others, and averages it with nobody."""
    model, wrapped = _wrapped(device)
    _train(model, wrapped, device, steps=1)
    qatsync.freeze(model)
    model.zero_grad()
    x = _batch(5, device)
    alone = torch.autograd.grad(model(x, 3), model.stem[0].weight)[0]
    with wrapped.join(divide_by_initial_world_size=False):
        for _ in range(dist.get_rank() == world_size() - 1):
            wrapped(x, 3).backward()
            together = model.stem[0].weight.grad
            return_value = alone.cpu(), together.cpu()
    return return_value if dist.get_rank() == world_size() - 1 else None


@setups()
def test_a_join_may_average_over_the_ranks_that_remain(setup):
    torch.testing.assert_close(*case.results(joining, setup)[-1])
