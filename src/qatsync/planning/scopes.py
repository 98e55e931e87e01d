"""Arranging a graph's op plans into the tables that frames look things up in."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from qatsync.capture.graph import Calls, Graph, Key, Numbering, Path, module_of
from qatsync.ops.sites import OpPlan
from qatsync.ops.table import OPS
from qatsync.planning.plan import ModulePlan, Scope, Series, Table

_IN_FLOAT = OpPlan("")
_LAYER_KINDS = {op.kind for op in OPS.values() if op.is_layer}
_ALL_IN_FLOAT = Table({kind: Series((_IN_FLOAT,), frozenset(), 1) for kind in sorted(_LAYER_KINDS)})
_LENDING_KINDS = {*_LAYER_KINDS, "batch_norm"}
IN_FLOAT = Scope(_ALL_IN_FLOAT, _ALL_IN_FLOAT)
_UNSEEN = "was called in a way that prepare did not see, so this call"


def plan_modules(graph: Graph, ops: Mapping[Key, OpPlan]) -> dict[str, ModulePlan]:
    scopes = _Scopes(graph, ops)
    return {name: ModulePlan(name, scopes.from_elsewhere(name)) for name in graph.modules}


class _Scopes:
    """A module that holds a layer can lend its ranges to a call that has none of its own.

    An activation function cannot, since its next use may be on values of any size.
    """

    def __init__(self, graph: Graph, ops: Mapping[Key, OpPlan]) -> None:
        self.graph, self.ops = graph, ops
        self.uses: dict[str, list[Path]] = defaultdict(list)
        for path in graph.eval_calls:
            self.uses[module_of(path)].append(path)
        layers = (key for key, op in ops.items() if op.weight or key.kind in _LENDING_KINDS)
        self.lenders = _modules_around(layers)
        self.quantizing = _modules_around(key for key, op in ops.items() if op.does_work)
        self._made: dict[Path, Scope] = {}

    def at(self, path: Path) -> Scope:
        if path not in self._made:
            calls = self.graph.eval_calls[path]
            in_training = _for_training(calls, self.graph.train_calls.get(path, Calls()))
            self._made[path] = Scope(self._table(path, calls), self._table(path, in_training))
        return self._made[path]

    def from_elsewhere(self, name: str) -> Scope:
        """The scope of a module that is called from a place that prepare did not see."""
        if not self.uses[name]:
            return IN_FLOAT if name in self.graph.train_modules else Scope()
        first = self.at(self.uses[name][0])
        if not name or not self._has_sites_per_use(name):
            return first
        if name in self.lenders:
            return _with_problem(first, f"{_UNSEEN} takes the ranges of the module's first use")
        return _UNPLACED

    def _has_sites_per_use(self, name: str) -> bool:
        return len(self.uses[name]) > 1 and name in self.quantizing

    def _table(self, path: Path, calls: Calls) -> Table:
        table = Table(entries=calls.entries)
        for label, numbering in calls.numberings.items():
            if not label.endswith("()"):
                if series := self._op_series(path, label, numbering):
                    table.ops[label] = series
            elif called := self._child_series(path, label[:-2], numbering):
                table.children[label[:-2]] = called
        return table

    def _op_series(self, path: Path, kind: str, numbering: Numbering) -> Series[OpPlan] | None:
        numbers, lengths = numbering.numbers, frozenset(numbering.lengths)
        found = [
            _IN_FLOAT if n is None else self.ops.get(Key(path, kind, n), _IN_FLOAT) for n in numbers
        ]
        if any(op.does_work for op in found):
            return Series(tuple(found), lengths, numbering.loop)
        # Listed, so that they are not taken for layers that prepare never met.
        return Series((_IN_FLOAT,), lengths, 1) if kind in _LAYER_KINDS else None

    def _child_series(self, path: Path, name: str, numbering: Numbering) -> Series[Scope] | None:
        lends, uses = name in self.lenders, len(self.uses[name])
        if (lends and uses == 1) or not (lends or name in self.quantizing):
            return None
        own = [None if n is None else self.at((*path, (name, n))) for n in numbering.numbers]
        in_training = next(filter(None, own), None) if lends else Scope()
        called = tuple(scope or in_training for scope in own)
        if numbering.loop or lends:
            return Series(called, frozenset(numbering.lengths), numbering.loop)
        return Series((*called, _UNPLACED), frozenset(numbering.lengths), 1)


def _modules_around(keys: Iterable[Key]) -> set[str]:
    return {name for key in keys for name, _ in key.path}


def _with_problem(scope: Scope, problem: str) -> Scope:
    return Scope(replace(scope.eval, problem=problem), replace(scope.train, problem=problem))


_UNPLACED = _with_problem(Scope(), f"{_UNSEEN} runs in float")


def _for_training(evaluated: Calls, trained: Calls) -> Calls:
    """A training run that stopped short, as layer drop makes it, says nothing about the rest."""
    numberings = dict(evaluated.numberings)
    for label, numbering in trained.numberings.items():
        known = numberings.get(label)
        if known is not None and numbering.numbers == known.numbers[: len(numbering.numbers)]:
            numbering = Numbering(known.numbers, known.lengths | numbering.lengths, known.loop)
        numberings[label] = numbering
    return Calls(numberings, evaluated.entries | trained.entries)
