"""One line of a report."""

import math
from dataclasses import dataclass

HEADINGS = ("site", "bits", "range", "seen", "SNR dB", "clipped", "effect")


@dataclass(frozen=True)
class Row:
    """An activation site, or the weight of the layer that is named.

    Attributes:
        position: Where it comes in the forward pass, from 0.
        range: What its codes cover; for a weight, in the widest channel. ``None`` if dynamic.
        seen: The extremes of its values in the float model.
        snr_db: The power of those values over that of their error. Infinite without any error.
        clipped: The share of them that lie beyond the range.
        effect: The error of the worst output, over its norm, when only this is quantized.
        histogram: Counts in equal bins from one end of ``seen`` to the other.
    """

    name: str
    position: int
    kind: str
    bits: int
    range: tuple[float, float] | None
    seen: tuple[float, float]
    snr_db: float
    clipped: float
    effect: float
    histogram: tuple[int, ...]

    @property
    def label(self) -> str:
        return f"{self.name} (weight)" if self.kind == "weight" else self.name

    def cells(self) -> tuple[str, ...]:
        return (
            self.label,
            str(self.bits),
            "dynamic" if self.range is None else _span(self.range),
            _span(self.seen),
            f"{self.snr_db:.1f}" if math.isfinite(self.snr_db) else "exact",
            f"{self.clipped:.2%}",
            f"{self.effect:.2%}",
        )


def _span(span: tuple[float, float]) -> str:
    return f"{span[0] + 0.0:.3g} to {span[1] + 0.0:.3g}"
