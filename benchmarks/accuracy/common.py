"""What the accuracy benchmarks share: one training loop for every tool, and one line per result."""

import itertools
import json
import math
import tempfile
from pathlib import Path

import torch

import qatsync

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def autocast():
    return torch.autocast(DEVICE, torch.bfloat16, DEVICE == "cuda", cache_enabled=False)


def shuffled(count, batch_size, steps, seed):
    """Sample numbers for each step, epoch after epoch."""
    generator = torch.Generator().manual_seed(seed)
    epochs = math.ceil(steps * batch_size / count)
    order = torch.cat([torch.randperm(count, generator=generator) for _ in range(epochs)])
    return order[: steps * batch_size].view(steps, batch_size).to(DEVICE)


def rate(step, steps):
    """A twentieth of warm-up, then a cosine."""
    return min((step + 1) * 20 / steps, 1) * (1 + math.cos(math.pi * step / steps)) / 2


def train(model, loss_of, batches, lr):
    """AdamW without weight decay, with gradients clipped to a norm of 1."""
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0, fused=True)
    model.train()
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = lr * rate(step, len(batches))
        with autocast():
            loss = loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def combinations(args, *names):
    """Every combination of the values that these flags were given."""
    for values in itertools.product(*(getattr(args, name) for name in names)):
        yield dict(zip(names, values, strict=True))


def on_onnx_runtime(path):
    """With torch's number of threads, since more would spin on a busy machine."""
    from qatsync.exporters.onnx.runtime import Exported

    return Exported(path, threads=torch.get_num_threads())


def exported(model, example):
    """The model as ONNX Runtime runs it, and the size of its file."""
    with tempfile.TemporaryDirectory() as folder:
        path = qatsync.export(model, example, Path(folder, "model.onnx"))
        return on_onnx_runtime(path), round(path.stat().st_size / 1e6, 1)


def say(**result):
    short = {k: float(f"{v:.5g}") if isinstance(v, float) else v for k, v in result.items()}
    print(json.dumps(short), flush=True)
