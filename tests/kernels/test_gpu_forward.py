"""The shortcuts of an eager training forward, which begin with a model's second step."""

import copy

import pytest
import torch
import triton.language as tl
from torch import nn
from torch.utils.checkpoint import checkpoint

import qatsync
from qatsync.backends.triton import eager_sites, many_weights
from qatsync.runtime.gpu_forward import GpuForward

pytestmark = pytest.mark.runs("many_weights._forward")
SLOW = pytest.mark.slow
WEIGHTS_ONLY = qatsync.Recipe(activations=None)


@pytest.fixture(autouse=True)
def _short_tables(monkeypatch):
    """Triton's interpreter takes milliseconds for each column."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(many_weights, "MOST_LAYERS", 3)
        monkeypatch.setattr(many_weights, "_LAYERS", tl.constexpr(3))
        monkeypatch.setattr(eager_sites.EagerSites, "bias_rows", lambda _, x, w: 2 * (len(w) == 8))


class Net(nn.Module):
    """Few channels, since Triton's interpreter takes long for each."""

    def __init__(self, between=lambda model, x: x):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.ReLU6(inplace=True))
        self.second = nn.Sequential(nn.Conv2d(2, 3, 2, bias=False), nn.BatchNorm2d(3), nn.ReLU())
        self.last, self.between = nn.Conv2d(3, 1, 1), between
        for norm in (self.first[1], self.second[1]):
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)

    def forward(self, x):
        return self.last(self.second(self.between(self, self.first(x))))


def prepared(device, model, frozen=True, recipe=WEIGHTS_ONLY):
    x = torch.randn(2, 3, 5, 5, device=device).contiguous(memory_format=torch.channels_last)
    qatsync.prepare(model.to(device, memory_format=torch.channels_last), x, recipe)
    qatsync.freeze(model, ranges=False, batch_norm=frozen)
    return model, x


@pytest.fixture
def compare(monkeypatch):
    """``step(model)`` must do the same on its second call, with the shortcuts and without."""

    def second_step(model, step):
        model(torch.ones(2, 5, 5, 3, device=model.qatsync_ranges.device).movedim(-1, 1))
        returned = step(model)
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        return returned, gradients, model.state_dict(), model._qatsync_pending

    def compare(model, step, tolerance=1e-4):
        with monkeypatch.context() as patch:
            patch.setattr(GpuForward, "of", lambda root: None)
            expected = second_step(copy.deepcopy(model), step)
        actual = second_step(model, step)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return compare


def backward(output):
    output.float().sin().sum().backward()
    return output


@pytest.mark.parametrize(("frozen", "recipe"), [(False, "int8"), (True, "int8"), (True, "w4a4")])
def test_all_weights_take_one_launch_each_way(device, compare, paths, frozen, recipe):
    model, x = prepared(device, Net(), frozen, recipe)
    if recipe == "w4a4":
        model.qatsync_clips.uniform_(0.5, 1)

    def step(model):
        paths.clear()
        return backward(model(x))

    compare(model, step)
    others = [path for path in paths if not path.startswith("activation")]
    assert others == ["many_weights._forward", "many_weights._backward"]


class Wide(nn.Module):
    """With channels enough for a quantizer to add the bias: after a clamp, and after a norm."""

    def __init__(self, inplace):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
        self.second = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8))
        self.relu, self.last, self.peeks = nn.ReLU(inplace), nn.Conv2d(8, 1, 1), False

    def forward(self, x):
        normalised = self.norm(self.first(x))
        early = normalised.mean() if self.peeks == "before" else 0
        y = self.last(self.second(self.relu(normalised)))
        return y + early + (normalised.mean() if self.peeks == "after" else 0)


@pytest.mark.runs("eager_sites._backward")
@pytest.mark.parametrize(
    ("inplace", "peeks"),
    [
        (True, "after"),
        *(pytest.param(*case, marks=SLOW) for case in [(False, "after"), (True, "before")]),
    ],
)
def test_a_quantizer_adds_the_folded_bias(device, compare, paths, inplace, peeks):
    def step(model):
        model.peeks = peeks
        paths.clear()
        return backward(model(x))

    model, x = prepared(device, Wide(inplace), recipe="int8")
    compare(model, step)
    assert paths.count("eager_sites._backward") == (1 if peeks == "before" else 2)


def test_only_what_trains_gets_a_gradient(device, compare):
    def between(model, x):
        assert not x.requires_grad or model.first[0].weight.requires_grad
        return x

    def step(model):
        for frozen in (model.first, model.second[0], model.second[1].weight):
            frozen.requires_grad_(False)
        return backward(model(x))

    model, x = prepared(device, Net(between))
    compare(model, step)


def through_data(model, x):
    model.second[0].weight.data.mul_(-1)
    return x


def in_place(model, x):
    with torch.no_grad():
        model.second[1].weight.mul_(2)
    return x


def replaced(model, x):
    model.second[1].running_var = model.second[1].running_var * 2
    return x


@pytest.mark.parametrize("write", [through_data, in_place, replaced])
def test_a_write_in_the_middle_of_a_forward_is_seen(device, compare, write):
    def step(model):
        model.between = write
        return backward(model(x))

    model, x = prepared(device, Net())
    compare(model, step)


def test_a_checkpoint_recomputes_what_it_saved(device, compare):
    class Checkpointed(Net):
        def forward(self, x):
            return self.last(checkpoint(self.second, self.first(x), use_reentrant=False))

    model, x = prepared(device, Checkpointed())
    compare(model, lambda model: backward(model(x)))


class Apart(Net):
    def forward(self, x, both=True):
        return self.first(x), self.second(x[:, :2]) if both else None


def test_a_layer_that_is_skipped_has_no_gradient(device, compare):
    model, x = prepared(device, Apart())
    compare(model, lambda model: backward(model(x, both=False)[0]))
    assert model.second[0].weight.grad is None


def test_separate_backwards_with_a_step_between_them(device, compare):
    def step(model):
        first, second = model(x)
        backward(first)
        with torch.no_grad():
            model.first[0].weight.mul_(2)
        return backward(second)

    model, x = prepared(device, Apart())
    compare(model, step)
    output = model(x)[0]
    with torch.no_grad():
        model.first[0].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        backward(output)


def test_weights_that_move_in_memory_before_backward(device, compare):
    def step(model):
        output = model(x)
        for parameter in model.parameters():
            old, parameter.data = parameter.data, parameter.data.clone()
            old.zero_()
        return backward(output)

    model, x = prepared(device, Net())
    compare(model, step)


@pytest.mark.parametrize("wide", [False, pytest.param(True, marks=SLOW)])
def test_a_gradient_penalty(device, compare, wide):
    def step(model):
        wanted = [x.requires_grad_(), next(model.first.parameters()), *model.second[1].parameters()]
        slopes = torch.autograd.grad(model(x).square().sum(), wanted, create_graph=True)
        sum(slope.square().mean() for slope in slopes).backward()

    model, x = prepared(device, Wide(True), recipe="int8") if wide else prepared(device, Net())
    compare(model, step, 1e-3)


def test_a_forward_that_reads_the_count_of_batches(device, compare):
    def step(model):
        model.between = lambda model, x: x * model.first[1].num_batches_tracked
        return model(x)

    model, x = prepared(device, Net(), frozen=False)
    compare(model, step)


def test_an_overflow_leaves_the_running_statistics_finite(device, compare):
    def overflows(model, x):
        return x * torch.tensor([1, torch.inf], device=device).view(2, 1, 1)

    def step(model):
        model.between = overflows
        return model(x)

    model, x = prepared(device, Net(), frozen=False)
    compare(model, step)
    assert all(buffer.isfinite().all() for buffer in model.second.buffers())
