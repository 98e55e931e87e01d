"""Modules with nothing to quantize, which in a transformer have nearly all the ops.

In eager mode a mode takes each op as long as its own launch. In such a module it serves only to
warn of a product that ``prepare`` did not meet, with another module's weight. So on a GPU it rests
there, but for the training forwards that ``GpuForward`` watches.

Under torch.compile it is a frame that takes long, to trace. There they share their caller's.
"""

from torch import nn

from qatsync import _torch_private as private
from qatsync.distributed.shards import is_fsdp1, is_fsdp2
from qatsync.planning.plan import ModulePlan, Table
from qatsync.runtime.frame import Frame


def may_rest(frame: Frame) -> bool:
    if frame.gpu is None or frame.gpu.watches or type(frame) is not Frame:
        return False
    is_alone = private.mode_count() == 1 and not private.may_be_checkpointed()
    return is_alone and _is_idle(frame.module, frame.table)


def runs_while_resting(module: nn.Module, plan: ModulePlan) -> bool:
    """A checkpoint needs a frame to recompute in."""
    if is_fsdp1(module) or is_fsdp2(module):  # gathered.py looks for them among a layer's callers
        return False
    return _is_idle(module, _own_table(module, plan)) and not private.may_be_checkpointed()


def shares_frame(caller: Frame, module: nn.Module, plan: ModulePlan) -> bool:
    """A fold counts the frames up to its norm, and a module's ops must not pass for a hook's."""
    theirs = caller.table
    if theirs.ops or theirs.children or caller.adapting or caller.state.plan.has_norms:
        return False
    return _is_idle(module, _own_table(module, plan)) and not private.has_hooks(module)


def _own_table(module: nn.Module, plan: ModulePlan) -> Table:
    """For a module whose caller has no scope of its own for it."""
    return plan.scope.train if module.training else plan.scope.eval


def _is_idle(module: nn.Module, table: Table) -> bool:
    """Whether its own forward has no op with a plan, and no tensor that a layer or a norm needs."""
    if table.ops or table.children or table.problem:
        return False
    parameters, buffers, _ = private.module_tables(module)
    for parameter in parameters.values():
        if parameter is not None and parameter.dim() > 1:
            return False
    return not (buffers or isinstance(module, private.BatchNorm))
