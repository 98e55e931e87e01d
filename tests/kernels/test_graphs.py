"""The kernels and an eager step's shortcuts under ``use_cuda_graphs`` and ``cached``."""

import pytest
import torch
from torch import nn

import qatsync
from tests.cuda_graphs import emulation
from tests.cuda_graphs.helpers import compare, loss_of, replays, sgd
from tests.kernels.test_gpu_forward import _short_tables, prepared  # noqa: F401


class TwoOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Conv2d(3, 1, 3), nn.BatchNorm2d(1), nn.Conv2d(1, 1, 1)

    def forward(self, x):
        features = self.norm(self.first(x))
        return features, self.last(features)


@pytest.mark.runs("many_weights._forward", "many_weights._backward")
def test_a_loss_that_takes_up_another_output_after_the_capture(device, monkeypatch):
    if device == "cpu":
        emulation.install(monkeypatch.setattr)
        emulation.record_kernels(monkeypatch.setattr)
    model, x = prepared(device, TwoOutputs())

    def loop(model):
        optimizer = sgd(model)
        for step in range(5):
            optimizer.zero_grad()
            sum(map(loss_of, model(x)[: 1 if step < 4 else 2])).backward()
            optimizer.step()

    assert replays(compare(model, loop, tolerance=1e-6)) == [2]


@pytest.mark.runs("statistics._move")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_cached_follows_statistics_that_a_kernel_has_moved(device, mode):
    model, x = prepared(device, TwoOutputs(), frozen=False)
    model(x)
    with qatsync.cached(model):
        with torch.no_grad():
            model.eval()(x)
        with mode():
            model.train()(x)
        with torch.no_grad():
            cached = model.eval()(x)
    torch.testing.assert_close(cached, model(x), rtol=0, atol=0)
