"""Inline SVG for the report's page."""

import math
from collections.abc import Sequence
from html import escape

from qatsync.reporting.row import Row

_WIDTH, _HEIGHT, _LEFT, _TOP = 1000, 150, 60, 10


def bars(rows: Sequence[Row], heights: Sequence[float], unit: str) -> str:
    heights = [max(height, 0.0) if math.isfinite(height) else 0.0 for height in heights]
    top = _round_up(max(heights, default=0.0))
    parts = []
    for share in (0, 0.5, 1):
        y = _TOP + _HEIGHT * (1 - share)
        parts.append(f'<line x1="{_LEFT}" x2="{_LEFT + _WIDTH}" y1="{y}" y2="{y}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">')
        parts.append(f"{top * share:.3g}{unit}</text>")
    step = _WIDTH / max(len(rows), 1)
    for index, (row, height) in enumerate(zip(rows, heights, strict=True)):
        size = _HEIGHT * height / top
        title = f"<title>{escape(row.label)}: {height:.3g}{unit}</title>"
        x, y = _LEFT + (index + 0.1) * step, _TOP + _HEIGHT - size
        parts.append(_rect(row.kind, x, y, 0.8 * step, size, title))
    box = f"0 0 {_LEFT + _WIDTH} {_HEIGHT + 2 * _TOP}"
    return f'<svg class="chart" viewBox="{box}">{"".join(parts)}</svg>'


def values(row: Row, width: int = 144, height: int = 24) -> str:
    """A histogram over the shaded range, on an axis that holds both."""
    covered = row.range or row.seen
    low, high = min(covered[0], row.seen[0]), max(covered[1], row.seen[1])
    scale = width / ((high - low) or 1.0)
    shade = _rect(
        "covered", (covered[0] - low) * scale, 0, (covered[1] - covered[0]) * scale, height
    )
    start, tallest = (row.seen[0] - low) * scale, math.log1p(max(row.histogram))
    step = max((row.seen[1] - row.seen[0]) * scale, 1.0) / len(row.histogram)
    tops = (height * (1 - math.log1p(count) / tallest) for count in row.histogram)
    outline = "".join(f"V{top:.1f}h{step:.2f}" for top in tops)
    path = f'<path class="{row.kind}" d="M{start:.1f} {height}{outline}V{height}z"/>'
    return f'<svg width="{width}" height="{height}">{shade}{path}</svg>'


def _rect(kind: str, x: float, y: float, width: float, height: float, inner: str = "") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.2f}" height="{height:.1f}"'
    return f'<rect class="{kind}" {place}>{inner}</rect>'


def _round_up(value: float) -> float:
    if value <= 0:
        return 1.0
    power = 10.0 ** math.floor(math.log10(value))
    return math.ceil(value / power) * power
