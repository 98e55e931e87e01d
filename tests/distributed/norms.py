"""Inputs for synced batch norm, and what torch's own gives for the whole of them in float64."""

from typing import NamedTuple

import torch
from torch.nn import functional as F

from qatsync.distributed.batch_norm import batch_norm
from qatsync.distributed.workers import Workers
from tests.distributed.helpers import share

EPS = 1e-5


class Case(NamedTuple):
    shape: tuple[int, ...]
    sizes: tuple[int, ...]  # each rank's rows
    dtype: torch.dtype
    tolerance: float
    mean: float = 0.0
    affine: bool = True
    layout: str = "contiguous"


def cases(sizes, with_empty):
    """Cases for batches of ``sum(sizes)`` rows."""
    rows = sum(sizes)
    image = (rows, 5, 4, 3)
    return {
        "float64": Case(image, sizes, torch.float64, 1e-12),
        "float32": Case(image, sizes, torch.float32, 1e-5),
        "bfloat16": Case(image, sizes, torch.bfloat16, 2e-2),
        "float16": Case(image, sizes, torch.float16, 2e-3, layout="channels_last"),
        "float64-large-mean": Case(image, sizes, torch.float64, 1e-6, mean=1e8),
        "float32-large-mean": Case(image, sizes, torch.float32, 5e-3, mean=1e4),
        "rows": Case((rows, 5), sizes, torch.float32, 1e-5),
        "sequence": Case((rows, 5, 7), sizes, torch.float32, 1e-5, layout="transposed"),
        "volume": Case((rows, 5, 2, 3, 2), sizes, torch.float32, 1e-5),
        "channels-last": Case(image, sizes, torch.float32, 1e-5, layout="channels_last"),
        "no-affine": Case(image, sizes, torch.float32, 1e-5, affine=False),
        "empty-float32": Case(image, with_empty, torch.float32, 1e-5),
        "empty-float64": Case(image, with_empty, torch.float64, 1e-12),
    }


def _tensors(case):
    generator = torch.Generator().manual_seed(0)
    x, grad = torch.randn(2, *case.shape, dtype=torch.float64, generator=generator)
    rows = torch.arange(len(x)).view(-1, *[1] * (x.dim() - 1))
    x = x * (1 + rows / 4) + rows / 2 + case.mean
    weight, bias = torch.randn(2, case.shape[1], generator=generator)
    return x.to(case.dtype), grad.to(case.dtype), weight, bias


def _differentiated(y, grad, inputs):
    grads = torch.autograd.grad(y, list(inputs.values()), grad)
    return {"y": y.detach(), **{f"d{name}": g for name, g in zip(inputs, grads, strict=True)}}


def synced(case, device):
    x, grad, weight, bias = (t.to(device) for t in _tensors(case))
    x, grad = share(x, sizes=case.sizes).clone(), share(grad, sizes=case.sizes)
    if case.layout == "channels_last":
        x = x.contiguous(memory_format=torch.channels_last)
    elif case.layout == "transposed":
        x = x.mT.contiguous().mT
    wide = torch.promote_types(case.dtype, torch.float32)
    inputs = {"x": x, **({"weight": weight.to(wide), "bias": bias.to(wide)} if case.affine else {})}
    inputs = {name: t.detach().requires_grad_() for name, t in inputs.items()}
    y, batch = batch_norm(*map(inputs.get, ("x", "weight", "bias")), EPS, Workers(), weight)
    assert y.dtype == x.dtype
    results = {**_differentiated(y, grad, inputs), "batch": batch}
    return {name: t.to("cpu", torch.float64) for name, t in results.items()}


def check(case, ranks):
    """Compare each rank's ``synced(case)`` with the whole batch's."""
    x, grad, weight, bias = (t.double() for t in _tensors(case))
    # Taking the large mean off first is exact, and leaves the reference all its digits.
    inputs = {"x": x - case.mean, **({"weight": weight, "bias": bias} if case.affine else {})}
    inputs = {name: t.requires_grad_() for name, t in inputs.items()}
    batch = torch.zeros(2, x.shape[1], dtype=torch.float64)
    y = F.batch_norm(inputs["x"], *batch, *map(inputs.get, ("weight", "bias")), True, 1.0, EPS)
    expected = {**_differentiated(y, grad, inputs), "mean": batch[0], "var": batch[1]}
    assert all(torch.equal(rank["batch"], ranks[0]["batch"]) for rank in ranks)
    actual = {"mean": ranks[0]["batch"][0] - case.mean, "var": ranks[0]["batch"][1]}
    actual |= {name: torch.cat([rank[name] for rank in ranks]) for name in ("y", "dx")}
    if case.affine:
        actual |= {name: sum(rank[name] for rank in ranks) for name in ("dweight", "dbias")}
    for name, value in expected.items():
        error = (actual[name] - value).abs().max() / value.abs().max()
        assert error < case.tolerance, f"{name} is off by {error:.1e} in {case}"
