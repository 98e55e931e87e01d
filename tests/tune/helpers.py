import copy

import torch
from torch import nn
from torch.nn import functional as F

import qatsync
from qatsync._examples import as_call
from tests.models import logits, relative_error


def smooth_images(count, channels=3, size=8):
    """Neighbouring pixels are alike, as in photos. In white noise there is nothing to exploit."""
    coarse = torch.randn(count, channels, 3, 3)
    return F.interpolate(coarse, size, mode="bilinear") + 0.05 * torch.randn(count, 1, size, size)


def features(count, width=32, rank=6):
    mixing = torch.randn(rank, width, generator=torch.Generator().manual_seed(1))
    return torch.randn(count, rank) @ mixing + 0.05 * torch.randn(count, width)


def cnn():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8, momentum=1.0), nn.ReLU(inplace=True)),
        *(nn.Conv2d(8, 16, 3, bias=False), nn.BatchNorm2d(16, momentum=1.0), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(64, 10)),
    )
    model(smooth_images(64))
    return model.eval()


def mlp(between=nn.ReLU):
    return nn.Sequential(nn.Linear(32, 32), between(), nn.Linear(32, 16)).eval()


@torch.no_grad()
def with_outliers(first, readers, size=100.0):
    """Two channels become far larger, and their weights as much smaller."""
    for parameter in first.parameters():
        parameter[:2] *= size
    for reader in readers:
        reader.weight[:, :2] /= size


class PostNorm(nn.Module):
    """As in BERT, the norm also feeds the residual, so it cannot take the factors."""

    def __init__(self):
        super().__init__()
        self.norm, self.last = nn.LayerNorm(32), nn.LayerNorm(32)
        self.query, self.key = nn.Linear(32, 32), nn.Linear(32, 32, bias=False)
        with_outliers(self.norm, [self.query, self.key])

    def forward(self, x):
        x = self.norm(x)
        return self.last(x * 1e-3 + self.query(x) * self.key(x).tanh())


@torch.no_grad()
def output(model, example):
    args, kwargs = as_call(example)
    return logits(model(*args, **kwargs))


def calibrated(plain, batches, recipe="int8", **options):
    model = qatsync.prepare(copy.deepcopy(plain), batches[0], recipe, **options)
    with qatsync.calibrate(model):
        for batch in batches:
            output(model, batch)
    return model


def tuned(plain, batches, recipe="int8", target="onnxruntime", **options):
    model = qatsync.prepare(copy.deepcopy(plain), batches[0], recipe, target=target)
    usual = {"progress": False, "float_if_faster": False}  # all of these layers are tiny
    return model, qatsync.tune(model, batches, **usual | options)


def error(model, plain, example):
    return relative_error(output(model, example), output(plain, example))


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert torch.equal(actual[key], value), key


def codes(model):
    return {each.name: each.codes for each in qatsync.quantized_weights(model)}
