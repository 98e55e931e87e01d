"""The table that a run ends with."""

from qatsync.train.evaluate import Score

ROWS = {
    "float": "float",
    "calibrated": "calibrated only",
    "qat": "QAT",
    "reestimated": "re-estimated",
    "exported": "exported, ONNX Runtime",
}
_COLUMNS = (
    ("top1", "top-1 %", ".2f"),
    ("top5", "top-5 %", ".2f"),
    ("images", "images", "d"),
    ("megabytes", "file MB", ".2f"),
    ("latency_ms", "CPU ms", ".3f"),
)


def render(scores: dict[str, Score]) -> str:
    columns = [c for c in _COLUMNS if any(c[0] in score for score in scores.values())]
    lines = [f"{'model':<22}" + "".join(f"{title:>10}" for _, title, _ in columns)]
    for row, title in ROWS.items():
        if score := scores.get(row):
            cells = [format(score[key], spec) if key in score else "-" for key, _, spec in columns]
            lines.append(f"{title:<22}" + "".join(f"{cell:>10}" for cell in cells))
    if any("latency_ms" in score for score in scores.values()):
        lines.append("CPU ms: median for one image on one thread of ONNX Runtime")
    return "\n".join(lines)
