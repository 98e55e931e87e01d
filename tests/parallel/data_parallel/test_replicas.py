"""A replica behaves as the original does, and follows it between calls."""

import copy
import functools
import gc
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import qatsync
from tests.parallel.data_parallel.helpers import (
    Net,
    as_unwrapped,
    close,
    pair,
    same_state,
    warns_once,
)


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def tied():
    model = mlp()
    model[2].weight = model[0].weight
    return model


def reads_parameters():
    def forward(self, x):
        first = next(self.parameters())
        assert isinstance(first, nn.Parameter)
        assert first.device == x.device
        return self.inner(x) * first.sum()

    return Net(forward, inner=mlp())


def normed(norm):
    model = mlp()
    norm(model[0])
    if "weight" in vars(model[0]):  # so that deepcopy takes it
        model[0].weight = model[0].weight.detach()
    return model


# Over the whole weight, since torch's CUDA kernel for rows has only float32's precision.
weight_norm = functools.partial(parametrizations.weight_norm, dim=None)


def hooked():
    model = mlp()
    model[0].register_forward_pre_hook(lambda module, args: args[0] * module.bias)
    model[2].register_forward_hook(lambda module, args, out: out + module.weight.sum())
    model[2].register_full_backward_hook(lambda module, given, _: (given[0] * 2,))
    return model


MODELS = {
    "reads parameters": reads_parameters,
    "tied": tied,
    "hooks": hooked,
    "weight norm": lambda: normed(weight_norm),
    "spectral norm": lambda: normed(parametrizations.spectral_norm),
    "old weight norm": lambda: normed(functools.partial(nn.utils.weight_norm, dim=None)),
    "old spectral norm": lambda: normed(nn.utils.spectral_norm),
    "unused": lambda: Net(lambda self, x: self.a(x), a=mlp(), b=mlp()),
    "plain tensor": lambda: Net(lambda self, x: self.a(x) * self.t, a=mlp(), t=torch.tensor(3.0)),
    "sparse buffer": lambda: Net(
        lambda self, x: self.a(x) @ self.s.to_dense(), {"s": torch.eye(4).to_sparse()}, a=mlp()
    ),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", MODELS)
def test_training_is_as_unwrapped(devices, name):
    wrapper, reference = pair(MODELS[name](), devices)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (wrapper, reference)]
    for rows in (4, 5, 8):
        as_unwrapped(wrapper, reference, torch.randn(rows, 4))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def test_a_model_that_works_in_place_on_its_input(devices):
    wrapper, reference = pair(nn.Sequential(nn.ReLU(inplace=True), mlp()), devices)
    x = torch.randn(5, 4)
    with warns_once("changes its argument input"):
        for model in (wrapper, reference):
            model(x.clone()).sin().sum().backward()
    same_state(wrapper.module, reference)


CHANGES = {
    "data in place": lambda m: m[0].weight.data.mul_(2),
    "data replaced": lambda m: setattr(m[0].weight, "data", m[0].weight.data * 2),
    "data transposed": lambda m: setattr(m[0].weight, "data", m[0].weight.data.t()),
    "parameter replaced": lambda m: setattr(m[0], "bias", nn.Parameter(m[0].bias.detach() + 1)),
    "parameter removed": lambda m: setattr(m[0], "bias", None),
    "frozen": lambda m: m[0].requires_grad_(False),
    "unfrozen": lambda m: m[2].requires_grad_(True),
    "layer replaced": lambda m: m.__setitem__(1, nn.Sigmoid()),
    "attribute": lambda m: setattr(m[1], "negative_slope", 0.5),
    "hook": lambda m: m[1].register_forward_hook(lambda *args: args[2] * 3),
    "eval": lambda m: m.eval(),
    "buffer data": lambda m: m[3].running_mean.data.add_(1),
    "parametrized": lambda m: weight_norm(m[0]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_replicas_follow_the_original(devices, name):
    frozen = nn.Linear(4, 4).requires_grad_(False)
    model = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(), frozen, nn.BatchNorm1d(4))
    wrapper, reference = pair(model, devices)
    for _ in range(2):
        as_unwrapped(wrapper, reference, torch.randn(5, 4))
    for each in (model, reference):
        each.zero_grad()
        CHANGES[name](each)
    for _ in range(2):
        as_unwrapped(wrapper, reference, torch.randn(5, 4))


def test_a_fused_optimizer_is_followed(devices):
    wrapper, reference = pair(mlp(), devices)
    optimizers = [torch.optim.Adam(m.parameters(), 0.1, fused=True) for m in (wrapper, reference)]
    x = torch.randn(5, 4)
    as_unwrapped(wrapper, reference, x)
    for optimizer in optimizers:
        optimizer.step()
    close(wrapper(x), reference(x), 1e-5)


def test_replicas_and_their_memory_last():
    seen = []
    model = Net(lambda self, x: seen.append((self, self.a.weight)) or self.a(x), a=nn.Linear(4, 4))
    wrapper = qatsync.DataParallel(model, ["cpu", "cpu"])
    for _ in range(2):
        wrapper(torch.randn(3, 4)).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert list(map(id, sum(seen[:2], ()))) == list(map(id, sum(seen[2:], ())))
    assert seen[1][1].data_ptr() != model.a.weight.data_ptr()


class Labelled(functools.partial):
    def __new__(cls, label, *args):
        self = super().__new__(cls, *args)
        self.label = label
        return self


def test_stored_callables_use_the_replica(devices):
    def forward(self, x):
        for get in (self.method, self.partial, self.closure, self.default, self.table["get"]):
            assert get() is self.a.weight
        assert (type(self.partial), self.partial.label) == (Labelled, "kept")
        assert self.layers[0] is self.a
        return self.a(x)

    model = Net(forward, a=nn.Linear(4, 4)).to(devices[0])
    model.method = functools.partial(model.get_parameter, "a.weight")
    model.partial = Labelled("kept", getattr, model.a, "weight")
    model.closure = lambda: model.a.weight
    model.default = lambda layer=model.a: layer.weight
    model.table, model.layers = {"get": model.closure}, [model.a]
    x = torch.randn(3, 4, device=devices[0])
    close(qatsync.DataParallel(model, devices)(x), model(x))


def test_a_hook_sees_each_row_once_even_when_a_trial_runs():
    seen = []
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].register_forward_hook(lambda module, args, out: seen.append(out))
    output = qatsync.DataParallel(model, ["cpu", "cpu"])(torch.randn(4, 2))
    close(torch.cat(seen), output)


def test_two_forwards_and_an_evaluation_before_one_backward(devices):
    wrapper, reference = pair(nn.Sequential(mlp(), nn.BatchNorm1d(4)), devices)
    x, y = torch.randn(2, 5, 4)
    for model in (wrapper, reference):
        with torch.inference_mode():
            model(x)
        loss = model(x).sin().sum()
        with torch.no_grad():
            model(y)
        (loss + model(y).cos().sum()).backward()
    same_state(wrapper.module, reference)


def test_a_gradient_penalty(devices):
    wrapper, reference = pair(nn.Sequential(mlp(), nn.BatchNorm1d(4)), devices)
    x = torch.randn(5, 4, requires_grad=True)
    for model in (wrapper, reference):
        (grad,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        grad.square().sum().backward()
    same_state(wrapper.module, reference)


def test_sparse_gradients(devices):
    wrapper, reference = pair(nn.Embedding(9, 4, sparse=True), devices)
    for model in (wrapper, reference):
        model(torch.tensor([1, 2, 2])).sin().sum().backward()
    assert wrapper.module.weight.grad.is_sparse
    close(wrapper.module.weight.grad.to_dense(), reference.weight.grad.to_dense())


def test_lazy_layers(devices):
    model = nn.Sequential(nn.LazyLinear(4, device=devices[0]))
    wrapper, x = qatsync.DataParallel(model, devices), torch.randn(3, 2, device=devices[0])
    close([wrapper(x), wrapper(x)], [model(x)] * 2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_used_wrapper_can_be_copied(duplicate):
    wrapper, reference = pair(mlp(), ["cpu", "cpu"])
    wrapper(torch.randn(3, 4))
    other = duplicate(wrapper)
    wrapper.module[0].weight.data.zero_()
    as_unwrapped(other, reference, torch.randn(3, 4))


def test_threads_end_with_the_wrapper():
    before = set(threading.enumerate())
    wrapper = qatsync.DataParallel(mlp(), ["cpu"] * 3)
    wrapper(torch.randn(3, 4))
    started = set(threading.enumerate()) - before
    assert len(started) == 2
    del wrapper
    gc.collect()
    for thread in started:
        thread.join(10)
        assert not thread.is_alive()
