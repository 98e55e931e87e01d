"""What happens by itself when DistributedDataParallel wraps a prepared model."""

import warnings

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from qatsync.interception.sync_norm import is_stock
from qatsync.planning.plan import Plan
from qatsync.runtime.state import Root, is_prepared, is_root, root_of
from qatsync.training import agreement, join
from qatsync.training.ddp_steps import Steps


def check_wrappers(model: nn.Module, plan: Plan) -> None:
    """For a model that is wrapped first and prepared after."""
    if plan.learns_scales and any(
        isinstance(module, DistributedDataParallel) for module in model.modules()
    ):
        raise ValueError(
            "this recipe adds a parameter, whose gradient DistributedDataParallel would not "
            "average: call prepare before wrapping the model"
        )


def adopt_wrappers(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            adopt(module, module.module)
            # DDP decides whether to broadcast from this list, and only then renews it.
            buffers = module.module.named_buffers()
            module.modules_buffers = [b for n, b in buffers if n not in module.parameters_to_ignore]


def adopt(ddp: DistributedDataParallel, inner: nn.Module) -> None:
    ranks = dist.get_process_group_ranks(ddp.process_group)
    whole = [module for module in inner.modules() if is_root(module)]
    owners = dict.fromkeys(root_of(module) for module in inner.modules() if is_prepared(module))
    found = [root for root in owners if _is_trained_by(root, ranks)]
    for root in found:
        agreement.sync_ranks(root)
    # These stay equal by themselves. DDP's broadcast of them would cost a collective in every
    # forward, and hang a worker that evaluates alone. A forward of someone else's may move the
    # statistics in a way that is not synced.
    synced = {id(buffer) for root in found for buffer in agreement.state_buffers(root, is_stock)}
    buffers = inner.named_buffers(remove_duplicate=False)
    ddp.parameters_to_ignore.update(name for name, buffer in buffers if id(buffer) in synced)
    if found:
        partly = [root for root in found if root not in whole]
        join.cover(ddp, Steps(ddp, [root for root in found if root in whole], partly))


def _is_trained_by(root: Root, ranks: list[int]) -> bool:
    workers = root._qatsync.workers
    own = workers.ranks if workers.together else [dist.get_rank()]
    if set(own) != set(ranks) and not root._qatsync.frozen_ranges:
        warnings.warn(
            f"qatsync: DistributedDataParallel averages gradients over {len(ranks)} processes, but "
            f"ranges and batch norm are synced over another group, of {len(own)}. Give prepare the "
            "same process_group, and not alone=True.",
            stacklevel=2,
        )
    return workers.together and set(own) == set(ranks)
