"""One replica during one call: the state that it is lent, and what it wrote."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qatsync._torch_private import tensor_version
from qatsync.data_parallel.rebind import MISSING, Pair, Rebinder
from qatsync.data_parallel.replicas import Replica, Replicas
from qatsync.data_parallel.split import Share, take
from qatsync.data_parallel.watch import Watch

APPENDED = "+"
CONTENTS = "*"


class Loan(NamedTuple):
    """A tensor that is not mirrored, and what the replica has in its place."""

    name: str
    source: Tensor
    copy: Tensor
    axis: int | None  # along which the replica has only its own rows
    version: int


class Write(NamedTuple):
    container: Any  # the original's
    key: Any  # or APPENDED or CONTENTS, for a list or a set
    name: str
    value: Any  # MISSING if it was deleted
    given: Any


class Visit:
    def __init__(
        self,
        replicas: Replicas,
        replica: Replica,
        modules: Mapping[str, nn.Module],
        share: Share,
        per_sample: Mapping[str, int],
    ) -> None:
        self.replica, self.share = replica, share
        self.loans: list[Loan] = []
        self.watches: list[tuple[list[Pair], Watch]] = []
        self.origin: dict[int, Any] = {}
        self.shared: dict[str, Any] = {}
        self._replicas, self._per_sample = replicas, per_sample
        if modules:
            rebinder = Rebinder(replica.known, replicas.owned, self._lend)
            # Outside inference mode, so that the copies count their versions.
            with torch.inference_mode(False):
                watch = replica.fill(modules, rebinder, replicas.rules if share.copy else None)
            self.watches.append((rebinder.pairs, watch))
            self.origin, self.shared = rebinder.origin, rebinder.shared

    def _lend(self, tensor: Tensor, name: str) -> Tensor:
        rules, share = self._replicas.rules, self.share
        rule = rules.of(name)
        axis = rule if type(rule) is int else self._per_sample.get(name)
        has_axis = axis is not None and -tensor.dim() <= axis < tensor.dim()
        if not has_axis or tensor.shape[axis] != share.total:  # type: ignore[index]
            axis = None
        # What the model keeps off its device, it keeps there on purpose.
        device = share.device if tensor.device == self._replicas.devices[0] else tensor.device
        own = share.copy or axis is not None or rules.combines(name)
        copy = take(tensor, axis, share._replace(device=device, copy=own))
        if share.copy and rules.starts_at_zero(name):
            copy = torch.zeros_like(copy)
        self.loans.append(Loan(name, tensor, copy, axis, tensor_version(copy)))
        return copy

    def lent(self, value: Any) -> bool:
        return id(value) in self.origin or id(value) in self.replica.origin

    def original(self, value: Any) -> Any:
        """The original's object, if this is the replica's stand-in for one."""
        return self.origin.get(id(value), self.replica.origin.get(id(value), value))

    def name_of(self, tensor: Tensor | None) -> str | None:
        return self._replicas.names.get(id(self.original(tensor)))

    def writes(self) -> Iterator[tuple[Pair, Write]]:
        for pairs, watch in self.watches:
            for position in watch.changed():
                pair = pairs[position]
                yield from ((pair, write) for write in _differences(pair, watch.before[position]))


def _differences(pair: Pair, before: Any) -> Iterator[Write]:
    source, now, prefix, _ = pair
    if isinstance(now, dict):
        for key in {**before, **now}:
            value, given = now.get(key, MISSING), before.get(key, MISSING)
            if value is not given:
                yield Write(source, key, f"{prefix}{key}", value, given)
        return
    items = list(now)
    kept = len(items) > len(before) and all(a is b for a, b in zip(items, before, strict=False))
    if isinstance(now, set):
        yield Write(source, CONTENTS, prefix[:-1], set(now), set(before))
    elif kept and before:
        yield Write(source, APPENDED, prefix + APPENDED, items[len(before) :], [])
    else:
        yield Write(source, CONTENTS, prefix[:-1], items, before)
