"""Timing files on ExecuTorch, and finding which kernel ran each of their layers.

This happens in a process of its own. ExecuTorch has one pool of threads, and giving that another
size would leave each method that is already loaded with a pointer to the old one.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qatsync._examples import as_call
from qatsync.exporters.executorch.runtime import Program, Runtime
from qatsync.exporters.timing import PROFILED_RUNS, Kernel, take_turns

_PRODUCTS = ("Convolution", "Deconvolution", "Fully Connected")
_ON_INTEGERS = re.compile(r"\b(QC8|QS8|S8|X8)\b")
_TOTALS = ("DELEGATE_CALL", "OPERATOR_CALL", "Method::", "Program::")


def measure(
    paths: Sequence[Path], example: Any, threads: int, seconds: float
) -> tuple[list[float], list[list[Kernel]]]:
    inputs = Program(paths[0]).inputs(*as_call(example))
    with tempfile.TemporaryDirectory(prefix="qatsync-") as scratch:
        job, result = Path(scratch, "job.pt"), Path(scratch, "result.json")
        torch.save([list(map(str, paths)), inputs, threads, seconds], job)
        command = [sys.executable, "-m", __name__, str(job), str(result)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"timing on ExecuTorch failed: {done.stderr[-1000:]}")
        times, found = json.loads(result.read_text())
    return times, [[Kernel(*each) for each in own] for own in found]


def kernels(path: Path, inputs: list[Tensor]) -> list[Kernel]:
    """By ExecuTorch's own profiler, which lists the operators that XNNPACK has made."""
    # Times are wall times, which other programs can only add to.
    steps = [
        (each[0][0], min(t for _, t in each)) for each in zip(*_profile(path, inputs), strict=True)
    ]
    products = [place for place, (name, _) in enumerate(steps) if name.startswith(_PRODUCTS)]
    names = Program(path).metadata.layers
    layers = dict(zip(products, names, strict=True)) if len(products) == len(names) else {}
    return [
        Kernel(name, milliseconds, layers.get(place), bool(_ON_INTEGERS.search(name)))
        for place, (name, milliseconds) in enumerate(steps)
    ]


def _profile(path: Path, inputs: list[Tensor]) -> list[list[tuple[str, float]]]:
    """For each run, the name and the milliseconds of each step."""
    from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

    program = Runtime.get().load_program(path.read_bytes(), enable_etdump=True)
    for _ in range(PROFILED_RUNS):
        program.load_method("forward").execute(inputs)
    with tempfile.TemporaryDirectory(prefix="qatsync-") as scratch:
        dump = Path(scratch, "profile.etdp")
        program.write_etdump_result_to_file(str(dump), str(dump.with_suffix(".bin")))
        runs = deserialize_from_etdump_flatcc(dump.read_bytes()).run_data[-PROFILED_RUNS:]
    events = [[each.profile_event for each in run.events if each.profile_event] for run in runs]
    return [
        [
            (_name(e), (e.end_time - e.start_time) / 1e6)
            for e in run
            if not _name(e).startswith(_TOTALS)
        ]
        for run in events
    ]


def _name(event: Any) -> str:
    name = (event.name or event.delegate_debug_id_str).partition(" #")[0]
    # XNNPACK has no name for the table into which it joins a chain of ops on one int8 tensor.
    return "Lookup Table (X8)" if name == "Invalid Unary Op" else name.removeprefix("native_call_")


def _work(job: Path, result: Path) -> None:
    from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool

    paths, inputs, threads, seconds = torch.load(job)
    _unsafe_reset_threadpool(threads)
    files = [Program(Path(path)) for path in paths]
    times = take_turns(
        [functools.partial(f.method.execute, inputs) for f in files], threads, seconds
    )
    result.write_text(json.dumps([times, [kernels(Path(path), inputs) for path in paths]]))


if __name__ == "__main__":
    _work(*map(Path, sys.argv[1:]))
