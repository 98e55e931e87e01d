"""One training loop for one process or many, and the comparison between the two."""

import contextlib
import inspect
import traceback
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile

import qatsync
from tests.models import Residual
from tests.processes import Failure, run_ranks

BATCH = 12


@dataclass(frozen=True)
class Run:
    """How to train. Without ``sizes``, the ranks' shares of a batch are equal."""

    wrap: str = "ddp"
    recipe: str | qatsync.Recipe = "int8"
    steps: int = 20
    sizes: tuple[int, ...] | None = None
    passes: int = 1  # forwards per optimizer step
    no_sync: bool = False
    frozen: bool = False
    broadcast_buffers: bool = True
    alone: bool = False
    compile: str | None = None
    dtype: torch.dtype = torch.float64
    device: str = "cpu"
    seed: int = 0


def images(step, dtype=torch.float64, seed=0):
    """A batch whose rows grow in size and shift, so that no two ranks' shares are alike."""
    generator = torch.Generator().manual_seed(1000 * seed + step)
    x = torch.randn(BATCH, 3, 6, 6, dtype=torch.float64, generator=generator)
    rows = torch.arange(BATCH).view(-1, 1, 1, 1)
    return (x * (0.5 + rows / 4) + rows / 8).to(dtype)


def share(x, group=None, sizes=None):
    """This rank's rows, or all of them in a lone process."""
    if not dist.is_initialized():
        return x
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    ends = [0, *accumulate(sizes or [len(x) // size] * size)]
    return x[ends[rank] : ends[rank + 1]]


def float_model(dtype=torch.float64, seed=0):
    torch.manual_seed(seed)
    model = Residual()
    # With no shift, 4-bit sums land exactly on ReLU's corner, where rounding picks the gradient.
    torch.nn.init.normal_(model.norm.bias, std=0.1)
    return model.to(dtype)


def ddp(model, broadcast_buffers=True, **options):
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options["forward_sync_buffers" if renamed else "broadcast_buffers"] = broadcast_buffers
    return DistributedDataParallel(model, **options)


def shard(model, shape=None):
    device = next(model.parameters()).device.type
    names = ("replicate", "shard") if shape else ("shard",)
    mesh = init_device_mesh(device, shape or (dist.get_world_size(),), mesh_dim_names=names)
    fully_shard(model.stem, mesh=mesh)
    fully_shard(model.conv, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def build(run, group=None):
    """The prepared model, the same wrapped as ``run`` says, and an optimizer."""
    model = float_model(run.dtype, run.seed).to(run.device)
    example = share(images(-1, run.dtype, run.seed), group).to(run.device)
    # In train mode the examples would be normalised apart, which shows in provisional ranges.
    qatsync.prepare(model.eval(), example, run.recipe, process_group=group, alone=run.alone)
    with qatsync.calibrate(model.train()):
        model(example)
    qatsync.freeze(model, ranges=False, batch_norm=run.frozen)
    wrapped = _wrap(model, run, group) if dist.is_initialized() else model
    return model, wrapped, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def _wrap(model, run, group):
    if run.wrap == "none":
        return model
    if run.wrap in ("fsdp", "hsdp"):
        return shard(model, (2, 2) if run.wrap == "hsdp" else None)
    inner = torch.compile(model, backend=run.compile, fullgraph=True) if run.compile else model
    # Small buckets put DDP's all-reduces between those of batch norm, and make the compiler split
    # its graph at their edges, as both happen in a large model.
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1000
    return ddp(inner, run.broadcast_buffers, process_group=group, bucket_cap_mb=0.001)


def loss_of(output):
    """A sum over the rows, which may be none."""
    return (output - torch.arange(output.shape[1], device=output.device)).sin().sum() / BATCH


def train_step(wrapped, optimizer, run, step, group=None):
    size = dist.get_world_size(group) if dist.is_initialized() else 1
    x = share(images(step, run.dtype, run.seed), group, run.sizes).to(run.device)
    optimizer.zero_grad()
    for index, part in enumerate(x.tensor_split(run.passes), start=1):
        waits = run.no_sync and index < run.passes
        if hasattr(wrapped, "set_requires_gradient_sync"):
            wrapped.set_requires_gradient_sync(not waits)
        with getattr(wrapped, "no_sync" if waits else "", contextlib.nullcontext)():
            (loss_of(wrapped(part)) * size).backward()
    optimizer.step()


def train(run, group=None):
    """The model's state after each step."""
    model, wrapped, optimizer = build(run, group)
    states = []
    for step in range(run.steps):
        train_step(wrapped, optimizer, run, step, group)
        states.append(state_of(model))
    return states


def train_all(_rank, runs):
    """For ``run_ranks``. The states are stacked, since many small tensors are slow to save."""
    return {name: stacked(train(run)) for name, run in runs.items()}


def state_of(model):
    return {
        key: (value.full_tensor() if hasattr(value, "full_tensor") else value).to("cpu", copy=True)
        for key, value in model.state_dict().items()
    }


def codes_of(model):
    weights = qatsync.quantized_weights(model)
    return {weight.name: (weight.codes.double().cpu(), weight.scales.cpu()) for weight in weights}


def stacked(states):
    return {key: torch.stack([state[key] for state in states]) for key in states[0]}


def one_process(run):
    """What ``run`` gives on whole batches, with no accumulation."""
    return stacked(train(Run(**{**vars(run), "passes": 1})))


def assert_identical(states):
    for other in states[1:]:
        torch.testing.assert_close(other, states[0], rtol=0, atol=0)


def assert_matches(states, expected, tolerance=1e-9):
    """All ranks hold the same bits, and those are close to what one process holds."""
    assert_identical(states)
    torch.testing.assert_close(states[0], expected, rtol=tolerance, atol=tolerance)


def once(fn):
    """``functools.cache`` for failures too, or every test that shares ranks would start them."""
    outcomes = {}

    def cached(*args):
        if args not in outcomes:
            try:
                outcomes[args] = fn(*args)
            except AssertionError as error:
                outcomes[args] = error
        if isinstance(outcomes[args], AssertionError):
            raise outcomes[args]
        return outcomes[args]

    return cached


class Setup(NamedTuple):
    backend: str
    size: int

    @property
    def device(self):
        return "cuda" if self.backend == "nccl" else "cpu"


def setups(gloo=(2,), nccl=(2, 4)):
    """Runs a test on each of these numbers of ranks."""
    found = [pytest.param(Setup("gloo", n), id=f"gloo-{n}") for n in gloo]
    found += [pytest.param(Setup("nccl", n), id=f"nccl-{n}", marks=pytest.mark.cuda) for n in nccl]
    return pytest.mark.parametrize("setup", found)


class Cases:
    """Functions ``fn(device)`` that share one start of the ranks, since that is what takes time."""

    def __init__(self):
        self._functions = []
        self._ranks = once(self._run)

    def __call__(self, fn):
        self._functions.append(fn)
        return fn

    def _run(self, setup):
        arguments = self._functions, setup.device
        return run_ranks(_run_cases, setup.size, *arguments, backend=setup.backend)

    def results(self, fn, setup):
        """What ``fn`` returned on each rank."""
        found = [rank[fn.__name__] for rank in self._ranks(setup)]
        for result in found:
            assert not isinstance(result, Failure), result.traceback
        return found


def _run_cases(_rank, functions, device):
    results = {}
    for fn in functions:
        try:
            results[fn.__name__] = fn(device)
        except Exception as error:
            results[fn.__name__] = Failure(str(error), traceback.format_exc())
            traceback.print_exc()  # the other ranks may now wait for this one in vain
    return results


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def collectives(action):
    """The names of the collectives that ``action()`` runs, on any group and from C++ too."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        action()
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    return [event.name[6:].rstrip("_") for event in events if event.name.startswith("c10d::")]
