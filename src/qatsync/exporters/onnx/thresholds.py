"""An int32 bias and a scale under which a convolution writes the 4-bit codes of a float bias.

Sums are integers, and a channel's code changes at only 15 of them. Rounding the bias would move
some of those thresholds, and a slightly different scale can move them back. That works best far
from zero, where a change of scale shifts all thresholds and hardly spreads them. So the kernel
gets the zero point 255, and its bias takes as much away again.
"""

from dataclasses import replace

import numpy as np

from qatsync.exporters.codes import LARGEST_BIAS, Codes
from qatsync.exporters.markers import ActivationMark

ZERO_POINT = 255
MOST_INPUTS = 2**19  # whose products, at up to 15 * 127 each, leave int32 room for any bias
_SHIFTS = np.arange(-16, 17)[:, None]  # the biases that are tried, in steps from the nearest


def fit(
    weight: Codes, bias: np.ndarray, input_scale: float, output: ActivationMark, gain: int
) -> tuple[Codes, np.ndarray]:
    """The weight and bias for a kernel whose output has ``ZERO_POINT``.

    Args:
        gain: By which the codes will be widened, so that the bias has steps of ``1 / gain`` sums.
    """
    low, high = (int(end) - ZERO_POINT for end in output.code_limits())
    scale = np.broadcast_to(weight.scale.ravel(), bias.shape).astype(np.float64)
    bias = bias.astype(np.float64) - (ZERO_POINT - output.zero_point) * output.scale
    # In units of the sum: the bias, and the width of an output code.
    offset, width = bias / (input_scale * scale), output.scale / (input_scale * scale)
    # In the other channels the bias dwarfs the weights, and no sum comes near a threshold.
    live = np.maximum(np.abs(offset), ZERO_POINT * width) * gain < LARGEST_BIAS / 2
    if low < high and live.any():
        channels = _Channels(np.arange(low, high) + 0.5, offset[live], width[live], gain)
        steps, scale[live] = channels.best(input_scale, output.scale)
        bias[live] = steps / gain * np.float32(input_scale) * scale[live]
    shape = (-1, *[1] * (weight.codes.ndim - 1))
    return replace(weight, scale=scale.astype(np.float32).reshape(shape)), bias


class _Channels:
    """Arrays have an axis for the thresholds, the candidate biases and the channels."""

    def __init__(self, edges: np.ndarray, offset: np.ndarray, width: np.ndarray, gain: int) -> None:
        self.edges, self.width, self.gain = edges[:, None, None], width, gain
        self.steps = np.rint(offset * gain) + _SHIFTS
        first_sums = np.ceil(self.edges * width - offset)
        self.above = first_sums * gain + self.steps
        self.below = self.above - gain

    def best(self, input_scale: float, output_scale: float) -> tuple[np.ndarray, np.ndarray]:
        """The bias and weight scale that move the fewest thresholds, and have the most room."""
        least = (self.above / self.edges).max(0) / self.gain  # the edges are negative
        most = (self.below / self.edges).min(0) / self.gain
        width = ((least + most) / 2).clip(self.width / 2, self.width * 2)
        scales = (output_scale / (input_scale * width)).astype(np.float32)
        moved = self._moved(np.float32(input_scale) * scales / np.float32(output_scale))
        chosen = np.lexsort((least - most, moved), axis=0)[0], np.arange(len(self.width))
        return self.steps[chosen], scales[chosen]

    def _moved(self, factors: np.ndarray) -> np.ndarray:
        """In float32, as the kernel computes."""
        above, below = (
            np.rint(sums.astype(np.float32) * (factors / np.float32(self.gain)))
            for sums in (self.above, self.below)
        )
        return ((above < self.edges) | (below > self.edges)).sum(0)
