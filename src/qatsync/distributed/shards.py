"""Parameters that are split over the workers: by FSDP2 or tensor parallelism, FSDP1, or ZeRO-3.

Their packages are slow to import or may be missing, so their objects are known by an attribute.
"""

import importlib
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qatsync import _torch_private as private

# The wrappers of FSDP1 and of activation checkpointing hold their modules under these names.
_LEFT_OUT_OF_KEYS = "_fsdp_wrapped_module", "_checkpoint_wrapped_module"
# FSDP1 wraps a module, which does not know of that.
_fsdp1_wrappers: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[Any]]" = (
    weakref.WeakKeyDictionary()
)


def is_dtensor(value: Any) -> bool:
    return type(value).__name__ == "DTensor"


def is_zero3(tensor: Tensor) -> bool:
    return hasattr(tensor, "ds_id")


def is_fsdp1(module: nn.Module) -> bool:
    return hasattr(type(module), "summon_full_params")


def is_fsdp2(module: nn.Module) -> bool:
    return hasattr(type(module), "set_requires_gradient_sync")


def is_deepspeed(module: nn.Module) -> bool:
    return hasattr(type(module), "zero_optimization_stage")


def is_sharded(tensor: Tensor) -> bool:
    return is_dtensor(tensor) or is_zero3(tensor) or private.is_flattened(tensor)


def uses_fsdp(model: nn.Module) -> bool:
    return any(is_fsdp2(module) or fsdp1_wrapper(module) for module in model.modules())


def has_shards(model: nn.Module) -> bool:
    return uses_fsdp(model) or any(map(is_sharded, model.parameters()))


def ranks_with_shards(model: nn.Module) -> set[int]:
    """The ranks over which FSDP or tensor parallelism spreads ``model``. Not inside a forward."""
    sharded: list[Any] = list(filter(is_dtensor, model.parameters()))
    meshes = {parameter.device_mesh for parameter in sharded}
    groups = {wrapper.process_group for wrapper in map(fsdp1_wrapper, model.modules()) if wrapper}
    ranks = [mesh.mesh.flatten().tolist() for mesh in meshes]
    return set().union(*ranks, *map(dist.get_process_group_ranks, groups))


def shape_of(tensor: Tensor) -> torch.Size:
    """That of the whole tensor."""
    return getattr(tensor, "ds_shape", tensor.shape)


def device_of(tensor: Any) -> torch.device:
    """Where forward computes with it. FSDP's CPU offloading keeps a shard elsewhere."""
    if is_dtensor(tensor) and not tensor.is_meta and tensor.device_mesh.device_type != "cpu":
        return torch.device(
            tensor.device_mesh.device_type, torch.accelerator.current_device_index()
        )
    return tensor.device


def replicated_among(parameters: list[Any], tensor: Tensor) -> Tensor:
    """``tensor`` as a DTensor if all ``parameters`` are, since optimizers cannot mix the two."""
    if not all(map(is_dtensor, parameters)) or len({p.device_mesh for p in parameters}) > 1:
        return tensor
    return type(parameters[0]).from_local(tensor, parameters[0].device_mesh)


def local(tensor: Any) -> Tensor:
    """This worker's part, with gradients."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def reshard(model: nn.Module) -> None:
    """FSDP2 keeps some parameters gathered until backward, and an optimizer must not get those."""
    module: Any
    for module in filter(is_fsdp2, model.modules()):
        module.reshard()


def key_prefix(path: str) -> str:
    """What the state-dict keys of the module at ``path`` begin with."""
    return "".join(f"{name}." for name in path.split(".") if name and name not in _LEFT_OUT_OF_KEYS)


def note_fsdp1(wrapper: nn.Module, module: nn.Module) -> None:
    _fsdp1_wrappers[module] = weakref.ref(wrapper)


def fsdp1_wrapper(module: nn.Module) -> Any:
    wrapper = _fsdp1_wrappers.get(module)
    return None if wrapper is None else wrapper()


@contextmanager
def fsdp1_forgotten(model: nn.Module) -> Iterator[None]:
    """For a model that is already gathered, so that reading from it sends no message."""
    known = {m: _fsdp1_wrappers.pop(m) for m in model.modules() if m in _fsdp1_wrappers}
    try:
        yield
    finally:
        _fsdp1_wrappers.update(known)


def fsdp1_unit_whole(module: nn.Module, writeback: bool) -> AbstractContextManager[Any]:
    """If FSDP1 wraps this very module: inside, the parameters that it has flattened are whole."""
    if (wrapper := fsdp1_wrapper(module)) is None:
        return nullcontext()
    return wrapper.summon_full_params(wrapper, recurse=False, writeback=writeback)


@contextmanager
def reading(model: nn.Module, path: str) -> Iterator["Reader"]:
    """For the tensors of the module at ``path``. If they are sharded, all workers must do this."""
    units, dtype = _units_around(model, path), compute_dtype(model, path)
    if not units or is_fsdp2(units[-1]):
        yield Reader(dtype)
        return
    fsdp1_wrapper(units[0]).check_is_root()  # or an inner unit would take itself for the root
    with fsdp1_unit_whole(units[-1], writeback=False):
        yield Reader(dtype, copies=True)


def compute_dtype(model: nn.Module, path: str) -> torch.dtype | None:
    """What FSDP's mixed precision casts the parameters of the module at ``path`` to."""
    if not (units := _units_around(model, path)):
        return None
    if is_fsdp2(units[-1]):
        return private.fsdp2_parameter_dtype(units[-1])
    return fsdp1_wrapper(units[-1]).mixed_precision.param_dtype


def _units_around(model: nn.Module, path: str) -> list[nn.Module]:
    """The modules down to ``path`` that FSDP shards, outermost first."""
    chain = [model]
    for name in path.split(".") if path else ():
        chain.append(getattr(chain[-1], name))
    modules: list[Any] = [module.module if is_fsdp1(module) else module for module in chain]
    return [module for module in modules if is_fsdp2(module) or fsdp1_wrapper(module)]


class Reader:
    """Makes tensors whole, and in the dtype that FSDP's mixed precision gives them in forward."""

    def __init__(self, dtype: torch.dtype | None, copies: bool = False) -> None:
        self._dtype, self._copies = dtype, copies

    def __call__(self, tensor: Any) -> Tensor:
        is_parameter = isinstance(tensor, nn.Parameter)
        if is_dtensor(tensor):
            tensor = tensor.detach().to(device_of(tensor)).full_tensor()
        elif is_zero3(tensor):
            with importlib.import_module("deepspeed").zero.GatheredParameters(tensor):
                tensor = tensor.detach().clone()
        elif self._copies:
            tensor = tensor.detach().clone()
        casts = self._dtype is not None and is_parameter and tensor.is_floating_point()
        return tensor.to(self._dtype) if casts else tensor
