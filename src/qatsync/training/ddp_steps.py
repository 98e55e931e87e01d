"""What happens before each training forward of a DistributedDataParallel wrapper."""

from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from qatsync import _torch_private as private
from qatsync.distributed import relay
from qatsync.distributed.buckets import Buckets
from qatsync.runtime.state import Root
from qatsync.training import agreement, learned_sync, sync


class Steps:
    """A wrapper's forward pre-hook.

    Args:
        whole: The prepared models inside the wrapper.
        partly: Those of which it has a part.
    """

    def __init__(self, ddp: DistributedDataParallel, whole: list[Root], partly: list[Root]) -> None:
        self.whole, self.partly, self.buckets = whole, partly, Buckets(ddp)
        self._begun = False
        modules = (module for root in self.roots for module in root.modules())
        self._norms = [module for module in modules if isinstance(module, private.BatchNorm)]
        vars(ddp)["register_comm_hook"] = self.buckets.register_comm_hook
        ddp.register_forward_pre_hook(self)

    @property
    def roots(self) -> list[Root]:
        return self.whole + self.partly

    def __call__(self, ddp: DistributedDataParallel, _: Any) -> None:
        if torch.compiler.is_dynamo_compiling():  # a decorator would import the compiler
            return torch.compiler.disable(self.__call__)(ddp, None)
        if not (torch.is_grad_enabled() and ddp.training):
            return  # one worker may be evaluating alone
        self.begin()
        syncing = ddp.require_backward_grad_sync
        for root in self.partly:
            learned_sync.follow_parts(root, syncing)
        for root in () if self.buckets.has_users_hook else self.whole:
            learned_sync.averaged.add(root)
        # Inside a Join the messages go over the host, and not all workers are here.
        joining = relay.current(self.roots[0]._qatsync.workers) is not None
        if not joining and any(norm.training for norm in self._norms):
            self.buckets.hold(partial(sync.announce, self.roots[0], "the end of backward"))
        else:
            self.buckets.release()
        for root in self.roots if syncing and not joining else ():
            if not sync.commits_by_message(root):
                sync.check_in(root)

    def begin(self) -> None:
        """Spread a checkpoint loaded since wrapping, as DDP does a float model's buffers."""
        if not self._begun:
            self._begun = True
            for root in self.roots:
                agreement.sync_ranks_if_loaded(root)
