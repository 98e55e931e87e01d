"""The plan of one block of a model, free of the block's place. Blocks that repeat get equal ones.

Names have a star for the block's number, and rows and stretches count from the block's first.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from qatsync.ops.sites import ActivationSite, OpPlan, Stretch, WeightSite
from qatsync.ops.weight_sources import Stacked
from qatsync.planning.plan import ModulePlan, Scope, Series, Table

T = TypeVar("T")
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class BlockPlan(NamedTuple):
    modules: tuple[ModulePlan | None, ...]  # None for one that belongs to another part of the model
    stacks: tuple[Stacked, ...]  # of experts, which the comparison of weight sites leaves out


class Place(NamedTuple):
    """What tells a block from its equals."""

    parts: dict[str, slice]  # of each table that it uses: "ranges", "clips", "scales", "factors"
    weights: dict[str, str]  # the name of each weight site in the model's plan, and in the block's


def plan_block(name: str, modules: Sequence[ModulePlan]) -> tuple[BlockPlan, Place] | None:
    """None if it has no number, or has sites inside a module that other parts of the model call."""
    if not _NUMBER.search(name):
        return None
    survey = _Moved(name, {})
    survey.modules(modules)
    if survey.has_sites_outside:
        return None
    moved = _Moved(name, {table: part.start for table, part in survey.place.parts.items()})
    return BlockPlan(moved.modules(modules), tuple(moved.stacks)), moved.place


class _Moved:
    """Copies plans with each table starting at ``starts``, and notes what they use."""

    def __init__(self, block: str, starts: dict[str, int]) -> None:
        self._prefix = re.compile(rf"^{re.escape(block)}(?!\w)")
        self._starred, self._starts = _NUMBER.sub("*", block), starts
        self.place = Place({}, {})
        self.stacks: list[Stacked] = []
        self.has_sites_outside = False

    def modules(self, plans: Sequence[ModulePlan]) -> tuple[ModulePlan | None, ...]:
        return tuple(
            ModulePlan(self._name(plan.name), self._scope(plan.scope))
            if self._prefix.match(plan.name)
            else None
            for plan in plans
        )

    def _name(self, name: str) -> str:
        return self._prefix.sub(lambda _: self._starred, name)

    def _scope(self, scope: Scope) -> Scope:
        return Scope(self._table(scope.eval), self._table(scope.train))

    def _table(self, table: Table) -> Table:
        self.has_sites_outside |= not all(map(self._prefix.match, table.children))
        return replace(
            table,
            ops={kind: _each(self._op, ops) for kind, ops in table.ops.items()},
            children={self._name(n): _each(self._scope, s) for n, s in table.children.items()},
            entries={
                method: {self._label(label): count for label, count in counts.items()}
                for method, counts in table.entries.items()
            },
        )

    def _label(self, label: str) -> str:
        """Of a counter: a kind of op, or a child's name with brackets."""
        return self._name(label) if label.endswith("()") else label

    def _op(self, op: OpPlan) -> OpPlan:
        site = self._activation
        return replace(
            op,
            name=self._name(op.name),
            incoming=op.incoming and site(op.incoming),
            inputs=tuple(each and site(each) for each in op.inputs),
            inner=tuple(map(site, op.inner)),
            output=op.output and site(op.output),
            weight=op.weight and self._weight(op.weight),
            bias=op.bias and replace(op.bias, input=site(op.bias.input)),
        )

    def _activation(self, site: ActivationSite) -> ActivationSite:
        name = self._name(site.name) if self._prefix.match(site.name) else "an earlier site"
        row = site.row if site.row < 0 else self._start("ranges", site.row, site.row + 1)
        return replace(site, name=name, row=row)

    def _weight(self, site: WeightSite) -> WeightSite:
        name = self.place.weights[site.name] = self._name(site.name)
        for source in site.sources:
            if isinstance(stack := source.expression, Stacked):
                self.stacks.append(replace(stack, key=self._name(stack.key)))
        return replace(
            site,
            name=name,
            clips=site.clips and self._stretch("clips", site.clips),
            pinned=site.pinned and self._stretch("scales", site.pinned),
            factors=site.factors and self._stretch("factors", site.factors),
        )

    def _stretch(self, table: str, stretch: Stretch) -> Stretch:
        start = self._start(table, stretch.start, stretch.stop)
        return Stretch(self._name(stretch.name), start, start + stretch.size)

    def _start(self, table: str, start: int, stop: int) -> int:
        known = self.place.parts.get(table, slice(start, stop))
        self.place.parts[table] = slice(min(known.start, start), max(known.stop, stop))
        return start - self._starts.get(table, 0)


def _each(move: Callable[[T], T], series: Series[T]) -> Series[T]:
    return replace(series, items=tuple(item and move(item) for item in series.items))
