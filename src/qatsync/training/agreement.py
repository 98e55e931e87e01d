"""Making sure that all workers prepare the same thing, and start from the same state."""

import hashlib
import warnings
from collections.abc import Callable, Sequence
from itertools import chain, zip_longest

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qatsync import _torch_private as private
from qatsync.capture.graph import Graph
from qatsync.distributed import shards
from qatsync.distributed.workers import Workers
from qatsync.formats import ranges
from qatsync.formats.recipe import Recipe
from qatsync.planning.plan import Plan
from qatsync.runtime.freezing import set_frozen
from qatsync.runtime.state import Root
from qatsync.targets.base import Target

_IF_ALONE = "If this process trains alone, pass alone=True to prepare."


def check_same(
    facts: Sequence[str], what: str, model: nn.Module, workers: Workers, advice: str = _IF_ALONE
) -> None:
    """Raise on all workers, naming the first difference, unless all have the same ``facts``."""
    digest = hashlib.sha256("\n".join(facts).encode()).digest()
    if len(set(workers.gather(digest, _device(model)))) == 1:
        return
    for column in zip_longest(*workers.gather(facts, _device(model)), fillvalue="nothing more"):
        for rank, theirs in zip(workers.ranks, column, strict=True):
            if theirs != column[0]:
                raise ValueError(
                    f"the workers are {what} different things: rank {workers.ranks[0]} has "
                    f"{column[0]}, where rank {rank} has {theirs}. {advice}"
                )


def check_same_model(model: nn.Module, recipe: Recipe, target: Target, workers: Workers) -> None:
    if workers.together:
        check_same(_describe(model, recipe, target), "preparing", model, workers)


def _describe(model: nn.Module, recipe: Recipe, target: Target) -> list[str]:
    tensors = chain(model.named_parameters(), model.named_buffers())
    modules = model.named_modules()
    return [
        f"the target {target.name!r}",
        *(f"the recipe's {name} {value!r}" for name, value in vars(recipe).items()),
        *(f"the module {name!r}, a {type(m).__name__}{_settings(m)}" for name, m in modules),
        *(
            f"the tensor {name!r}, {t.dtype} of shape {tuple(t.shape)}"
            for name, t in tensors
            if not name.startswith("qatsync_") and not private.is_flattened(t)
        ),
    ]


def _settings(module: nn.Module) -> str:
    """Strides, momenta and the like. Only torch's own layers are sure to print no address."""
    stock = type(module).__module__.startswith("torch.nn.modules.")
    return f"({module.extra_repr()})" if stock else ""


def _describe_plan(plan: Plan) -> list[str]:
    return [
        *(f"the site {site.name!r} with {site.format}" for site in plan.sites),
        *(f"learned scales for {clips.name!r}" for clips in plan.clips),
    ]


def check_shards_are_synced(root: Root) -> None:
    """Before ranges move. Each shard's rank sees other activations, and must have a say in them."""
    workers = root._qatsync.workers
    if not (root._qatsync.plan.sites and dist.is_available() and dist.is_initialized()):
        return
    own = set(workers.ranks if workers.together else [dist.get_rank()])
    if len(own) < dist.get_world_size() and (others := shards.ranks_with_shards(root) - own):
        raise ValueError(
            f"this model has shards on the ranks {sorted(others)}, which are not among the workers "
            "that sync its ranges. Give prepare a process_group with all ranks of the mesh, "
            "tensor-parallel ones too, or none at all, and not alone=True."
        )


def check_same_plan(model: nn.Module, plan: Plan, workers: Workers) -> None:
    """From here on the workers' tables are paired row by row."""
    if workers.together:
        check_same(_describe_plan(plan), "preparing", model, workers)


def shared_graph(make: Callable[[], Graph], model: nn.Module, workers: Workers) -> Graph:
    """The union of all workers' graphs. If one cannot make its own, all raise."""
    try:
        mine = make()
    except Exception as error:
        workers.gather(str(error), _device(model))
        raise
    graph = Graph()
    results: list[Graph | str] = workers.gather(mine, _device(model))
    for index, result in enumerate(results):
        if isinstance(result, str):
            raise ValueError(f"prepare failed on rank {workers.ranks[index]}: {result}")
        graph.merge(result)
    return graph


def _device(model: nn.Module) -> torch.device | None:
    return next((parameter.device for parameter in model.parameters()), None)


def begin(root: Root) -> None:
    """Called at the end of ``prepare``, which has left all workers that it knew of in one state."""
    root._qatsync.workers.connect()
    root._qatsync_met = root._qatsync.workers.together


def sync_ranks_once(root: Root) -> None:
    """For a model that was prepared before ``torch.distributed`` was initialised."""
    if not root._qatsync_met and root._qatsync.workers.together:
        sync_ranks(root)


def sync_ranks_if_loaded(root: Root) -> None:
    """For a model into which any worker has loaded a state dict since they last compared."""
    loads = root._qatsync.workers.gather(root._qatsync_loads, _device(root), "the first forward")
    if any(loads):
        sync_ranks(root)


@torch.no_grad()
def sync_ranks(root: Root) -> None:
    """Check that the workers' models match, and give them the same ranges and statistics."""
    state = root._qatsync
    plan, workers = state.plan, state.workers
    facts = [*_describe(root, plan.recipe, plan.target), *_describe_plan(plan)]
    check_same(facts, "training", root, workers)
    workers.connect()
    own = root._qatsync_loads, (state.frozen_ranges, state.frozen_batch_norm)
    loads, frozen = zip(*workers.gather(own, _device(root)), strict=True)
    if len(set(loads)) > 1:  # only some have a checkpoint, and the first worker's weights win
        _check_first_has_loaded(loads, workers)
        set_frozen(root, *frozen[0])
    else:
        _check_same_freezing(root)
        _merge_ranges(root, workers)
    # Statistics and learned scales go with the weights, which DDP takes from its first worker.
    copy_from_leader(state_buffers(root), True, workers)
    root._qatsync_provisional = not root.qatsync_updates.any()
    root._qatsync_met, root._qatsync_loads = True, 0


def _check_first_has_loaded(loads: Sequence[int], workers: Workers) -> None:
    if loads[0] < max(loads):
        warnings.warn(
            f"qatsync: rank {workers.ranks[loads.index(max(loads))]} has loaded a state dict that "
            f"rank {workers.ranks[0]} has not, and all workers take the latter's state. Load it "
            "on the first or on all.",
            stacklevel=2,
        )


@torch.no_grad()
def unlike_weights(root: Root) -> str | None:
    """Names the first parameter in which the workers differ. Sharded ones are meant to."""
    workers = root._qatsync.workers
    if not workers.together:
        return None
    whole = {name: p for name, p in root.named_parameters() if _is_whole(p)}
    sizes = {name: _size(p) for name, p in whole.items()}
    first, *others = workers.gather(sizes, _device(root))
    for rank, theirs in zip(workers.ranks[1:], others, strict=True):
        for name, size in first.items():
            if abs(theirs.get(name, size) - size) > 1e-6 * size:
                return f"ranks {workers.ranks[0]} and {rank} differ in {name!r}"
    return None


def _is_whole(parameter: Tensor) -> bool:
    return type(parameter) is nn.Parameter and not shards.is_sharded(parameter)


def _size(x: Tensor) -> float:
    return (x if x.is_complex() else x.float()).abs().sum(dtype=torch.float64).item()


def _check_same_freezing(root: Root) -> None:
    state = root._qatsync
    facts = [
        f"{'frozen' if state.frozen_ranges else 'moving'} ranges",
        f"{'frozen' if state.frozen_batch_norm else 'live'} batch norm",
    ]
    advice = "Call freeze on all of them, and load a checkpoint on the first or on all."
    check_same(facts, "training", root, state.workers, advice)


def _merge_ranges(root: Root, workers: Workers) -> None:
    """Each site covers the ranges of the workers that have committed it most often."""
    table, updates = root.qatsync_ranges, root.qatsync_updates
    most = workers.max_(updates.clone())
    counts = (updates == most) & (table != 0).any(dim=1)
    signs = table.new_tensor([-1, 1])
    widest = workers.max_(torch.where(counts[:, None], table * signs, ranges.NOTHING))
    table.copy_(torch.where(widest > ranges.NOTHING, widest * signs, 0))
    updates.copy_(most)


def state_buffers(root: Root, which: Callable[[nn.Module], bool] = lambda _: True) -> list[Tensor]:
    """qatsync's own buffers, and the statistics of the batch norms that ``which`` accepts."""
    own = [t for name, t in root.named_buffers(recurse=False) if name.startswith("qatsync_")]
    norms = [m for m in root.modules() if isinstance(m, private.BatchNorm) and which(m)]
    stock = ("running_mean", "running_var", "num_batches_tracked")
    return own + [t for m in norms for name in stock if (t := getattr(m, name, None)) is not None]


@torch.no_grad()
def copy_from_leader(tensors: list[Tensor], leads: bool, workers: Workers) -> None:
    """Give all workers the values of the first worker that ``leads``."""
    device = tensors[0].device
    leader = workers.gather(leads, device).index(True)
    flat = torch.cat([t.flatten().to(device, torch.float64) for t in tensors])
    if leader != workers.index:
        flat.zero_()
    for tensor, values in zip(
        tensors, workers.sum_(flat).split([t.numel() for t in tensors]), strict=True
    ):
        tensor.copy_(values.view(tensor.shape))
