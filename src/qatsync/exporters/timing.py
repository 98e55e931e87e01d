"""Timing exported files on their runtime.

Each runtime has a ``measure(paths, example, threads, seconds)``, which returns the milliseconds of
each file, and the kernels of each.
"""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

NOISE = 1.03  # a file that takes no more than this times another's time is not called slower
PROFILED_RUNS = 7
_FEWEST_RUNS, _MOST_RUNS = 5, 200


class Kernel(NamedTuple):
    """One step of a runtime's plan for a file."""

    name: str
    milliseconds: float
    layer: str | None = None  # the name of the op whose products it computes, as summary has it
    on_integers: bool = False


def take_turns(runs: Sequence[Callable[[], object]], threads: int, seconds: float) -> list[float]:
    """The median milliseconds of each. By taking turns, they meet the same load."""
    # A thread's own clock stops while other programs have its core. Windows' ticks too slowly.
    clock = time.thread_time if threads == 1 and sys.platform != "win32" else time.perf_counter
    times: list[list[float]] = [[] for _ in runs]
    deadline = clock() + seconds
    while len(times[0]) < _FEWEST_RUNS or (len(times[0]) < _MOST_RUNS and clock() < deadline):
        for run, seen in zip(runs, times, strict=True):
            run()  # brings its weights back into the cache
            start = clock()
            run()
            seen.append(clock() - start)
    return [1000 * statistics.median(seen) for seen in times]
