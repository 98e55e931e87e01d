"""Accuracy over all workers, with every image counted once."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn import functional as F

from qatsync.train.classifier import logits
from qatsync.train.data.feed import Batch
from qatsync.train.world import World

Score = dict[str, float]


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
