"""Recording how a model makes each weight from its parameters."""

import functools
import hashlib
import operator
import pickle
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.weak import WeakIdKeyDictionary

from qatsync._torch_private import tensor_version, tree_leaves, tree_map
from qatsync._trees import ATOMS, tensors_in
from qatsync.ops.weight_sources import Computed, Expression, Stored, WeightSource

_PLAIN = ATOMS | {slice, type(...), torch.Size, torch.layout, torch.memory_format}
# A property's getter cannot be pickled, and so could not be repeated.
_GETTERS = {getattr(Tensor, name).__get__: operator.attrgetter(name) for name in ("T", "mT")}


class Derivations:
    """An expression for each tensor that does not depend on the model's input."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = dict(model.named_modules())
        self._held = WeakIdKeyDictionary()  # each tensor's expression, and its version then
        for path, module in reversed(self._modules.items()):  # a tied tensor keeps its first name
            own = {**vars(module), **dict(module.named_buffers(recurse=False))}
            for name, value in {**own, **dict(module.named_parameters(recurse=False))}.items():
                if isinstance(value, Tensor):
                    stored = Stored(_joined(path, name), isinstance(value, nn.Parameter))
                    self._held[value] = stored, None

    def _of(self, tensor: Tensor) -> Expression | None:
        expression, version = self._held.get(tensor, (None, None))
        return expression if version in (None, tensor_version(tensor)) else None

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a torch function, and note its results if all of its tensors are known."""
        func = _GETTERS.get(func, func)
        inputs = tensors_in((args, kwargs))
        known = {id(tensor): self._of(tensor) for tensor in inputs}
        version = tensor_version(inputs[0]) if inputs else None
        result = func(*args, **kwargs)
        if None in known.values():
            return result
        in_place = bool(inputs) and tensor_version(inputs[0]) != version
        made = inputs[:1] if in_place else tensors_in(result)
        if made and _can_repeat(func, (args, kwargs)):
            parts = tree_map(lambda x: known[id(x)] if isinstance(x, Tensor) else x, (args, kwargs))
            for index, tensor in enumerate(made):
                if self._of(tensor) is None:  # not an input that is handed back, or a parameter
                    digest = hashlib.sha256(_pickled(func) + repr((parts, index)).encode())
                    expression = Computed(
                        func, parts[0], parts[1], index, in_place, digest.hexdigest()
                    )
                    self._held[tensor] = expression, tensor_version(tensor)
        return result

    def source(self, weight: Tensor, made_of: frozenset[str], path: str, op: str) -> WeightSource:
        """For a weight that the op named ``op`` reads, in the module at ``path``."""
        module, expression = self._modules[path], self._of(weight)
        if isinstance(expression, Stored):
            own = [
                n for n, parameter in module.named_parameters(recurse=False) if parameter is weight
            ]
            stored = Stored(_joined(path, own[0]), True) if own else expression
            return WeightSource(stored.key, made_of, stored)
        name = _joined(path, "weight") if "#" not in op and _is_weight_of(module, weight) else op
        owners = {path, *(parameter.rpartition(".")[0] for parameter in made_of)}
        return WeightSource(name, made_of, expression, self._settings(owners, expression))

    def _settings(self, owners: set[str], expression: Expression | None) -> tuple[Any, ...]:
        """The attributes of these modules whose values the expression seems to have built in."""
        numbers = {value for value in _constants(expression, set()) if type(value) is float}
        return tuple(
            (_joined(path, name), value)
            for path in sorted(owners)
            for name, value in vars(self._modules[path]).items()
            if type(value) is float and value in numbers
        )


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _is_weight_of(module: nn.Module, weight: Tensor) -> bool:
    if parametrize.is_parametrized(module, "weight"):
        return True
    own = getattr(module, "weight", None)
    return isinstance(own, Tensor) and own.shape == weight.shape


def _constants(expression: Any, seen: set[int]) -> list[Any]:
    if not isinstance(expression, Computed):
        return [expression]
    if id(expression) in seen:
        return []
    seen.add(id(expression))
    parts = tree_leaves((expression.args, expression.kwargs))
    return [value for part in parts for value in _constants(part, seen)]


def _can_repeat(func: Any, operands: Any) -> bool:
    parts = tree_leaves(operands)
    return all(isinstance(p, Tensor) or type(p) in _PLAIN for p in parts) and bool(_pickled(func))


@functools.lru_cache(maxsize=1024)
def _pickled(func: Any) -> bytes:
    """Empty if it cannot be pickled, as the graph is when workers share it."""
    try:
        return pickle.dumps(func)
    except (pickle.PicklingError, TypeError, AttributeError):
        return b""
