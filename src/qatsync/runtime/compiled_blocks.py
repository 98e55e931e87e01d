"""Blocks that are compiled inside a model that is not.

Their caller's mode would stay on while the graph runs, and see each call that the compiler's code
makes. That takes longer than the graph's launches, so a block is called as if from outside.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from qatsync import _torch_private as private
from qatsync.interception import modes
from qatsync.interception.forwards import original
from qatsync.planning.plan import ModulePlan
from qatsync.runtime import guards, repeated_blocks
from qatsync.runtime.frame import Frame
from qatsync.runtime.quantizer import Quantizer
from qatsync.runtime.state import MARK, Root, is_prepared, root_of


def is_block(module: nn.Module) -> bool:
    has_own = type(module).compile is not nn.Module.compile or "compile" in vars(module)
    return not has_own and next(module.children(), None) is not None


def compile_block(
    module: nn.Module, root: Root, _: ModulePlan, name: str, shadowed: Any, /, *args: Any, **kw: Any
) -> None:
    """``Module.compile``."""
    original(module, name, shadowed)(*args, **guards.with_filter(kw))
    compiled = getattr(module, private.COMPILED_CALL)
    setattr(module, private.COMPILED_CALL, functools.partial(call, module, compiled))


def call(block: nn.Module, compiled: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    if torch.compiler.is_compiling() or not is_prepared(block):
        return compiled(*args, **kw)
    root = root_of(block)
    if not _needs_no_caller(block, root):
        return compiled(*args, **kw)
    caller = None if modes.current() is None else private.pop_mode()
    try:
        return repeated_blocks.call(block, root, compiled, args, kw)
    finally:
        if caller is not None:
            private.push_mode(caller)


def _needs_no_caller(block: nn.Module, root: Root) -> bool:
    if not (root._qatsync.quantizer is None or type(root._qatsync.quantizer) is Quantizer):
        return False
    if (caller := modes.current()) is None:
        return True
    if type(caller) is not Frame or private.mode_count() != 1:
        return False
    caller.look_around()
    name = vars(block)[MARK].args[2].name
    return (
        caller.root is root
        and caller.state is root._qatsync  # a recomputation may be in an earlier one
        and name not in caller.table.children  # then each of its calls has its own sites
        and not caller.adapting
    )
