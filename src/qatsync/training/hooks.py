"""The process-wide hooks, installed when the first model is prepared.

They commit ranges after an optimizer's step, see modules join a prepared model and
DistributedDataParallel or FSDP1 wrap one, and see frozen statistics being replaced.
"""

import functools
import itertools
import sys
import weakref
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from qatsync.distributed import shards
from qatsync.runtime import freezing, meta, patching
from qatsync.runtime.state import Root
from qatsync.training import commit, ddp, deepspeed, fsdp1, learned_sync

# In order of creation, so that all workers commit their models in the same order.
_watched: weakref.WeakValueDictionary[int, Root] = weakref.WeakValueDictionary()
_serial = itertools.count()


class Registration:
    """Makes its model known to the hooks, as each copy does when it is rebuilt."""

    def __init__(self, root: Root) -> None:
        self.__setstate__({"root": root})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.root = state["root"]
        _watched[next(_serial)] = self.root
        _install()

    def before_forward(self) -> None:
        meta.follow_weights(self.root)
        learned_sync.watch(self.root)
        deepspeed.look_for_engine(self.root)


def forget(root: Root) -> None:
    for serial in [serial for serial, known in _watched.items() if known is root]:
        del _watched[serial]


@functools.cache
def _install() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))
    nn.modules.module.register_module_module_registration_hook(_on_registration)
    nn.modules.module.register_module_buffer_registration_hook(freezing.check_new_buffer)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module" and child is not None:
        ddp.adopt(parent, child)
    if child is not None and shards.is_fsdp1(parent):
        fsdp1.adopt(parent, child)
    patching.adopt(parent, name, child)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if not _watched or _inside_another_step():
        return
    # Looked up on each step, since fully_shard and load_state_dict(assign=True) replace parameters.
    held = {id(p) for group in optimizer.param_groups for p in group["params"]}
    for root in list(_watched.values()):
        parameters = (shards.fsdp1_wrapper(root) or root).parameters()
        if root not in deepspeed.stepping and any(id(p) in held for p in parameters):
            commit.after_step(root, optimizer, held)


_STEP_CODE = Optimizer.profile_hook_step(forget).__code__


def _inside_another_step() -> bool:
    """ZeroRedundancyOptimizer steps another. A counter would stay raised after a failed step."""
    steps = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        steps += frame.f_code is _STEP_CODE
        frame = frame.f_back
    return steps > 1
