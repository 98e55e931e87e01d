"""Sizes at which a trace may be wrong, read from the conditions that tracing assumed."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qatsync._torch_private import assumed_conditions

# The names of some dynamic axes, and a size to give them all.
Probe = tuple[frozenset[str], int]


def unproven_sizes(program: torch.export.ExportedProgram) -> Iterator[Probe]:
    """For each assumption, the sizes nearest the example's that break it."""
    for symbol, sizes in program.range_constraints.items():
        ends = (sizes.lower - 1, sizes.upper + 1)
        yield from ((frozenset([str(symbol)]), int(end)) for end in ends if end.is_Integer)
    nodes = _size_nodes(program)
    if not nodes:
        return
    example = {node.expr: node.hint for node in nodes if node.expr.is_Symbol}
    for condition in assumed_conditions(nodes[0]):
        used = frozenset(condition.free_symbols)
        if used and used <= example.keys():
            for symbols in {used, *(frozenset([symbol]) for symbol in used)}:
                if (size := _breaking(condition, symbols, example)) is not None:
                    yield frozenset(map(str, symbols)), size


def _size_nodes(program: torch.export.ExportedProgram) -> list[Any]:
    inputs = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    sizes: list[Any] = [size for x in inputs if isinstance(x, Tensor) for size in x.shape]
    return [size.node for size in sizes if isinstance(size, torch.SymInt)]


def _breaking(condition: Any, symbols: frozenset[Any], example: dict[Any, int]) -> int | None:
    """Tries what the numbers in the condition make, as 8 for ``4 * n != 32`` or ``n + 1 != 9``."""
    own = max(example[symbol] for symbol in symbols)
    numbers = {abs(int(atom)) for atom in condition.atoms() if atom.is_Integer}
    numbers |= {1, *(example[each] for each in condition.free_symbols)}
    pairs = itertools.product(numbers - {0}, repeat=2)
    sizes = {size for a, b in pairs for size in (a + b, a - b, a * b, a // b, a // b + 1)}
    sizes |= {math.isqrt(number) + step for number in numbers for step in (-1, 0, 1)}
    # The powers of two are for thresholds that the numbers do not spell out.
    sizes |= {2**power for power in range(1, 12)}
    alone = condition.subs({each: size for each, size in example.items() if each not in symbols})
    for size in sorted(sizes, key=lambda size: (abs(size - own), -size)):
        try:
            if size > 1 and not alone.subs(dict.fromkeys(symbols, size)):
                return size
        except (ArithmeticError, TypeError):  # such as a window that no longer fits
            continue
    return None
