"""An instance attribute that stands for one of its module's methods."""

import functools
import inspect
import weakref
from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter
from types import FunctionType, MethodType
from typing import Any, Self

from torch import nn

from qatsync.planning.plan import ModulePlan

# Other code may hold a method inside a wrapper of its own, where no walk would find it.
_by_root: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


class Method(functools.partial):
    """``function(module, root, module_plan, name, shadowed, ...)``, for ``module.<name>``.

    Unlike a closure, a partial follows its module through deepcopy and pickle. ``shadowed`` is the
    instance attribute that it replaced, if there was one.
    """

    def __new__(cls, function: Any, /, *args: Any) -> Self:
        if args:
            module, _, _, name, shadowed = args
            method = None if shadowed else getattr(type(module), name)
            signature = _for_class(method) if method else _signature(shadowed)
            function = copy_of(_source(function), signature)
        return super().__new__(cls, function, *args)

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.args:
            return functools.partial, (self.func,)
        return Method, (_source(self.func),), (self.args, vars(self))

    def __setstate__(self, state: Any) -> None:
        args, attributes = state
        self.become(Method(self.func, *args).func, args)
        vars(self).update(attributes)

    def become(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """Change in place, so that whoever holds this method follows."""
        super().__setstate__((function, args, {}, vars(self)))  # type: ignore[misc]
        if args:
            _by_root.setdefault(args[1], weakref.WeakSet()).add(self)

    def bind(self, root: nn.Module, module_plan: ModulePlan) -> None:
        module, _, _, name, shadowed = self.args
        self.become(self.func, (module, root, module_plan, name, shadowed))

    @property
    def __name__(self) -> str:
        return self.args[3] if self.args else "forward"


def _source(function: Any) -> Any:
    return getattr(function, "source", function)


def copy_of(function: Any, signature: inspect.Signature | None) -> Any:
    """torch.compile reads no attribute of a partial, and allows each code object only 8 graphs.

    Modules that are compiled one by one may need a graph each, since their plans differ.
    """
    code = function.__code__.replace()
    copy: Any = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.source = function
    if signature is not None:
        copy.__signature__ = signature
    return copy


def _signature(like: Callable[..., Any]) -> inspect.Signature | None:
    """That of ``like``, after the five arguments that are bound."""
    with suppress(ValueError, TypeError):  # some callables have none
        own = inspect.signature(like)
        bound = [Parameter(f"_bound{n}", Parameter.POSITIONAL_ONLY) for n in range(5)]
        return own.replace(parameters=[*bound, *own.parameters.values()])
    return None


@functools.cache
def _for_class(method: Any) -> inspect.Signature | None:
    return _signature(MethodType(method, object))


def methods_of(root: nn.Module) -> list[Method]:
    """All that use this model's state, also on modules that have left it since."""
    return [method for method in _by_root.get(root, ()) if method.args and method.args[1] is root]
