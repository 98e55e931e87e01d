"""Every private torch API that qatsync uses. tests/test_torch_private.py checks each one."""

from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar

import torch
import torch.utils._pytree
import torch.utils.checkpoint


def in_backward() -> bool:
    """Whether autograd is running, in which case a forward is a checkpoint's recomputation."""
    return torch._C._current_graph_task_id() != -1


# The stack of torch function modes. Public API can only push, and pop what it pushed.
mode_count = torch._C._len_torch_function_stack
mode_at = torch._C._get_function_stack_at
pop_mode = torch._C._pop_torch_function_stack
push_mode = torch._C._push_on_torch_function_stack

tree_leaves = torch.utils._pytree.tree_leaves
tree_map = torch.utils._pytree.tree_map

subclass_of = torch.Tensor._make_subclass
BatchNorm = torch.nn.modules.batchnorm._BatchNorm

# The code that calls a module's hooks, and the file that holds activation checkpointing.
HOOK_CALLER = next(
    constant
    for constant in torch.nn.Module._call_impl.__code__.co_consts
    if isinstance(constant, CodeType) and constant.co_name == "inner"
)
CHECKPOINT_FILE = torch.utils.checkpoint.checkpoint_sequential.__code__.co_filename


def checkpoint_recomputer(frame: FrameType) -> tuple[Any, str] | None:
    """For a Python frame in CHECKPOINT_FILE: the object and attribute that backward will call."""
    names = frame.f_locals
    if "run_function" in names and "ctx" in names:
        return names["ctx"], "run_function"
    generator = names.get("gen")
    if generator is not None and generator.gi_frame is not None:
        return generator.gi_frame.f_locals["new_frame"], "recompute_fn"
    return None


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether anything but the caller sees what goes into or comes out of ``module``."""
    hooks = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )


def child_module(module: torch.nn.Module, name: str) -> torch.nn.Module | None:
    """``getattr`` for a submodule, at a tenth of the cost."""
    return module._modules.get(name)


def compiled_original(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module inside a torch.compile wrapper."""
    return module._modules.get("_orig_mod")


def tensor_version(tensor: torch.Tensor) -> int:
    """A number that grows when the tensor, or a view of it, is written to."""
    return 0 if tensor.is_inference() else tensor._version


def convert_tensors(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The class's own version of the method behind ``to``, ``cuda`` and ``half``."""
    return type(module)._apply(module, *args, **kwargs)


def shallow_replica(module: torch.nn.Module) -> torch.nn.Module:
    """The class's own version of the copy that torch.nn.DataParallel makes of each module."""
    return type(module)._replicate_for_data_parallel(module)


CONVERT_METHOD = "_apply"
REPLICATE_METHOD = "_replicate_for_data_parallel"

_Function = TypeVar("_Function", bound=Callable[..., Any])


def run_while_tracing(function: _Function) -> _Function:
    """``torch.compiler.assume_constant_result``, without the seconds that importing it takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def without_dispatch(function: Any) -> Callable[..., Any]:
    """A torch.nn.functional function that runs its body, so that a mode sees the ops in there."""
    names = {**function.__globals__, "__name__": __name__, "has_torch_function": lambda _: False}
    copy = FunctionType(function.__code__.replace(), names, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
