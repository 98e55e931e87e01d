"""A model whose layers were fused or merged after prepare ships on integers once refreshed."""

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

import qatsync
from tests.export.helpers import (
    FLOAT_LAYERS,
    assert_lockstep,
    calibrated,
    call,
    kernels,
    with_live_statistics,
)
from tests.models import relative_error


class Fused(nn.Module):
    """As Ultralytics does it: a new convolution, no batch norm, and another forward."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)

    def forward(self, x):
        return nn.functional.silu(self.norm(self.conv(x)))

    def forward_merged(self, x):
        return nn.functional.silu(self.conv(x))

    def merge(self):
        self.conv = fuse_conv_bn_eval(self.conv, self.norm)
        del self.norm
        self.forward = self.forward_merged


class Branches(nn.Module):
    """RepVGG's block."""

    def __init__(self):
        super().__init__()
        self.wide = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8))
        self.narrow = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))
        self.merged = None

    def forward(self, x):
        return (self.wide(x) + self.narrow(x) if self.merged is None else self.merged(x)).relu()

    def merge(self):
        wide, narrow = fuse_conv_bn_eval(*self.wide), fuse_conv_bn_eval(*self.narrow)
        self.merged = nn.Conv2d(8, 8, 3, padding=1)
        self.merged.weight.data = wide.weight.data + nn.functional.pad(narrow.weight.data, [1] * 4)
        self.merged.bias.data = wide.bias.data + narrow.bias.data
        del self.wide, self.narrow


class Adapted(nn.Module):
    """A low-rank adapter, which is merged in place."""

    def __init__(self):
        super().__init__()
        self.base = nn.Conv2d(8, 8, 1)
        self.adapter = nn.Sequential(nn.Conv2d(8, 2, 1, bias=False), nn.Conv2d(2, 8, 1, bias=False))

    def forward(self, x):
        return self.base(x) if self.adapter is None else self.base(x) + self.adapter(x)

    def merge(self):
        down, up = (layer.weight.data.flatten(1) for layer in self.adapter)
        self.base.weight.data += (up @ down)[..., None, None]
        self.adapter = None


def test_merged_layers_ship_on_integer_kernels(ship, path):
    blocks = [Fused(), Branches(), Adapted()]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
    x = torch.randn(8, 8, 6, 6)
    expected = call(with_live_statistics(model, x), x)
    calibrated(model, x)
    for block in blocks:
        block.merge()
    assert qatsync.refresh(model, x) == []  # each site that is left sees the tensor that it saw
    file = ship(model, x, dynamic_axes={})
    assert_lockstep(path, model, x)
    assert relative_error(file(x), expected) < 0.03
    found = kernels(path)
    assert (found["QLinearConv"], found["QGemm"], found["QuantizeLinear"]) == (3, 1, 1)
    assert found.keys().isdisjoint({*FLOAT_LAYERS, "BatchNormalization", "DequantizeLinear"})
