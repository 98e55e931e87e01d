"""The job that needs no download: scikit-learn's handwritten digits, and a network for them."""

import numpy as np
from PIL import Image
from torch import Tensor, nn

from qatsync._imports import require

CLASSES = [str(digit) for digit in range(10)]


class Digits:
    """Every fourth image is held out for validation."""

    def __init__(self, train: bool) -> None:
        digits = require("sklearn.datasets", "train").load_digits()
        held_out = np.arange(len(digits.target)) % 4 == 0
        chosen = ~held_out if train else held_out
        self._pixels = np.rint(digits.images[chosen] * 255 / 16).astype(np.uint8)
        self.labels = digits.target[chosen].astype(np.int64)

    def name(self, index: int) -> str:
        return f"digit image {index}"

    def open(self, index: int) -> Image.Image:
        return Image.fromarray(self._pixels[index]).convert("RGB")


def _layer(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = _layer(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


def network(num_classes: int = 10) -> nn.Module:
    return nn.Sequential(
        _layer(3, 16),
        _layer(16, 32, stride=2),
        _Residual(32),
        _layer(32, 64, stride=2),
        _Residual(64),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, num_classes),
    )
