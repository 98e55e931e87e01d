"""Learned ranges: LSQ's gradient, applied to the logarithm of each scale.

Ranges stay buffers. The optimizer gets one flat parameter of *log-scale deltas*, stored as
``qatsync_nudges``. It is zero between steps, and its gradient is that of the loss by each
``log(scale)``. The commit multiplies each range by ``exp(delta)`` and zeroes the delta again. So
weight decay has nothing to act on, no step can make a scale negative, and the gradient needs no
factor that depends on the batch.
"""

import torch
from torch import Tensor

# Adam moves any parameter by about its learning rate, which is too slow for a logarithm. Steps
# are multiplied by this and gradients divided by it, which leaves SGD as it is.
GAIN = 10  # torch.compile(dynamic=True) would take a float for an input, and fail in backward
_LARGEST_STEP = 0.05
SMALLEST_CLIP = 0.05


def factors(deltas: Tensor) -> Tensor:
    return torch.exp((deltas.nan_to_num(0.0) * GAIN).clamp(-_LARGEST_STEP, _LARGEST_STEP))


def stretch_ranges(ranges: Tensor, by: Tensor, limits: Tensor) -> None:
    stretched = (ranges * by[:, None]).clamp(limits[:, :1], limits[:, 1:])
    # A width that is pushed one way for ever must stay a usable number.
    width = stretched.abs().amax(dim=1, keepdim=True)
    ranges.copy_(torch.where((width > 1e-20) & (width < 1e20), stretched, ranges))


def stretch_clips(clips: Tensor, by: Tensor) -> None:
    clips.mul_(by).clamp_(SMALLEST_CLIP, 1.0)
