import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import qatsync
from qatsync.backends import compiled_silu, dispatch
from qatsync.formats.integer import Integer
from qatsync.formats.scaled import ActivationFormat
from tests.models import step

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on NaN
computed = pytest.mark.runs("gated._forward", "gated._backward")
looked_up = pytest.mark.runs("gated_codes._forward", "gated_codes._backward")


def block(device, dtype, in_place):
    """The first layer passes its input on, so that both routes give the SiLU the same values."""
    model = nn.Sequential(nn.Conv2d(5, 5, 1, groups=5), nn.SiLU(in_place), nn.Conv2d(5, 2, 1))
    nn.init.ones_(model[0].weight)
    x = (3 * torch.randn(3, 5, 13, 17)).to(device, dtype, memory_format=torch.channels_last)
    return qatsync.prepare(model.to(device, dtype), 0.6 * x), x


def run(model, x):
    seen, x = [], x.clone().requires_grad_()
    model[1].register_forward_hook(lambda _, args, output: seen.append((args[0], output)))
    model(x).sum().backward()
    qatsync.update_ranges(model)
    return *seen[0], x.grad, model.qatsync_ranges


@pytest.mark.parametrize("in_place", [False, True])
@computed
def test_matches_the_reference(device, dtype, by_reference, in_place):
    model, x = block(device, dtype, in_place)
    _, *expected = by_reference(run, copy.deepcopy(model), x)
    given, y, grad, ranges = run(model, x)
    assert "Gated" in y.grad_fn.name()
    assert (y is given) == in_place
    assert y.stride() == x.stride()
    # Two sigmoids may differ in the last place, and so now and then by a code.
    assert (y != expected[0]).float().mean() < 0.01
    assert ((grad - expected[1]).abs() > 0.02 * expected[1].abs().max()).float().mean() < 0.01
    assert 0 < (grad == 0).float().mean() < 0.5
    torch.testing.assert_close(ranges, expected[2], rtol=0.01, atol=1e-4)


@computed
def test_a_commit_between_forward_and_backward_changes_no_gradient(device):
    model, x = block(device, torch.float32, True)
    expected = run(copy.deepcopy(model), x)[2]
    loss = model(x.requires_grad_()).sum()
    model.qatsync_ranges.mul_(0.1)
    assert torch.equal(torch.autograd.grad(loss, x)[0], expected)


@pytest.mark.parametrize("way", ["apart", "in place", "in a view"])
@pytest.mark.parametrize("frozen", [False, True])
@computed
def test_a_gradient_penalty(device, by_reference, way, frozen):
    """Before a frozen layer, nothing but the SiLU's input leads to the second derivative."""

    def gradients(model):
        leaf = x.clone().requires_grad_()
        y = model(leaf)
        (slope,) = torch.autograd.grad(y.sum(), leaf, create_graph=True)
        return torch.autograd.grad(slope.square().sum() + y.sum(), [leaf, model[0].weight])

    view = nn.Identity()
    layers = nn.Conv1d(2, 2, 1), view, nn.SiLU(way != "apart"), nn.Conv1d(2, 2, 1)
    x = 3 * torch.randn(2, 2, 4, device=device)
    model = qatsync.prepare(nn.Sequential(*layers).to(device), 0.6 * x)
    if way == "in a view":
        view.register_forward_hook(lambda _, args, y: y.view(y.shape))
    model[3].requires_grad_(not frozen)
    torch.testing.assert_close(
        gradients(model), by_reference(gradients, model), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("in_place", [False, True])
@computed
@looked_up
def test_a_compiled_graph_runs_the_kernel(device, in_place):
    torch.compiler.reset()
    model, x = block(device, torch.float32, in_place)
    twin, counter = copy.deepcopy(model), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(twin, backend=counter, fullgraph=True)
    for factor in (1, 2, 3):
        assert step(compiled, factor * x) == pytest.approx(step(model, factor * x), rel=1e-4)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)
    (graph,) = counter.graphs
    (call,) = [node for node in graph.graph.nodes if "qatsync.silu" in str(node.target)]
    assert "silu_of_sum" in str(call.target), "backward keeps the values, and not the codes"


@computed
@looked_up
def test_the_inputs_codes_give_the_gradient_that_its_values_do(device, dtype):
    ranges = torch.tensor([[0.0, 1.0], [-0.3, 4.0], [-5.0, 7.0]], device=device)
    x, grad = (4 * torch.randn(2, 2, 10, 30, 5)).to(device, dtype).movedim(-1, 2)
    x.requires_grad_()
    rounded = dispatch.activation(x, ranges, None, 2, ActivationFormat(Integer(0, 255)))
    outputs = [
        compiled_silu.silu_of_sum(x, x, None, None, ranges, None, [2, 0, 1], [0, 255]),
        compiled_silu.silu(rounded, ranges, None, [0, 1], [0, 255]),
    ]
    assert outputs[0].grad_fn.saved_tensors[0].dtype == torch.uint8
    assert torch.equal(*(torch.autograd.grad(y, x, grad)[0] for y in outputs))
