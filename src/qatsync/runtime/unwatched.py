"""Modules with nothing to quantize, run without a mode in most training forwards on a GPU.

Passing through a mode takes each op as long as its own launch, and in a transformer nearly all ops
are in such modules. There the mode serves only to warn of a product that ``prepare`` did not meet,
with another module's weight. The forwards that ``GpuForward`` watches still do that.
"""

from torch import nn

from qatsync import _torch_private as private
from qatsync.distributed.shards import is_fsdp1, is_fsdp2
from qatsync.planning.plan import ModulePlan, Table


def is_idle(module: nn.Module, table: Table) -> bool:
    """Whether its own forward has no op with a plan, and no tensor that a layer or a norm needs."""
    if table.ops or table.children or table.problem or private.may_be_checkpointed():
        return False
    parameters, buffers, _ = private.module_tables(module)
    if buffers or isinstance(module, private.BatchNorm):
        return False
    return all(each is None or each.dim() < 2 for each in parameters.values())


def needs_no_frame(module: nn.Module, plan: ModulePlan) -> bool:
    """For a module whose caller is idle too, and so has no scope of its own for it."""
    if is_fsdp1(module) or is_fsdp2(module):  # gathered.py looks for them among a layer's callers
        return False
    return is_idle(module, plan.scope.train if module.training else plan.scope.eval)
