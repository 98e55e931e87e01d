"""A report as one HTML page, with no scripts and nothing to fetch."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

from qatsync.reporting import plots
from qatsync.reporting.row import HEADINGS, Row

_STYLE = """
:root { color-scheme: light dark; --activation: #3b7dd8; --weight: #e08a1e; }
body { font: 14px/1.5 system-ui, sans-serif; max-width: 1080px; margin: 2em auto; padding: 0 1em; }
h2 { margin: 1.8em 0 0.2em; font-size: 1.15em; }
p { margin: 0.2em 0 0.8em; }
.wide, pre { overflow-x: auto; }
pre { background: #8881; padding: 1em; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: 2px 8px; border-bottom: 1px solid #8883; text-align: right; white-space: nowrap; }
tr > :first-child, .text td { text-align: left; white-space: normal; overflow-wrap: anywhere; }
.chart { width: 100%; }
svg { vertical-align: middle; }
svg text { fill: currentColor; font-size: 11px; }
svg line { stroke: #8885; }
.activation { fill: var(--activation); color: var(--activation); }
.weight { fill: var(--weight); color: var(--weight); }
.covered { fill: #8883; }
"""


def html(
    rows: Sequence[Row], headline: str, left: Mapping[str, str], advice: str, code: str
) -> str:
    in_order = sorted(rows, key=lambda row: row.position)
    body = "".join(_line(row.cells(), plots.values(row)) for row in rows)
    floats = f'<table class="text">{"".join(map(_line, left.items()))}</table>'
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>Quantization report</title>
<link rel="icon" href="data:,">
<style>{_STYLE}</style>
<h1>Quantization report</h1>
<p><b>{escape(headline)}</b>
The charts show <b class="activation">activations</b> and <b class="weight">weights</b>
from the input to the output. Point at a bar for its name.</p>
<h2>Effect on the output</h2>
<p>The output's error when only this is quantized. Lower is better.</p>
{plots.bars(in_order, [100 * row.effect for row in in_order], "%")}
<h2>Signal-to-noise ratio</h2>
<p>Of the tensor itself. Higher is better, and an exact one has no bar.</p>
{plots.bars(in_order, [row.snr_db for row in in_order], " dB")}
<h2>Overrides</h2>
<p>{escape(advice)}</p>
{f"<pre>{escape(code)}</pre>" if code else ""}
<h2>Worst first</h2>
<p>Histograms have a logarithmic height, and the range is shaded.</p>
<div class="wide"><table>
<tr>{"".join(f"<th>{heading}</th>" for heading in (*HEADINGS, "values"))}</tr>
{body}</table></div>
<h2>Left in float</h2>
{floats if left else "<p>No layer.</p>"}
</html>"""


def _line(cells: Iterable[str], markup: str | None = None) -> str:
    parts = [*map(escape, cells), *([] if markup is None else [markup])]
    return f"<tr>{''.join(f'<td>{part}</td>' for part in parts)}</tr>\n"
