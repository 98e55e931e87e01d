"""Batch norms that are not torch's plain module, and DDP around the float model."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import qatsync
from tests.distributed.helpers import (
    Run,
    assert_identical,
    build,
    collectives,
    images,
    loss_of,
    once,
    share,
    state_of,
    train_step,
)
from tests.processes import run_ranks


class Super(nn.SyncBatchNorm):
    """As timm's SyncBatchNormAct, and with a use of its own mode on either side."""

    def forward(self, x):
        return super().forward(x + self.training).relu() + self.training


class Explicit(nn.SyncBatchNorm):
    def forward(self, x):
        return nn.SyncBatchNorm.forward(self, x)


class AdaIN(nn.Module):
    def forward(self, x):
        folded = x.reshape(1, -1, *x.shape[2:])
        return F.batch_norm(folded, *self.statistics(len(x)), training=True).view_as(x)

    def statistics(self, rows):
        return None, None


class WithSpareStatistics(AdaIN):
    def __init__(self):
        super().__init__()
        self.register_buffer("spare", torch.ones(4))

    def statistics(self, rows):
        return self.spare.repeat(rows), self.spare.repeat(rows)


class InTraining(AdaIN):
    def forward(self, x):
        return super().forward(x) if self.training else x


class Functional(nn.Module):
    def forward(self, x):
        return F.batch_norm(x, None, None, training=True)


# Each with its collectives in a forward.
NORMS = {
    "super": (lambda: Super(4), 1),
    "explicit": (lambda: Explicit(4, momentum=None), 1),
    "untracked": (lambda: Super(4, track_running_stats=False), 1),
    "compiled": (lambda: Super(4), 1),
    "functional": (Functional, 1),
    "adain": (AdaIN, 0),
    "spare statistics": (WithSpareStatistics, 0),
    "only in training": (InTraining, 0),
}
SIZES = (1, 11)


def one_pass(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), NORMS[name][0](), nn.Conv2d(4, 2, 1)).double()
    qatsync.prepare(model, images(-1)[:1], qatsync.Recipe(activations=None))
    x = share(images(0), sizes=SIZES)
    count = len(collectives(lambda: copy.deepcopy(model)(x)))
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if name == "compiled" else model
    y = run(x)
    y.sin().sum().backward()
    assert all(module.training for module in model.modules())
    return y.detach(), model[0].weight.grad, model[1].state_dict(), count


def all_passes(_rank):
    return {name: one_pass(name) for name in NORMS}


@once
def on_two_ranks():
    return run_ranks(all_passes, 2)


@pytest.mark.parametrize("name", NORMS)
def test_two_workers_compute_what_one_does(name):
    outputs, gradients, states, counts = zip(*(rank[name] for rank in on_two_ranks()), strict=True)
    actual = torch.cat(outputs), sum(gradients), states[0]
    torch.testing.assert_close(actual, one_pass(name)[:3], rtol=1e-9, atol=1e-9)
    assert_identical(states)
    assert counts == (NORMS[name][1],) * 2


def test_freezing_leaves_an_instance_norm_as_it_is():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), WithSpareStatistics()).double()
    live = qatsync.prepare(model, images(0))(images(0))
    qatsync.freeze(model)
    assert torch.equal(model(images(0)), live)


def steps_in_float(_rank):
    run = Run(recipe="w4a4")
    model, wrapped, optimizer = build(run)
    train_step(wrapped, optimizer, run, 0)
    before = state_of(model)
    with qatsync.disabled(model):
        with torch.no_grad():
            expected = loss_of(model(share(images(1))))
        assert torch.equal(loss_of(model(share(images(1)))), expected)
        for step in (1, 2):
            train_step(wrapped, optimizer, run, step)
    after = state_of(model)
    train_step(wrapped, optimizer, run, 3)
    return before, after, state_of(model)


def test_ddp_trains_the_float_model_of_a_learned_recipe():
    ranks = run_ranks(steps_in_float, 2)
    assert_identical(ranks)
    before, after, last = ranks[0]
    assert not torch.equal(before["conv.weight"], after["conv.weight"])
    for key in ("qatsync_ranges", "qatsync_clips"):
        assert torch.equal(before[key], after[key])
        assert not torch.equal(after[key], last[key])
