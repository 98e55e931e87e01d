"""Every private torch API that qatsync uses. tests/test_torch_private.py checks each one."""

import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, TypeVar

import torch
import torch._higher_order_ops.wrap
import torch.utils._device
import torch.utils._python_dispatch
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
register_tree = torch.utils._pytree.register_pytree_node

DispatchMode = torch.utils._python_dispatch.TorchDispatchMode
without_top_dispatch_mode = torch.utils._python_dispatch._pop_mode_temporarily
no_torch_function = torch._C.DisableTorchFunction

subclass_of = torch.Tensor._make_subclass
BatchNorm = torch.nn.modules.batchnorm._BatchNorm
InstanceNorm = torch.nn.modules.instancenorm._InstanceNorm
NormBase = torch.nn.modules.batchnorm._NormBase
SpectralNorm = torch.nn.utils.parametrizations._SpectralNorm
# What these layers write in forward, the same on every replica.
SPECTRAL_VECTORS = ("_u", "_v")
RNN_WEIGHT_LISTS = ("_flat_weights", "_flat_weight_refs")
# A method that only SyncBatchNorm.forward calls, before it looks at the module's mode.
SYNC_NORM_CHECK = "_check_non_zero_input_channels"

# The code that calls a module's hooks, and the file that holds activation checkpointing.
HOOK_CALLER = next(
    constant
    for constant in torch.nn.Module._call_impl.__code__.co_consts
    if isinstance(constant, CodeType) and constant.co_name == "inner"
)
CHECKPOINT_FILE = torch.utils.checkpoint.checkpoint_sequential.__code__.co_filename
# What a mode gets for `checkpoint(function, *args)` under torch.compile.
TRACED_CHECKPOINT = torch._higher_order_ops.wrap.tag_activation_checkpoint


def checkpoint_recomputer(frame: FrameType) -> tuple[Any, str] | None:
    """For a Python frame in CHECKPOINT_FILE: the object and attribute that backward will call."""
    names = frame.f_locals
    if "run_function" in names and "ctx" in names:
        return names["ctx"], "run_function"
    generator = names.get("gen")
    if generator is not None and generator.gi_frame is not None:
        return generator.gi_frame.f_locals["new_frame"], "recompute_fn"
    return None


def gradient_hooks(tensor: torch.Tensor) -> Mapping[int, Any]:
    """Those on its present values, in a table that shows later ones too and outlasts a write."""
    if not tensor.requires_grad:
        return {}
    tensor.register_hook(print).remove()  # which makes the table
    return tensor_hooks(tensor)


def traced_writes(tensor: torch.Tensor) -> int:
    """How often a traced graph has written to it. Unlike its version, this counts ``.data``."""
    is_functional = type(tensor).__name__ == "FunctionalTensor"
    return torch._functionalize_mutation_counter(tensor.elem) if is_functional else 0  # type: ignore[attr-defined]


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


def has_global_hooks() -> bool:
    """Whether a hook is registered for the calls of all modules."""
    return bool(torch.nn.modules.module._has_any_global_hook())


def is_fsdp_managed(module: torch.nn.Module) -> bool:
    """Whether either version of FSDP manages the module's parameters."""
    return vars(module).get("_is_fsdp_managed_module", False)


def has_python_reducer(ddp: torch.nn.Module) -> bool:
    """Whether DDP reduces each gradient by itself, for compiled autograd, and has no buckets."""
    return bool(ddp._use_python_reducer)


def current_gpu() -> int:
    """``torch.cuda.current_device``, at a fifth of the cost."""
    return torch._C._cuda_getDevice()


def bare_apply(function: Any) -> Callable[..., Any]:
    """An autograd.Function's ``apply``, without the Python that serves only torch.func."""
    return super(torch.autograd.Function, function).apply


def backward_of(ctx: Any) -> Any:
    """The backward of an autograd.Function, if this is the context of one, or else None."""
    is_context = issubclass(type(ctx), torch.autograd.function.BackwardCFunction)
    return ctx._forward_cls.backward if is_context else None


def backward_keeps_graph() -> bool:
    """Whether the running backward was given ``retain_graph=True``."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


# The function mode behind torch.set_default_device.
DefaultDeviceMode = torch.utils._device.DeviceContext
# The name of autograd's node for compiled code, and the home of torch.distributed's functions.
COMPILED_BACKWARD = "CompiledFunctionBackward"
COLLECTIVES_MODULE = "torch.distributed.distributed_c10d"
multiply_each = torch._foreach_mul
add_to_each = torch._foreach_add_
copy_each = torch._foreach_copy_


def abandon_pool(device: int, pool: Any) -> None:
    """Undo what the start of a CUDA graph's capture has done to the allocator."""
    torch._C._cuda_endAllocateToPool(device, pool)
    torch._C._cuda_releasePool(device, pool)


def child_module(module: torch.nn.Module, name: str) -> torch.nn.Module | None:
    """``getattr`` for a submodule, at a tenth of the cost."""
    return module._modules.get(name)


def compiled_original(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module inside a torch.compile wrapper."""
    return module._modules.get("_orig_mod")


def tensor_version(tensor: torch.Tensor) -> int:
    """A number that grows when the tensor, or a view of it, is written to."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def convert_tensors(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The class's own version of the method behind ``to``, ``cuda`` and ``half``."""
    return type(module)._apply(module, *args, **kwargs)


def shallow_replica(module: torch.nn.Module) -> torch.nn.Module:
    """The class's own version of the copy that torch.nn.DataParallel makes of each module."""
    return type(module)._replicate_for_data_parallel(module)


COMPILED_CALL = "_compiled_call_impl"  # what Module.compile sets
CONVERT_METHOD = "_apply"
REPLICATE_METHOD = "_replicate_for_data_parallel"

_Function = TypeVar("_Function", bound=Callable[..., Any])


def run_while_tracing(function: _Function) -> _Function:
    """``torch.compiler.assume_constant_result``, without the seconds that importing it takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@contextmanager
def more_graphs(factor: int) -> Iterator[None]:
    """Multiplies the limits on how often torch.compile traces one function."""
    config = torch._dynamo.config  # its own patch makes a class each time, which a step would feel
    each, in_all = config.recompile_limit, config.accumulated_recompile_limit
    config.recompile_limit, config.accumulated_recompile_limit = factor * each, factor * in_all
    try:
        yield
    finally:
        config.recompile_limit, config.accumulated_recompile_limit = each, in_all


def start_no_graph(code: CodeType, nor_in_callees: bool) -> None:
    """Unlike ``torch.compiler.disable``, this breaks no graph that calls the function."""
    frames: Any = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if nor_in_callees else default)
    frames.set_code_exec_strategy(code, strategy)


# None, unless torch.compile takes up the functions that are called from here.
compiler_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


def runs_a_traced_graph(frame: FrameType) -> bool:
    """Whether this is the forward of a graph of Dynamo's, which some backends run as it is."""
    is_generated = frame.f_code.co_filename.startswith("<eval_with_key>")
    return is_generated and hasattr(frame.f_locals.get("self"), "compile_subgraph_reason")


def traced_functions() -> Iterator[CodeType]:
    """From inside ``run_while_tracing``: what torch.compile is inside, innermost first."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer: Any = InstructionTranslator.current_tx().output.current_tx
    while tracer is not None:
        yield tracer.f_code
        tracer = getattr(tracer, "parent", None)


def show_to_traced_modes(functions: Iterable[Any]) -> None:
    """Dynamo gives a mode only the functions in this set. It lacks some, such as hardswish."""
    from torch._dynamo.variables.torch import get_overridable_functions

    get_overridable_functions().update(functions)


def without_dispatch(function: Any) -> Callable[..., Any]:
    """A torch.nn.functional function that runs its body, so that a mode sees the ops in there."""
    # torch.compile looks a function's globals up by their module's name.
    home = ModuleType(f"{__name__}_{function.__name__}")
    names = vars(sys.modules.setdefault(home.__name__, home))
    names.update(function.__globals__, __name__=home.__name__, has_torch_function=lambda _: False)
    copy = FunctionType(function.__code__.replace(), names, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def tensor_versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """``tensor_version`` of many tensors, at a third of the cost."""
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return list(map(tensor_version, tensors))


def versions_or_zeros(tensors: Sequence[torch.Tensor | None]) -> list[int]:
    """``tensor_version`` of each, for where gradients are on and some may be None."""
    return [0 if tensor is None else tensor._version for tensor in tensors]


tensor_hooks = operator.attrgetter("_backward_hooks")


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The dicts that hold a module's parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def forward_hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    """The dicts that hold a module's forward pre-hooks and forward hooks."""
    return module._forward_pre_hooks, module._forward_hooks


def prefix_state_dict(state: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The state dict of a parent that has this model as its child, with the layers' versions."""
    result: Any = OrderedDict((f"{name}.{key}", value) for key, value in state.items())
    versions = getattr(state, "_metadata", {})
    result._metadata = {f"{name}.{key}".rstrip("."): value for key, value in versions.items()}
    return result


def active_modes() -> tuple[list[Any], list[Any]]:
    """This thread's torch function modes and dispatch modes, outermost first."""
    dispatch = range(torch._C._len_torch_dispatch_stack())
    return list(map(mode_at, range(mode_count()))), [
        *map(torch._C._get_dispatch_stack_at, dispatch)
    ]


@contextmanager
def modes_pushed(function_modes: Sequence[Any], dispatch_modes: Sequence[Any]) -> Iterator[None]:
    """Use modes that another thread has entered. Entering them again would reset some."""
    for mode in function_modes:
        push_mode(mode)
    for mode in dispatch_modes:
        torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        for mode in reversed(dispatch_modes):
            torch._C._pop_torch_dispatch_stack(getattr(mode, "_mode_key", None))
        for _ in function_modes:
            pop_mode()


def top_saved_tensors_hooks() -> tuple[Any, Any] | None:
    """The pack and unpack hooks that are in force on this thread."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


push_saved_tensors_hooks = torch._C._autograd._push_saved_tensors_default_hooks
pop_saved_tensors_hooks = torch._C._autograd._pop_saved_tensors_default_hooks

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
forward_grad_enabled = torch._C._is_fwd_grad_enabled
in_functorch_transform = torch._C._are_functorch_transforms_active
outside_functorch = torch._C._DisableFuncTorch


def in_function_forward() -> bool:
    """Whether this is the forward of an autograd.Function, which no_grad alone does not mimic."""
    return not (forward_grad_enabled() or torch.is_inference_mode_enabled())


def may_be_checkpointed() -> bool:
    """A checkpoint either hooks saved tensors, or runs inside an autograd.Function's forward."""
    return in_function_forward() or top_saved_tensors_hooks() is not None


def in_dual_level() -> bool:
    """Whether tensors may carry the tangents of ``torch.autograd.forward_ad``."""
    return torch.autograd.forward_ad._current_level >= 0


# What a torch function mode sees of pack_padded_sequence and pad_packed_sequence.
pack_padded_op = torch._pack_padded_sequence
pad_packed_op = torch._pad_packed_sequence

# Fails the device's next operation if a one-element tensor is false, and waits for nothing.
assert_on_device = torch._assert_async


def group_timeout(group: Any) -> timedelta:
    """How long a process group's collectives wait."""
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", torch.distributed.constants.default_pg_timeout)


def unlisted_gloo_group(parent: Any, name: str, timeout: timedelta) -> Any:
    """A gloo group of ``parent``'s members, of which no other process needs to know."""
    dist: Any = torch.distributed
    store = dist.PrefixStore(name, parent.get_group_store())
    group = dist.ProcessGroup(store, parent.rank(), parent.size())
    backend = dist.ProcessGroupGloo(store, parent.rank(), parent.size(), timeout)
    group._set_default_backend(group.BackendType.GLOO)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), group.BackendType.GLOO, backend)
    return group


def assumed_conditions(size: Any) -> set[Any]:
    """What the trace that a symbolic size belongs to takes for granted, as SymPy expressions."""
    env = size.shape_env
    assumed = [*env.guards, *(c for each in env.deferred_runtime_asserts.values() for c in each)]
    return {env.replace(each.expr) for each in assumed}


def join_shadows(joinable: Any) -> bool:
    """Whether the latest Join has the ranks that finish early answer the others' collectives."""
    config = joinable._join_config
    return config.enable and not config.throw_on_early_termination


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward: run ``callback`` when it has computed all gradients."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# For a tensor subclass that has no storage, and answers only in ``__torch_dispatch__``.
wrapper_subclass = torch.Tensor._make_wrapper_subclass
no_subclass_function: Any = torch._C._disabled_torch_function_impl


def is_flattened(tensor: torch.Tensor) -> bool:
    """Whether FSDP1 has made this parameter a part of a flat one, or it is such a flat one."""
    return hasattr(tensor, "_fsdp_flattened") or hasattr(tensor, "_is_flat_param")


def fsdp1_keep_dtype(wrapper: Any, buffers: Sequence[str]) -> None:
    """Exempt buffers of the wrapped module from FSDP1's mixed precision."""
    wrapper._ignored_buffer_names = {*wrapper._ignored_buffer_names, *buffers}


def fsdp2_parameter_dtype(module: Any) -> torch.dtype | None:
    """The dtype that ``fully_shard`` casts this module's parameters to for forward."""
    return module._get_fsdp_state()._mp_policy.param_dtype
