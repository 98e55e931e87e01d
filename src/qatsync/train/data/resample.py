"""Crop, resize and flip a whole batch with two matrix products, on any device.

Each image gets its own matrices, built from the filters Pillow uses, so the result is what
``augment.training_view`` gives up to rounding. Nothing here waits for the device.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from qatsync.train.data.augment import PADDING
from qatsync.train.data.preprocessing import Size, height_and_width


def _cubic(x: Tensor) -> Tensor:
    x = x.abs()
    inner = (1.5 * x - 2.5) * x * x + 1
    return torch.where(x < 1, inner, -0.5 * (x - 1) * (x - 2) ** 2 * (x < 2))


_FILTERS: dict[str, Callable[[Tensor], Tensor]] = {
    "bilinear": lambda x: (1 - x.abs()).clamp_min(0),
    "bicubic": _cubic,
    "box": lambda x: ((x > -0.5) & (x <= 0.5)).to(x.dtype),
    "hamming": lambda x: x.sinc() * (0.54 + 0.46 * (math.pi * x).cos()) * (x.abs() < 1),
    "lanczos": lambda x: x.sinc() * (x / 3).sinc() * (x.abs() < 3),
}


def resample(images: Tensor, crops: Tensor, size: Size, interpolation: str) -> Tensor:
    """(N, H, W, 3) uint8 and rows from ``augment.crops`` to (N, *size, 3) in 0 to 255."""
    count, height, width, _ = images.shape
    crops = crops.float()
    new_height, new_width = height_and_width(size)
    weights = {
        side: _weights(crops[:, 0:2], crops[:, 2:4], side, max(height, width), interpolation)
        for side in {new_height, new_width}
    }
    columns, rows = weights[new_width][:, 0, :, :width], weights[new_height][:, 1, :, :height]
    columns = torch.where(crops[:, 4, None, None] > 0, columns.flip(1), columns)
    x = images.transpose(1, 2).float().reshape(count, width, height * 3)
    x = columns.bmm(x).clamp_(0, 255).view(count, new_width, height, 3)
    x = rows.bmm(x.transpose(1, 2).reshape(count, height, new_width * 3))
    return x.clamp_(0, 255).view(count, new_height, new_width, 3)


def _weights(start: Tensor, length: Tensor, side: int, source: int, interpolation: str) -> Tensor:
    """What each source pixel gives to each output pixel, on both axes: (N, 2, side, source)."""
    start, length = start[..., None, None], length[..., None, None]
    # A crop may reach into black padding, which takes its part of the weight and adds nothing.
    margin = math.ceil(source * PADDING)
    pixel = torch.arange(-margin, source + margin, device=start.device) - start
    output = torch.arange(side, device=start.device)[:, None]
    # Distances are whole numbers in units of 1 / (2 * side) pixels, so ties break exactly.
    distance = (2 * pixel + 1) * side - (2 * output + 1) * length
    if interpolation.startswith("nearest"):
        weights = _FILTERS["box"](distance / (2 * side))
    else:
        weights = _FILTERS[interpolation](distance / (2 * length.clamp_min(side)))
    weights = weights * ((pixel >= 0) & (pixel < length))
    return (weights / weights.sum(-1, keepdim=True))[..., margin : margin + source]
