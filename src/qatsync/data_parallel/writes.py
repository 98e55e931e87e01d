"""Carrying what the replicas wrote in forward back into the original."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qatsync._torch_private import tensor_versions
from qatsync.data_parallel.axes import Unmergeable
from qatsync.data_parallel.gather import Gather, agree, combine
from qatsync.data_parallel.rebind import MISSING
from qatsync.data_parallel.replicas import Replicas
from qatsync.data_parallel.structure import AUTO
from qatsync.data_parallel.visit import APPENDED, CONTENTS, Loan, Visit, Write

_ADVICE = 'Give merge={{"{}": ...}} an axis, "mean", "sum", "min", "max" or "first".'


class Writes:
    """All values are worked out before the first is stored, so an error stores none."""

    def __init__(self, replicas: Replicas, visits: Sequence[Visit], gather: Gather) -> None:
        self._replicas, self._visits, self._gather = replicas, visits, gather
        self._stores: list[Callable[[], None]] = []

    def collect(self, thorough: bool) -> None:
        slots: dict[tuple[int, Any], dict[int, Write]] = {}
        for index, visit in enumerate(self._visits):
            for pair, write in visit.writes():
                slots.setdefault((id(write.container), write.key), {})[index] = write
                if pair.owner not in self._replicas.restless:
                    self._replicas.unsettle([pair.owner])
        for writes in slots.values():
            write = next(iter(writes.values()))
            self._stores.append(partial(_assign, write, self._assigned(writes)))
        for loans in zip(*(visit.loans for visit in self._visits), strict=True):
            # A lent tensor that forward replaced is no longer the attribute.
            if not any(w.name == loans[0].name for ws in slots.values() for w in ws.values()):
                self._lent(loans)
        self._mirrored(thorough)

    def store(self) -> None:
        for store in self._stores:
            store()

    def _unknown(self, name: str, why: str) -> None:
        advice = _ADVICE.format(name.removesuffix(f".{APPENDED}"))
        self._gather.warn(name, f"{why}, so the first replica's value is kept. {advice}")

    def _assigned(self, writes: dict[int, Write]) -> Any:
        index, write = next(iter(writes.items()))
        visit, name = self._visits[index], write.name
        rows = [self._visits[i].share.rows for i in writes]
        gather = replace(self._gather, rows=list(map(len, rows)), home=visit.share.device)
        if any(each.value is MISSING for each in writes.values()):
            return gather.first(write.value)
        try:
            return self._merged(list(writes.values()), gather)
        except Unmergeable as error:
            if self._replicas.rules.of(name) != AUTO:
                raise
            self._unknown(name, f"forward sets {name}, but {error}")
            return gather.first(write.value)

    def _merged(self, writes: list[Write], gather: Gather) -> Any:
        name, given = writes[0].name, writes[0].given
        values, rules = [write.value for write in writes], self._replicas.rules
        rule = rules.of(name)
        is_buffer = name in rules.buffers
        if isinstance(values[0], set):
            return set().union(*values) - set().union(*(w.given - w.value for w in writes))
        if rule == AUTO and is_buffer:
            raise Unmergeable("no rule merges this buffer")
        if rule == AUTO and len(writes) < len(self._visits):
            raise Unmergeable("only some replicas did")
        if (
            rule == "sum"
            and not rules.starts_at_zero(name)
            and isinstance(given, Tensor | int | float)
        ):
            values = values[:1] + [write.value - write.given for write in writes[1:]]
        if (rule == AUTO or type(rule) is int) and (axis := _extended_axis(writes)) is not None:
            size = [write.given.shape[axis] for write in writes]
            new = [v.narrow(axis, n, v.shape[axis] - n) for v, n in zip(values, size, strict=True)]
            if rule != AUTO or not agree(new):
                old = writes[0].container[writes[0].key]
                return torch.cat([part.to(old.device) for part in (old, *new)], axis)
        merged = gather.merge(values, rule, (name,))
        # Replicas that each added their own row count to a number agree, and are all wrong.
        counted = {type(given), type(merged)} <= {int, float} and merged != given
        if rule == AUTO and name not in gather.joined:
            if counted:
                raise Unmergeable("its change may depend on the rows")
            changed = isinstance(given, Tensor) and isinstance(merged, Tensor)
            if changed and gather.axes.counts_rows((name,), merged, gather.evidence):
                raise Unmergeable("its value depends on the number of rows")
        return merged

    def _lent(self, loans: Sequence[Loan]) -> None:
        """Tensors that were changed in place."""
        name, source, _, axis, _ = loans[0]
        rule, copies = self._replicas.rules.of(name), [loan.copy for loan in loans]
        moved = tensor_versions(copies) != [loan.version for loan in loans]
        if rule == "first" and axis is None:
            return
        if isinstance(rule, str) and rule != AUTO:
            start = None if self._replicas.rules.starts_at_zero(name) else source
            merged = _reduce_in_place(rule, source, copies, self._gather.rows, start)
            self._stores.append(partial(_overwrite, source, merged))
        elif axis is not None and (moved or rule != AUTO):
            merged = torch.cat([copy.to(source.device) for copy in copies], axis)
            self._stores.append(partial(_overwrite, source, merged))
        elif type(rule) is int and any(copy.shape != source.shape for copy in copies):
            self._stores.append(
                partial(_overwrite, source, self._gather.cat(copies, rule, (name,)))
            )
        elif moved:
            if copies[0] is not source:
                self._stores.append(partial(_overwrite, source, copies[0]))
            self._unknown(name, f"forward changes {name} in place")

    def _mirrored(self, thorough: bool) -> None:
        parameters, buffers = self._replicas.parameters, self._replicas.buffers
        for index in sorted(buffers.written(thorough) - self._replicas.quiet_buffers):
            name = self._replicas.names[id(buffers.tensors[index])]
            self._unknown(name, f"forward changes the buffer {name}")
        for index in sorted(parameters.written(thorough)):
            tensor = parameters.tensors[index]
            name = self._replicas.names[id(tensor)]
            if self._replicas.rules.of(name) == "first":
                continue
            if not agree(
                [tensor, *(copies[index] for copies in parameters.copies[: self._others])]
            ):
                self._gather.warn(
                    name,
                    f"forward changes the parameter {name} differently in each replica, so the "
                    f'first one\'s value is kept. Say merge={{"{name}": "first"}} if that will do.',
                )

    @property
    def _others(self) -> int:
        return len(self._visits) - 1


def _extended_axis(writes: list[Write]) -> int | None:
    """The axis along which every replica appended to a tensor, as torch.cat([old, new]) does."""
    if not all(isinstance(w.given, Tensor) and isinstance(w.value, Tensor) for w in writes):
        return None
    old, new = writes[0].given, writes[0].value
    if old.dim() != new.dim() or old.numel() == 0 or old.dtype != new.dtype:
        return None
    axes = [axis for axis in range(old.dim()) if old.shape[axis] != new.shape[axis]]
    if len(axes) != 1:
        return None
    axis = axes[0]
    for write in writes:
        size = write.given.shape[axis]
        grew = write.value.dim() == old.dim() and write.value.shape[axis] > size
        if not (grew and write.value.narrow(axis, 0, size).equal(write.given)):
            return None
    return axis


@torch.no_grad()
def _reduce_in_place(
    rule: str, source: Tensor, copies: list[Tensor], rows: Sequence[int], start: Tensor | None
) -> Tensor:
    # An observer that one replica never reached is still empty there.
    present = [i for i, copy in enumerate(copies) if copy.numel()] or [0]
    values = [copies[i].to(source.device) for i in present]
    if rule == "sum" and start is not None and start.shape == values[0].shape:
        values[1:] = [_increase(value, start) for value in values[1:]]
    merged = combine(rule, values, [rows[i] for i in present])
    if rule == "mean":
        merged = merged if source.is_floating_point() or source.is_complex() else merged.round()
        # Rounding must not wear away a value that nobody changed.
        same = torch.stack([value == values[0] for value in values]).all(0)
        merged = torch.where(same, values[0], merged.to(source.dtype))
    return merged


def _increase(value: Tensor, start: Tensor) -> Tensor:
    if value.dtype == torch.bool:
        return value & ~start
    return torch.where(value == start, 0, value - start)  # inf - inf is no increase either


def _overwrite(target: Tensor, value: Tensor) -> None:
    with torch.no_grad():
        if target.shape != value.shape:
            target.data = torch.empty_like(value, dtype=target.dtype, device=target.device)
    with torch.set_grad_enabled(torch.is_grad_enabled() and not target.is_leaf):
        target.copy_(value)


def _assign(write: Write, value: Any) -> None:
    container = write.container
    if isinstance(container, dict):
        if value is MISSING:
            container.pop(write.key, None)
        else:
            container[write.key] = value
        return
    if write.key == CONTENTS:
        container.clear()
    (container.update if isinstance(container, set) else container.extend)(value)
