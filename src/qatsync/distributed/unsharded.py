"""Making a sharded model look like a plain one for a while."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

from torch import Tensor, nn

from qatsync import _torch_private as private
from qatsync.distributed import shards

_SHARDING_PACKAGES = ("torch.distributed.", "deepspeed.")

# Gets a module's path, a name in it, and the tensor there. Returns what is to stand in its place.
Replacer = Callable[[str, str, Tensor], Tensor]


@contextmanager
def with_tensors(model: nn.Module, replace: Replacer) -> Iterator[None]:
    """Inside, the model has other tensors, and none of the hooks that gather or scatter any."""
    made: dict[int, Tensor] = {}  # so that tied tensors stay tied
    changes = []
    for path, module in model.named_modules():
        for table in (*private.module_tables(module)[:2], vars(module)):
            for name, value in table.items():
                if isinstance(value, Tensor):
                    if id(value) not in made:
                        made[id(value)] = replace(path, name, value)
                    if made[id(value)] is not value:
                        changes.append((table, name, made[id(value)]))
    with ExitStack() as stack:
        for table, name, value in changes:
            stack.enter_context(_set(table, name, value))
        for module in model.modules():
            for hooks in private.forward_hook_tables(module):
                stack.enter_context(_without_sharding_hooks(hooks))
        yield


@contextmanager
def gathered(model: nn.Module, keep: bool) -> Iterator[nn.Module]:
    """The model without its wrappers, whole and on the CPU where ``keep``.

    All workers must call it. Tensors pass through a device one by one, or with FSDP1 unit by unit.
    """
    if (wrapper := shards.fsdp1_wrapper(model)) is not None and wrapper.module is model:
        model = wrapper
    shards.reshard(model)
    fsdp1: Any = next(filter(shards.is_fsdp1, model.modules()), None)
    # On a CPU, FSDP1 lends its own memory, which it cannot free once NumPy has seen it.
    lends = fsdp1 is not None and fsdp1.compute_device.type == "cpu"

    def whole(path: str, _name: str, tensor: Tensor) -> Tensor:
        value = shards.Reader(shards.compute_dtype(model, path), lends and keep)(tensor)
        if not keep:
            return tensor
        value = value.detach().cpu()
        return nn.Parameter(value, False) if isinstance(tensor, nn.Parameter) else value

    with ExitStack() as stack:
        if fsdp1 is not None:
            options = {"writeback": False, "rank0_only": True, "offload_to_cpu": not lends}
            stack.enter_context(fsdp1.summon_full_params(model, **options))
        stack.enter_context(with_tensors(model, whole))
        stack.enter_context(shards.fsdp1_forgotten(model))
        for module in list(model.modules()):
            children = private.module_tables(module)[2]
            for name, child in children.items():
                if child is not None and shards.is_fsdp1(child):
                    stack.enter_context(_set(children, name, child.module))
        is_wrapper = shards.is_fsdp1(model) or shards.is_deepspeed(model)
        yield cast(nn.Module, model.module) if is_wrapper else model


@contextmanager
def _set(table: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    before = table.get(name)  # ZeRO-3's tables gather a parameter that is read with []
    table[name] = value
    try:
        yield
    finally:
        table[name] = before


@contextmanager
def _without_sharding_hooks(hooks: dict[int, Any]) -> Iterator[None]:
    before = dict(hooks)
    for key, hook in before.items():
        if (getattr(hook, "__module__", None) or "").startswith(_SHARDING_PACKAGES):
            del hooks[key]
    try:
        yield
    finally:
        hooks.clear()
        hooks.update(before)


def check_can_be_prepared(model: nn.Module) -> None:
    """Refuse the ways of sharding that hide a layer's whole weight."""
    for name, module in model.named_modules():
        where = f"the module {name!r}" if name else "this model"
        if shards.is_fsdp1(module) or shards.fsdp1_wrapper(module):
            raise ValueError(
                f"FullyShardedDataParallel (FSDP1) has flattened the parameters of {where}; call "
                "prepare before wrapping, or use fully_shard"
            )
        if shards.is_deepspeed(module):
            raise ValueError(f"{where} is a DeepSpeed engine; call prepare before initialize")
    check_tensor_parallelism(model)


def check_tensor_parallelism(model: nn.Module) -> None:
    for name, module in model.named_modules():
        homes = type(module).__module__, getattr(vars(module).get("forward"), "__module__", "")
        if any(home.startswith("transformers.") and "tensor_parallel" in home for home in homes):
            kind = "the tp_plan of transformers"
        elif homes[0].startswith(("deepspeed.module_inject", "megatron.core.tensor_parallel")):
            kind = "DeepSpeed's or Megatron's tensor parallelism"
        else:
            continue
        raise ValueError(
            f"qatsync does not support {kind}, which runs {name!r} on a bare shard of its weight, "
            "so that scales would not be those of the whole. Use "
            "torch.distributed.tensor.parallel.parallelize_module instead."
        )
