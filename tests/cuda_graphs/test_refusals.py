"""A model that a replay would not be true to runs eagerly, with one warning that says why."""

import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import qatsync
from tests.cuda_graphs.helpers import compare, images, loss_of, prepared, replays, sgd, train
from tests.models import Residual

WAITS = "waits for the GPU"
SEEN = []
CALLS = 0


class Doing(Residual):
    def __init__(self, deed):
        super().__init__()
        self.deed, self.calls, self.log = deed, 0, {"outputs": []}
        self.python_generator, self.numpy_generator = random.Random(0), np.random.default_rng(0)
        self.generator, self.gains = torch.Generator().manual_seed(0), iter(range(1, 99))

    def forward(self, x):
        y = super().forward(x)
        result = self.deed(self, x, y)
        return result if isinstance(result, torch.Tensor) else y


def counts(model, x, y):
    model.calls += 1
    return y * model.calls


def counts_globally(model, x, y):
    global CALLS
    CALLS += 1


def counts_on_the_class(model, x, y):
    Doing.total = getattr(Doing, "total", 0) + 1


def rebinds_a_buffer(model, x, y):
    model.norm.running_var = model.norm.running_var * 1.5


class ReadsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.abs().max().item()


DEEDS = {
    "branch": (lambda m, x, y: y if y.mean() > 0 else -y, WAITS),
    "sent": (lambda m, x, y: y * torch.tensor([2.0]).to(y.device).item(), WAITS),
    "backward": (lambda m, x, y: ReadsInBackward.apply(y), WAITS),
    "python": (lambda m, x, y: y * random.random(), "Python's random numbers at"),
    "own python": (lambda m, x, y: y * m.python_generator.random(), "Python's random numbers at"),
    "numpy": (lambda m, x, y: y * np.random.rand(), "NumPy's random numbers"),
    "own numpy": (lambda m, x, y: y * m.numpy_generator.random(), "changes numpy_generator"),
    "cpu": (lambda m, x, y: y * torch.rand(()), "the CPU's random numbers"),
    "own cpu": (lambda m, x, y: y * torch.rand((), generator=m.generator), "changes generator"),
    "counter": (counts, "changes calls"),
    "iterator": (lambda m, x, y: y * next(m.gains), "reads the iterator gains"),
    "global": (counts_globally, "changes CALLS"),
    "class": (counts_on_the_class, "changes Doing.total"),
    "list": (lambda m, x, y: m.log["outputs"].append(y.detach()), "changes log.outputs"),
    "global list": (lambda m, x, y: SEEN.append(y.detach()), "changes SEEN"),
    "buffer": (rebinds_a_buffer, "changes norm.running_var"),
    "print": (lambda m, x, y: print(end=""), "prints at"),
    "clock": (lambda m, x, y: time.time(), "reads the clock"),
    "tensor hook": (lambda m, x, y: y.requires_grad and y.register_hook(abs), "hook on a tensor"),
    "checkpoint": (lambda m, x, y: checkpoint(torch.sin, y, use_reentrant=False), "checkpointing"),
}


@pytest.mark.parametrize("name", DEEDS)
def test_what_a_forward_must_not_do(device, name):
    deed, reason = DEEDS[name]
    model = prepared(device, Doing(deed))
    assert not replays(compare(model, lambda model: train(model, device), reason))


@pytest.mark.cuda
@pytest.mark.parametrize("pinned", [False, True])
def test_a_tensor_that_is_sent_without_waiting(pinned):
    def deed(model, x, y):
        gains = torch.arange(4.0)
        return y * (gains.pin_memory() if pinned else gains).to("cuda", non_blocking=True)

    def loop(model):
        outputs = train(model, "cuda")
        litter = [torch.full((4,), 7.0).pin_memory() for _ in range(50)]
        return outputs + train(model, "cuda"), litter

    compare(prepared("cuda", Doing(deed)), loop, None if pinned else WAITS)


@pytest.mark.cuda
def test_a_failed_capture_leaves_the_gpu_fit_for_use():
    model = qatsync.use_cuda_graphs(prepared("cuda", Doing(DEEDS["backward"][0])))
    with pytest.warns(UserWarning, match=f"{WAITS}.*test_refusals.py"):
        train(model, "cuda")
    assert torch.rand(4, device="cuda").isfinite().all()
    block = torch.empty(2**28, device="cuda")
    reserved = torch.cuda.memory_reserved()
    del block
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved
    other = qatsync.use_cuda_graphs(prepared("cuda"))
    train(other, "cuda")
    assert replays(other) == [3]


def test_a_closure_with_a_counter(device):
    def loop(model):
        calls = 0

        def deed(model, x, y):
            nonlocal calls
            calls += 1
            return y * calls

        model.deed = deed
        return train(model, device)

    compare(prepared(device, Doing(lambda *_: None)), loop, "changes calls")


def test_a_forward_that_writes_to_its_argument(device):
    model = prepared(device, nn.Sequential(nn.LeakyReLU(inplace=True), Residual()))

    def loop(model):
        batches = [images(step, device) for step in range(5)]
        return [model(x).detach() for x in batches], batches

    compare(model, loop, "writes to its arguments")


def test_an_argument_that_is_no_tensor(device):
    class Scaled(Residual):
        def forward(self, x, scales=(1,)):
            return super().forward(x) * float(scales[0])

    def loop(model):
        return [model(images(0, device), scales=np.full(1, step)).detach() for step in range(5)]

    compare(prepared(device, Scaled()), loop, "argument scales is a ndarray")


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_hook_is_called_for_as_long_as_it_is_there(device, everywhere):
    def loop(model):
        seen, outputs = [], train(model, device)
        for_all = nn.modules.module.register_module_forward_hook
        register = for_all if everywhere else model.head.register_forward_hook
        with register(lambda module, args, output: seen.append(output.detach().clone())):
            outputs += train(model, device)
        return outputs + train(model, device, range(5)), seen

    assert replays(compare(prepared(device), loop, "hook")) == [2]


def test_hooks_of_the_whole_model_and_of_parameters_need_no_eager_mode(device):
    def loop(model):
        seen = []
        model.register_forward_hook(lambda module, args, output: seen.append(output))
        model.conv.weight.register_hook(seen.append)
        train(model, device)
        return seen

    assert replays(compare(prepared(device), loop)) == [3]


def test_an_attribute_that_the_loop_keeps_changing(device):
    def loop(model):
        optimizer, outputs = sgd(model), []
        for step in range(12):
            model.calls = step
            outputs += train(model, device, [step], optimizer)
        return outputs

    compare(prepared(device, Doing(lambda m, x, y: y * m.calls)), loop, "calls keeps changing")


def test_shapes_that_never_come_again(device):
    def loop(model):
        return [model(torch.ones(size, 2, device=device)).detach() for size in range(1, 103)]

    model = prepared(device, nn.Linear(2, 2), example=torch.ones(1, 2, device=device))
    compare(model, loop, "keep changing in shape")


def penalized(model, x):
    (gradient,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    loss_of(gradient).backward()


def test_a_gradient_penalty(device):
    def loop(model):
        for step in range(5):
            penalized(model, images(step, device))

    compare(prepared(device), loop, "create_graph")


def test_a_gradient_penalty_on_a_replay_is_an_error(device):
    model = qatsync.use_cuda_graphs(prepared(device))
    for step in range(4):
        model(images(step, device).requires_grad_()).sum().backward()
    with pytest.raises(RuntimeError, match="no second derivative"):
        penalized(model, images(0, device))
