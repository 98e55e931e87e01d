"""Writes that cannot be merged because they go round the replicas: noticing them, at least."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from qatsync._torch_private import tensor_version, tensor_versions
from qatsync._trees import tensors_within
from qatsync.data_parallel import structure
from qatsync.data_parallel.gather import agree
from qatsync.data_parallel.replicas import Replicas
from qatsync.data_parallel.structure import AUTO
from qatsync.data_parallel.visit import Visit


class SharedObjects:
    """Taken before a call: the tensors in helper objects, and the values of tensor attributes."""

    def __init__(self, replicas: Replicas, visits: Sequence[Visit]) -> None:
        named = {**replicas.shared, **visits[0].shared}
        self._objects = {id(value): (name, value) for name, value in named.items()}.values()
        self._held = [_held(value) for _, value in self._objects]
        self._attributes = [
            (loan, loan.copy.detach().clone())
            for visit in visits
            for loan in visit.loans
            if replicas.rules.of(loan.name) == AUTO and not loan.copy.is_meta
        ]

    def report(self, warn: Callable[[str, str], None]) -> None:
        for (name, value), held in zip(self._objects, self._held, strict=True):
            if _changed(value, held):
                warn(
                    name,
                    f"forward writes tensors into {name}, a {type(value).__name__} that all "
                    "replicas share, so it holds single chunks. Keep them in a module's attribute, "
                    "list or dict, which are merged.",
                )
        for loan, before in self._attributes:
            unseen = tensor_version(loan.copy) == loan.version
            if unseen and not agree([before, loan.copy]):
                warn(
                    loan.name,
                    f"forward changes {loan.name} through .data, which is not merged without a "
                    f'rule. Give one with merge={{"{loan.name}": ...}}.',
                )


class Arguments:
    """Taken before a call: the tensors in each replica's arguments, which are mostly copies."""

    def __init__(self, parts: Sequence[dict[str, Any]]) -> None:
        self._parts = parts
        self._held = [{name: _held(value) for name, value in part.items()} for part in parts]

    def report(self, outputs: Sequence[Any], warn: Callable[[str, str], None]) -> None:
        for part, held, output in zip(self._parts, self._held, outputs, strict=True):
            for name, value in part.items():
                if _changed(value, held[name]) and (harm := self._harm(name, value, output)):
                    warn(f"argument {name}", f"forward changes its argument {name}, {harm}")

    def _harm(self, name: str, value: Any, output: Any) -> str | None:
        if sum(part[name] is value for part in self._parts) > 1:
            return (
                "which all replicas share. If forward also reads it, as it would a cache, the "
                "result is wrong: let forward create it."
            )
        # A replica's own structure is merged with the output, as in ``return batch``.
        returned = any(value is v for v in (output, *(structure.children(output) or {}).values()))
        if returned and not isinstance(value, Tensor):
            return None
        return "and that is not merged into the caller's. Return the new values instead."


def _changed(value: object, before: tuple[list[Tensor], list[int]]) -> bool:
    tensors, versions = _held(value)
    return list(map(id, tensors)) != list(map(id, before[0])) or versions != before[1]


def _held(value: object) -> tuple[list[Tensor], list[int]]:
    tensors = tensors_within(value)
    return tensors, tensor_versions(tensors)
