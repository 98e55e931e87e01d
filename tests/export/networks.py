"""Random convolutional networks, from images to eight channels."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.export.helpers import Net

_WIDTH = 8


def _conv(rng, inputs=_WIDTH):
    size, dilation = rng.choice([(1, 1), (3, 1), (3, 2)])
    groups = rng.choice([1, 1, 2, _WIDTH]) if inputs == _WIDTH else 1
    options = {"padding": dilation * (size // 2), "dilation": dilation, "groups": groups}
    layers = [nn.Conv2d(inputs, _WIDTH, size, bias=rng.random() < 0.5, **options)]
    if rng.random() < 0.6:
        layers.append(nn.BatchNorm2d(_WIDTH))
    in_place = [nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.LeakyReLU, nn.Hardtanh]
    if rng.random() < 0.6:
        return nn.Sequential(*layers, rng.choice(in_place)(inplace=rng.random() < 0.5))
    return nn.Sequential(*layers, rng.choice([nn.Identity, nn.GELU, nn.Sigmoid, nn.Tanh])())


def _halves(net, x):
    a, b = x.chunk(2, dim=1)
    return net.a(a) + net.b(b)


def _block(rng):
    two = {"a": _conv(rng), "b": _conv(rng)}
    blocks = [
        lambda: _conv(rng),
        lambda: Net(lambda net, x: net.a(x) + x, a=_conv(rng)),
        lambda: Net(lambda net, x: F.relu(net.a(x) + net.b(x)), **two),
        lambda: Net(lambda net, x: net.a(x) * net.b(F.adaptive_avg_pool2d(x, 1)).sigmoid(), **two),
        lambda: Net(lambda n, x: n.c(torch.cat([n.a(x), x, n.b(x)], 1)), c=_conv(rng, 24), **two),
        lambda: Net(_halves, a=_conv(rng, 4), b=_conv(rng, 4)),
        lambda: Net(lambda net, x: net.a(net.a(x)), a=_conv(rng)),
        lambda: Net(lambda n, x: n.a(x.movedim(1, -1)).movedim(-1, 1), a=nn.Linear(8, 8)),
        lambda: nn.ConvTranspose2d(_WIDTH, _WIDTH, 2),
        lambda: nn.MaxPool2d(3, rng.choice([1, 2]), 1, ceil_mode=rng.random() < 0.5),
        lambda: nn.AvgPool2d(3, rng.choice([1, 2]), 1, rng.random() < 0.5, rng.random() < 0.5),
        lambda: nn.Upsample(scale_factor=2, mode=rng.choice(["nearest", "bilinear"])),
        lambda: rng.choice([nn.ZeroPad2d, nn.ReplicationPad2d])((0, 1, 1, 0)),
        lambda: nn.ConstantPad2d(1, 0.7),
        lambda: nn.GroupNorm(2, _WIDTH),
    ]
    return rng.choice(blocks)()


def random_layers(rng):
    return [_conv(rng, 3), *(_block(rng) for _ in range(5)), _conv(rng)]
