"""Arranging a graph's steps into the tables that frames look things up in."""

from collections import Counter
from collections.abc import Iterable, Mapping

from qatsync.model import ops
from qatsync.model.graph import Calls, Graph, Key, Numbering, Path, module_of
from qatsync.model.plan import Placed, Scope, Series, Step, Table

_IN_FLOAT = Step("")
_LAYER_KINDS = {op.kind for op in ops.OPS.values() if op.role in ("weighted", "recurrent")}
_ALL_IN_FLOAT = Table({kind: Series((_IN_FLOAT,), frozenset(), 1) for kind in sorted(_LAYER_KINDS)})


def place_modules(
    graph: Graph, steps: Mapping[Key, Step], names: Iterable[str]
) -> dict[str, Placed]:
    uses = Counter(module_of(path) for path in graph.eval_calls)
    scopes: dict[Path, Scope] = {}
    for path in sorted(graph.eval_calls, key=len, reverse=True):
        calls = graph.eval_calls[path]
        in_training = _for_training(calls, graph.train_calls.get(path, Calls()))
        tables = (_table(path, each, steps, scopes, uses) for each in (calls, in_training))
        scopes[path] = Scope(*tables)
    first = {module_of(path): scopes[path] for path in reversed(graph.eval_calls)}
    train_only = Scope(_ALL_IN_FLOAT, _ALL_IN_FLOAT)
    return {
        name: Placed(name, first.get(name, train_only if name in graph.train_modules else Scope()))
        for name in names
    }


def _for_training(evaluated: Calls, trained: Calls) -> Calls:
    """A training run that stopped short, as layer drop makes it, says nothing about the rest."""
    numberings = dict(evaluated.numberings)
    for label, numbering in trained.numberings.items():
        known = numberings.get(label)
        if known is not None and numbering.numbers == known.numbers[: len(numbering.numbers)]:
            numbering = Numbering(known.numbers, known.lengths | numbering.lengths, known.loop)
        numberings[label] = numbering
    return Calls(numberings, evaluated.entries | trained.entries)


def _table(
    path: Path,
    calls: Calls,
    steps: Mapping[Key, Step],
    scopes: Mapping[Path, Scope],
    uses: Mapping[str, int],
) -> Table:
    table = Table(entries=calls.entries)
    for label, numbering in calls.numberings.items():
        numbers, lengths, loop = numbering.numbers, frozenset(numbering.lengths), numbering.loop
        if not label.endswith("()"):
            found = [_IN_FLOAT if n is None else steps[Key(path, label, n)] for n in numbers]
            if any(step != Step(step.name) for step in found):
                table.ops[label] = Series(tuple(found), lengths, loop)
            elif label in _LAYER_KINDS:
                # Listed, so that they are not taken for layers that prepare never met.
                table.ops[label] = Series((_IN_FLOAT,), lengths, 1)
        elif uses.get(name := label[:-2], 0) > 1:
            called = [None if n is None else scopes[(*path, (name, n))] for n in numbers]
            alike = all(scope == called[0] for scope in called)
            table.children[name] = Series(tuple(called[:1] if alike else called), lengths, loop)
    return table
