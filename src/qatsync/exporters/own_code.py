"""The user's hooks and patched forwards, which a file without a graph leaves behind."""

import functools
from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch import nn

from qatsync import _torch_private as private
from qatsync.runtime.method import Method
from qatsync.runtime.notices import some

# Theirs move tensors, record them, or compute the same in another way.
_FRAMEWORKS = frozenset(
    [
        "accelerate",
        "deepspeed",
        "liger_kernel",
        "peft",
        "qatsync",
        "torch",
        "transformers",
        "trl",
        "wandb",
    ]
)


def about_own_code(model: nn.Module) -> list[str]:
    modules = model.named_modules()
    names = [name for name, module in modules if any(map(_is_users, _added_to(module)))]
    if not names:
        return []
    return [
        f"{some([name or 'the model' for name in names])} has a forward hook or a patched forward, "
        "which no loader will run. If that changes the result, the file is another model."
    ]


def _added_to(module: nn.Module) -> Iterator[Any]:
    for hooks in private.forward_hook_tables(module):
        yield from hooks.values()
    forward = vars(module).get("forward")
    patched = forward.args[4] if isinstance(forward, Method) else forward
    if patched is not None and getattr(patched, "__func__", None) is not type(module).forward:
        yield patched


def _is_users(function: Any) -> bool:
    """By where its code is, since a wrapper may take on the name of what it wraps."""
    while isinstance(function, functools.partial | MethodType):
        function = function.__func__ if isinstance(function, MethodType) else function.func
    where = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    return where.partition(".")[0] not in _FRAMEWORKS
