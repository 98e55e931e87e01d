import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import qatsync
from qatsync._torch_private import DispatchMode
from qatsync._trees import tensors_in
from qatsync.data_parallel.batch_norm import batch_norm
from qatsync.data_parallel.meeting import Meeting
from qatsync.data_parallel.seat import Seat
from tests.parallel.data_parallel.helpers import (
    Net,
    as_unwrapped,
    backward,
    close,
    pair,
    same_state,
    warns_once,
)

NORMS = {
    "plain": lambda: nn.BatchNorm2d(3),
    "bare": lambda: nn.BatchNorm2d(3, affine=False, eps=0.1),
    "cumulative": lambda: nn.BatchNorm2d(3, momentum=None),
    "untracked, in eval mode": lambda: nn.BatchNorm2d(3, track_running_stats=False).eval(),
    "frozen": lambda: nn.BatchNorm2d(3).eval(),
    "sync": lambda: nn.SyncBatchNorm(3),
    "one value per row": lambda: nn.Sequential(nn.Flatten(), nn.BatchNorm1d(12)),
    "twice": lambda: nn.Sequential(*[nn.BatchNorm2d(3), nn.Softplus()] * 2),
}


@pytest.mark.parametrize("name", NORMS)
def test_statistics_are_those_of_the_whole_batch(devices, name):
    model = nn.Sequential(nn.Conv2d(2, 3, 1), NORMS[name](), nn.ReLU(inplace=True))
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    wrapper, reference = pair(model, devices * 2)
    for rows in (3, 8, 7):
        as_unwrapped(wrapper, reference, torch.randn(rows, 2, 2, 2))


def test_a_gradient_penalty(devices):
    model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.Tanh())
    wrapper, reference = pair(model, devices)
    x = torch.randn(5, 2, 2, 2).to(memory_format=torch.channels_last).requires_grad_()
    for each in (wrapper, reference):
        backward(torch.autograd.grad(each(x).sin().sum(), x, create_graph=True))
    same_state(wrapper.module, reference)


def adain(self, x):
    folded = self.conv(x).reshape(1, -1, *x.shape[2:])
    return nn.functional.batch_norm(folded, None, None, training=True).view(x.shape)


def test_rows_folded_into_channels_are_not_mixed(devices):
    wrapper, reference = pair(Net(adain, conv=nn.Conv2d(2, 2, 1, bias=False)), devices)
    for rows in (3, 4, 7):
        as_unwrapped(wrapper, reference, torch.randn(rows, 2, 5, 5))
    with pytest.warns(UserWarning, match="AdaIN"):
        wrapper(torch.randn(2, 2, 5, 5).double())


def test_a_replica_with_no_rows_left(devices):
    model = Net(lambda self, x: self.norm(x[x[:, 0] > 0]), norm=nn.BatchNorm1d(2))
    x = torch.tensor([[1.0, 2], [3, 5], [4, 1], [-1, 0], [-2, 0]])
    as_unwrapped(*pair(model, devices), x)


@pytest.mark.parametrize(("dtype", "mean"), [(torch.float32, 1000), (torch.bfloat16, 3)])
def test_narrow_inputs(devices, dtype, mean):
    wrapper, reference = pair(nn.BatchNorm1d(3), devices)
    x = (torch.randn(33, 3, 7) + mean).to(dtype).requires_grad_()
    wide, weights = x.detach().double().requires_grad_(), torch.randn(33, 3, 7)
    output, expected = wrapper.float()(x), reference(wide)
    (output.cpu() * weights).sum().backward()
    (expected * weights).sum().backward()
    assert output.dtype == dtype
    tolerance = 1e-3 if dtype == torch.float32 else 3e-2
    close([output.double(), x.grad.double()], [expected, wide.grad], tolerance)
    close(wrapper.module.running_var.double(), reference.running_var, 1e-4)


def test_a_large_constant_channel_stays_finite():
    wrapper = qatsync.DataParallel(nn.BatchNorm1d(50), ["cpu"] * 3)
    output = wrapper((1e7 * torch.rand(50)).expand(7, 50))
    close(output, torch.zeros(7, 50), 1e-4)


def block(norm):
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), norm, nn.Linear(3, 3), nn.Tanh())


def checkpointed(self, x):
    return checkpoint(self.block, self.stem(x), use_reentrant=self.reentrant)


def test_a_checkpoint_around_live_batch_norm(devices):
    model = Net(checkpointed, stem=nn.Linear(3, 3), block=block(nn.BatchNorm1d(3)), reentrant=False)
    wrapper, reference = pair(model, devices)
    reference.function = lambda self, x: self.block(self.stem(x))
    with warns_once("block.2"):
        for _ in range(2):
            as_unwrapped(wrapper, reference, torch.randn(5, 3))
    model.reentrant = True
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        wrapper(torch.randn(5, 3))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_with_the_same_dropout(device, reentrant):
    def forward(self, x):
        for _ in range(20):
            x = checkpoint(nn.functional.dropout, x, 0.05, use_reentrant=reentrant)
        return x

    x = torch.ones(4, 5000, requires_grad=True)
    output = qatsync.DataParallel(Net(forward), [device] * 2)(x)
    output.sum().backward()
    close(x.grad, output.detach())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_frozen_batch_norm(devices, reentrant):
    inner = block(nn.BatchNorm1d(3).eval())
    model = Net(checkpointed, stem=nn.Linear(3, 3), block=inner, reentrant=reentrant)
    as_unwrapped(*pair(model, devices), torch.randn(5, 3))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_wrapper(reentrant):
    wrapper, reference = pair(block(nn.BatchNorm1d(3, track_running_stats=False)), ["cpu", "cpu"])
    x = torch.randn(5, 3, requires_grad=True)
    backward(checkpoint(lambda x: wrapper(x.sin()).sin(), x, use_reentrant=reentrant))
    backward(reference(x.sin()).sin())
    same_state(wrapper.module, reference)


def test_without_sync_each_chunk_has_its_own_statistics(devices):
    wrapper, reference = pair(nn.BatchNorm1d(3), devices, sync=False)
    x = torch.randn(8, 3)
    output = wrapper(x)
    close(output[:4], reference(x[:4]))
    close(wrapper.module.running_mean, reference.running_mean)
    close(output[4:], reference(x[4:]))


class NoFloat64OnMps(DispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for each in tensors_in(result):
            assert (each.device.type, each.dtype) != ("mps", torch.float64), func
        return result


def test_apples_gpus_are_not_asked_for_float64():
    """On fake tensors, which have a device and a type but no values."""
    seat = Seat(Meeting([torch.device("cpu")]), 0, 4, False, lambda _: "norm.weight", print)
    seat.exchange = lambda place, offer: [offer()]
    with FakeTensorMode(), NoFloat64OnMps():
        x, *state = (
            torch.empty(s, dtype=torch.float32, device="mps") for s in [(4, 3), 3, 3, 3, 3]
        )
        output = batch_norm(seat, x, *state, training=True)
    assert (output.device.type, output.dtype) == ("mps", torch.float32)
