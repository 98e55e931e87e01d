"""Accuracy over all workers, with every image counted once, and the table that shows it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn import functional as F

from qatsync.train.classifier import logits
from qatsync.train.data.feed import Batch
from qatsync.train.world import World

Score = dict[str, float]

ROWS = {
    "float": "float",
    "calibrated": "calibrated only",
    "qat": "QAT",
    "reestimated": "re-estimated",
    "exported": "exported, {runtime}",
}
_COLUMNS = (
    ("top1", "top-1 %", ".2f"),
    ("top5", "top-5 %", ".2f"),
    ("images", "images", "d"),
    ("megabytes", "file MB", ".2f"),
    ("latency_ms", "CPU ms", ".3f"),
)


@torch.no_grad()
def evaluate(model: Callable[..., Any], batches: Iterable[Batch], world: World) -> Score:
    """``batches`` are this worker's share, of any length."""
    totals = torch.zeros(4, dtype=torch.float64, device=world.device)
    for images, labels in batches:
        output = logits(model(images)).to(labels.device)
        hits = output.topk(min(5, output.shape[1])).indices == labels[:, None]
        totals[0] += F.cross_entropy(output.double(), labels, reduction="sum")
        # argmax and topk break ties differently, and quantized logits do tie.
        totals[1] += (output.argmax(1) == labels).sum()
        totals[2] += hits.sum()
        totals[3] += len(labels)
    loss, top1, top5, count = world.sum(totals.tolist())
    share = 1 / count if count else float("nan")
    return {
        "loss": loss * share,
        "top1": 100 * top1 * share,
        "top5": 100 * top5 * share,
        "images": int(count),
    }


def table(scores: dict[str, Score], runtime: str = "ONNX Runtime") -> list[str]:
    columns = [c for c in _COLUMNS if any(c[0] in score for score in scores.values())]
    lines = [f"{'model':<22}" + "".join(f"{title:>10}" for _, title, _ in columns)]
    for row, title in ROWS.items():
        if score := scores.get(row):
            cells = [format(score[key], spec) if key in score else "-" for key, _, spec in columns]
            lines.append(
                f"{title.format(runtime=runtime):<22}" + "".join(f"{cell:>10}" for cell in cells)
            )
    if any("latency_ms" in score for score in scores.values()):
        lines.append(f"CPU ms: median for one image on one thread of {runtime}")
    return lines
