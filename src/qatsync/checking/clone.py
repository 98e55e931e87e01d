"""A copy of a model to experiment on."""

import copy
from functools import partial
from typing import Any

from torch import Tensor, nn

from qatsync._trees import is_record
from qatsync.data_parallel.rebind import CONTAINERS, Rebinder
from qatsync.data_parallel.replicas import Replica


class _Cloner(Rebinder):
    def copy(self, value: Any, name: str) -> Any:
        result = super().copy(value, name)
        if result is not value or not is_record(value) or callable(value):
            return result
        try:
            return copy.deepcopy(value, self.made)
        except Exception:  # it holds a lock, a file or a graph
            return value


def _copy_tensor(to_cpu: bool, tensor: Tensor, name: str) -> Tensor:
    if isinstance(tensor, nn.UninitializedBuffer):
        return nn.UninitializedBuffer(device=tensor.device, dtype=tensor.dtype)  # type: ignore[call-arg]
    if isinstance(tensor, nn.Parameter):
        return copy.deepcopy(tensor)
    return tensor.detach().to("cpu" if to_cpu else tensor.device, copy=True)


def clone(model: nn.Module, to_cpu: bool) -> nn.Module:
    """Unlike deepcopy, this takes attributes with a graph, and lambdas that refer to the model."""
    modules = dict(model.named_modules())
    replica = Replica(modules, [])
    attributes = (value for module in modules.values() for value in vars(module).values())
    owned = {id(value): "" for value in attributes if isinstance(value, CONTAINERS)}
    cloner = _Cloner({}, owned, partial(_copy_tensor, to_cpu))
    cloner.made.update(replica.known)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        cloner.copy(tensor, name)
    for name, module in modules.items():
        cloner.fill(module, replica.modules[name], name)
    return replica.root
