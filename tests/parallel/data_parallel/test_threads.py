"""Failures, and the caller's thread-local state."""

import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import qatsync
from tests.parallel.data_parallel.helpers import Net, as_unwrapped, close, pair, warns_once

CPUS = ["cpu", "cpu"]


def moody(self, x, order):
    self.rows = x
    if order[0] == 1:
        raise ZeroDivisionError("bad chunk")
    if order[0] == 2:
        return x
    if order[0] == 3:
        return self.other(x)
    if order[0] == 4:
        raise KeyboardInterrupt
    return self.norm(x)


@pytest.mark.parametrize("culprit", [0, 1, 2])
@pytest.mark.parametrize(
    ("order", "error", "text"),
    [
        (1, ZeroDivisionError, "in replica {} on .*: bad chunk"),
        (2, RuntimeError, "replica {} on .* skipped the 3-channel batch norm 'norm' and returned"),
        (3, RuntimeError, "replica {} on "),
        (4, KeyboardInterrupt, None),
    ],
)
def test_a_failure_names_the_replica_and_the_wrapper_lives(devices, culprit, order, error, text):
    model = Net(moody, norm=nn.BatchNorm1d(3), other=nn.BatchNorm1d(3))
    wrapper, reference = pair(model, [*devices, devices[1]])
    orders = torch.zeros(6)
    orders[2 * culprit] = order
    with pytest.raises(error, match=text and text.format(culprit)):
        wrapper(torch.randn(6, 3), orders)
    assert not hasattr(model, "rows")
    model.load_state_dict(reference.state_dict())
    as_unwrapped(wrapper, reference, torch.randn(6, 3), torch.zeros(6))


def states(devices):
    """What each replica's thread sees."""
    seen = []

    def forward(self, x):
        kind = x.device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        seen.append((*modes, autocast, torch.empty(1).device.type, VARIABLE.get()))
        return x

    wrapper, x = qatsync.DataParallel(Net(forward), devices), torch.ones(3)

    def call():
        seen.clear()
        wrapper(x)
        assert seen[0] == seen[1]
        return seen[1]

    return call


VARIABLE = contextvars.ContextVar("variable", default=0)


def test_the_callers_state_comes_and_goes(devices):
    call, usual = states(devices), (True, False, False, "cpu", 0)
    assert call() == usual
    with torch.no_grad():
        assert call()[:2] == (False, False)
    with torch.inference_mode():
        assert call()[:2] == (False, True)
    kind = torch.device(devices[0]).type
    with torch.autocast("cpu", torch.float16), torch.autocast(kind, torch.float16):
        assert call()[2] == torch.float16
    with torch.device("meta"):
        assert call()[3] == "meta"
    token = VARIABLE.set(7)
    assert call()[4] == 7
    VARIABLE.reset(token)
    assert call() == usual


def test_dispatch_modes_and_saved_tensor_hooks_see_every_replica():
    wrapper = qatsync.DataParallel(nn.Linear(4, 5), CPUS)
    with FlopCounterMode(display=False) as counter:
        wrapper(torch.ones(3, 4))
    assert counter.get_total_flops() == 2 * 3 * 4 * 5
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(len(t)) or t, lambda t: t):
        wrapper(torch.ones(3, 4))
    assert saved == [2, 1]


@pytest.mark.cuda
def test_replicas_use_the_callers_stream():
    seen = []
    model = Net(lambda self, x: seen.append(torch.cuda.current_stream()) or x)
    wrapper, stream = qatsync.DataParallel(model, [0, 0]), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        wrapper(torch.ones(3))
    wrapper(torch.ones(3))
    assert seen == [stream] * 2 + [torch.cuda.current_stream()] * 2


def test_a_seed_repeats_a_run():
    model = nn.Sequential(*[nn.Dropout(0.1), nn.BatchNorm1d(500)] * 5)
    wrapper, x, outputs = qatsync.DataParallel(model, CPUS * 2), torch.randn(8, 500), []
    for _ in range(3):
        torch.manual_seed(1)
        outputs.append(wrapper(x))
    assert all(output.equal(outputs[0]) for output in outputs)


def test_calls_from_several_threads():
    wrapper, reference = pair(nn.Linear(3, 3), CPUS)
    batches = [torch.randn(rows, 3) for rows in range(2, 22)]
    with ThreadPoolExecutor(4) as pool:
        close(list(pool.map(wrapper, batches)), list(map(reference, batches)))


def test_a_transform_runs_whole():
    wrapper, reference = pair(nn.Linear(3, 3), CPUS)
    x = torch.randn(2, 4, 3)
    with warns_once("torch.func"):
        close(torch.vmap(wrapper)(x), reference(x))
