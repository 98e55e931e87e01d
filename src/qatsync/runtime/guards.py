"""Fewer guards for a compiled block.

Before each call, Dynamo checks every Python value that it read while tracing. Those of qatsync
would take several times as long as the block's own, and most of them cannot change.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from qatsync.interception.modes import COMPOSITES
from qatsync.ops.table import OPS
from qatsync.planning.plan import ModulePlan

_OWN_MODULE = re.compile(r"G\['__import_qatsync_dot_\w+'\]")
_PACKAGE = str(Path(__file__).parents[1])


def with_filter(kw: dict[str, Any]) -> dict[str, Any]:
    """The keywords for ``torch.compile``, which takes no options beside a mode."""
    if kw.get("mode") is not None:
        return kw
    return {**kw, "options": {"guard_filter_fn": needed, **(kw.get("options") or {})}}


def needed(guards: Sequence[Any]) -> list[bool]:
    """For each guard, whether to keep it. All that this does not recognise are kept."""
    code = _own_code(guards)
    tables = [g.name for g in guards if _is_table(g.value) and _owner(g) in code]
    # A plan is immutable, so the guard on its identity stands for all that is in it.
    plans = [
        f"{g.name}." for g in guards if g.guard_type == "ID_MATCH" and type(g.value) is ModulePlan
    ]

    def is_fixed(guard: Any) -> bool:
        if guard.guard_type == "DUPLICATE_INPUT":  # it also holds for another name
            return isinstance(guard.value, ModuleType) and guard.name in code
        return guard.name in code or any(part in guard.name for part in (*tables, *plans))

    return [not is_fixed(guard) for guard in guards]


def _own_code(guards: Sequence[Any]) -> set[str]:
    """The names that reach qatsync's code from one of its modules, through no state."""
    names = {found[0] for guard in guards if (found := _OWN_MODULE.match(guard.name))}
    for guard in sorted(guards, key=lambda guard: len(guard.name)):
        if _owner(guard) in names and _is_own(guard.value):
            names.add(guard.name)
    return names


def _owner(guard: Any) -> str:
    return guard.name.rpartition(".")[0]


def _is_own(value: Any) -> bool:
    if isinstance(value, CodeType):
        return value.co_filename.startswith(_PACKAGE)
    if isinstance(value, ModuleType):
        return value.__name__.startswith("qatsync.")
    return isinstance(value, type | FunctionType) and str(value.__module__).startswith("qatsync.")


def _is_table(value: Any) -> bool:
    return value is OPS or value is COMPOSITES
