"""Writes that cannot be merged because they go round the replicas: noticing them, at least."""

from collections.abc import Callable, Sequence

from torch import Tensor

from qatsync._torch_private import tensor_versions
from qatsync.parallel.data_parallel import trees
from qatsync.parallel.data_parallel.gather import agree
from qatsync.parallel.data_parallel.replicas import Replicas
from qatsync.parallel.data_parallel.trees import AUTO
from qatsync.parallel.data_parallel.visit import Visit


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
        for (name, value), (tensors, versions) in zip(self._objects, self._held, strict=True):
            now, now_versions = _held(value)
            if list(map(id, now)) != list(map(id, tensors)) or now_versions != versions:
                warn(
                    name,
                    f"forward writes tensors into {name}, a {type(value).__name__} that all "
                    "replicas share, so it holds single chunks. Keep them in a module's attribute, "
                    "list or dict, which are merged.",
                )
        for loan, before in self._attributes:
            unseen = tensor_versions([loan.copy]) == [loan.version]
            if unseen and not agree([before, loan.copy]):
                warn(
                    loan.name,
                    f"forward changes {loan.name} through .data, which is not merged without a "
                    f'rule. Give one with merge={{"{loan.name}": ...}}.',
                )


def _held(value: object) -> tuple[list[Tensor], list[int]]:
    tensors = trees.tensors_within(value)
    return tensors, tensor_versions(tensors)
