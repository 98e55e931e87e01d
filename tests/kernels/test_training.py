"""The kernels inside whole models."""

import copy

import pytest
import torch
from torch import nn

import qatsync
from tests.models import KINDS, Residual, relative_error, step


def gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.runs("activation._forward", "activation._backward", "rows._forward")
def test_a_step_matches_the_reference(device, by_reference, frozen, paths):
    x = torch.randn(4, 3, 8, 8, device=device)
    model = qatsync.prepare(Residual().to(device), x)
    qatsync.freeze(model, ranges=False, batch_norm=frozen)
    twin, sites = copy.deepcopy(model), len(qatsync.ranges(model))
    paths.clear()
    assert step(model, 1.5 * x) == pytest.approx(by_reference(step, twin, 1.5 * x), rel=1e-3)
    assert paths.count("activation._forward") == sites
    assert paths.count("activation._backward") == sites - 1  # the input needs no gradient
    assert ("folding._backward" if frozen else "statistics._move") in paths
    assert relative_error(gradients(model), gradients(twin)) < 0.01
    torch.testing.assert_close(model.qatsync_ranges, twin.qatsync_ranges, rtol=1e-2, atol=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", ["mobilenet_v2", "tf_efficientnet", "vit"])
@pytest.mark.runs("activation._forward", "activation._backward", "rows._forward")
def test_autocast_steps_never_wait_for_the_gpu(device, name, frozen, precision):
    x = KINDS[name].example(8)[0].cuda().contiguous(memory_format=torch.channels_last)
    model = qatsync.prepare(KINDS[name].build().to("cuda", memory_format=torch.channels_last), x)
    qatsync.freeze(model, ranges=False, batch_norm=frozen)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", precision):
            output = model(x)
        output.float().square().mean().backward()
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert output.dtype == precision
    assert gradients(model).isfinite().all()
    assert model.qatsync_updates.min() == 1


@pytest.mark.cuda
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.runs("activation._forward", "activation._backward", "rows._forward")
def test_a_whole_step_replays_from_a_cuda_graph(device, frozen):
    x = torch.randn(4, 3, 8, 8, device="cuda")
    model = qatsync.prepare(Residual().cuda(), x)
    qatsync.freeze(model, ranges=False, batch_norm=frozen)
    twin = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def one_step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        one_step()
        torch.cuda.synchronize()
    step(twin, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        one_step()
    for _ in range(3):
        x.mul_(2)
        graph.replay()
        step(twin, x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-2, atol=1e-3)


@pytest.mark.runs("activation._forward", "activation._backward", "rows._forward")
def test_gradient_penalty_through_a_folded_layer(device, by_reference):
    x = torch.randn(4, 3, 8, 8, device=device, requires_grad=True)
    model = qatsync.prepare(Residual().to(device), x.detach())
    qatsync.freeze(model)

    def penalty_gradients():
        model.zero_grad()
        wanted = [x, model.conv.weight, model.norm.weight]
        slopes = torch.autograd.grad(model(x).square().sum(), wanted, create_graph=True)
        sum(slope.square().sum() for slope in slopes).backward()
        return gradients(model)

    assert relative_error(penalty_gradients(), by_reference(penalty_gradients)) < 0.02


@pytest.mark.cuda
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.runs("gated._forward")
def test_the_compilers_own_cuda_graphs_follow_the_eager_model(device, frozen):
    torch.compiler.reset()
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(inplace=True), nn.Conv2d(8, 4, 1)
    x = torch.randn(16, 3, 8, 8, device="cuda").contiguous(memory_format=torch.channels_last)
    model = qatsync.prepare(nn.Sequential(*layers).to("cuda", memory_format=torch.channels_last), x)
    qatsync.freeze(model, ranges=False, batch_norm=frozen)
    twin = copy.deepcopy(model)
    fast = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for factor in range(1, 7):
        assert step(fast, factor * x) == pytest.approx(step(twin, factor * x), rel=0.02)
    assert model.qatsync_updates.min() == 6
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-2, atol=2e-3)
