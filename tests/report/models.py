"""Small models that one range ruins, and a healthy one."""

import copy
import functools

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from qatsync.train.data import digits


def mixed_head():
    """The last convolution gives pixels and a logit."""
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 2, 1)).eval()
    model[2].weight.data[0] *= 600
    return model


class BoxHead(nn.Module):
    """As in YOLO: the mean of a distribution over 16 distances is taken by a convolution."""

    def __init__(self, frozen=True, eval_only=True):
        super().__init__()
        self.box, self.eval_only = nn.Conv2d(16, 16, 1, bias=False), eval_only
        self.box.weight.data[:] = torch.eye(16)[..., None, None]
        self.dfl = nn.Conv2d(16, 1, 1, bias=False).requires_grad_(not frozen)
        self.dfl.weight.data[:] = torch.arange(16.0).view(1, 16, 1, 1)

    def forward(self, x):
        y = self.box(x)
        return y if self.training and self.eval_only else 32 * self.dfl(y.softmax(1))


def peaked_logits():
    distance = 14 * torch.rand(16, 1, 8, 8)
    return -(torch.arange(16.0).view(1, 16, 1, 1) - distance).square().clamp(max=10)


def trained_digits():
    """The trainer's default model, and some images that it was not trained on."""
    return copy.deepcopy(_trained_digits())


@functools.cache
def _trained_digits():
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = (images.float().view(-1, 1, 8, 8).repeat(1, 3, 1, 1) - 8) / 4
    model = digits.network()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for x, y in zip(images[64:].split(32), labels[64:].split(32), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.eval(), images[:64]
