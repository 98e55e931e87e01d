"""Following one eager forward, to find Python that a replay would leave out."""

import dis
import inspect
import os
import random
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor

from qatsync import _torch_private as private

_STANDARD = frozenset({*sys.stdlib_module_names, "numpy"})
_FRAMEWORK = frozenset({"torch", "triton", "qatsync"})
_READ_USERS_VALUES = ("torch.distributions", "torch.optim")

_PYTHON_DRAW = "draws from Python's random numbers"
_BUILT_IN_CALLS: dict[Any, str] = {
    print: "prints",
    open: "opens a file",
    os.urandom: _PYTHON_DRAW,
    **dict.fromkeys((time.time, time.perf_counter, time.monotonic), "reads the clock"),
}
_TORCH_CALLS = {
    Tensor.register_hook.__code__: "puts a hook on a tensor",
    torch.cuda.synchronize.__code__: "waits for the GPU",
    torch.cuda.Stream.synchronize.__code__: "waits for the GPU",
}
_COLLECTIVES = (
    *("all_reduce", "all_gather", "all_to_all", "reduce", "broadcast", "gather", "scatter"),
    *("barrier", "send", "recv", "isend", "irecv"),
)


def is_library(module_name: Any) -> bool:
    """Whether a Python module is one whose inner state has no bearing on a model's results."""
    package = _package(module_name)
    return package in _STANDARD or package in _FRAMEWORK


def _package(module_name: Any) -> str:
    return str(module_name).partition(".")[0]


class CodeSeen:
    """The names that a model's own code uses, as opposed to torch's and the standard library's."""

    def __init__(self) -> None:
        self.attributes: set[str] = {"forward"}
        self.globals: dict[tuple[int, str], dict[str, Any]] = {}  # by the dict's id and the name
        self._codes: set[CodeType] = set()

    def add(self, code: CodeType, namespace: dict[str, Any]) -> None:
        if code in self._codes:
            return
        self._codes.add(code)
        # A string may be an argument of getattr.
        self.attributes.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
        for instruction in dis.get_instructions(code):
            if instruction.opname.endswith("_GLOBAL"):
                self.globals[id(namespace), instruction.argval] = namespace

    def add_unrun(self, function: Any) -> None:
        """A function that runs later, as a custom backward does, and the globals that it calls."""
        function = inspect.unwrap(function)
        if not isinstance(function, FunctionType) or function.__code__ in self._codes:
            return
        if not is_library(function.__globals__.get("__name__")):
            self.add(function.__code__, function.__globals__)
            for name in function.__code__.co_names:
                if isinstance(called := function.__globals__.get(name), FunctionType):
                    self.add_unrun(called)


@contextmanager
def auditing(seen: CodeSeen, faults: list[str]) -> Iterator[None]:
    """Note in ``seen`` what code runs, and in ``faults`` what it does that no graph can repeat."""
    codes: dict[CodeType, dict[str, Any]] = {}
    backwards: set[Any] = set()

    def on_event(frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            codes[frame.f_code] = frame.f_globals
            if frame.f_code.co_name in ("forward", "setup_context"):
                backwards.update(map(private.backward_of, frame.f_locals.values()))
            fault = _fault_of_entering(frame)
        else:
            fault = _fault_of_built_in(frame, function) if event == "c_call" else None
        if fault:
            faults.append(fault)

    # Compiled code would hide its Python, and the compiler's own would be taken for the model's.
    with torch.compiler.set_stance("force_eager"):
        sys.setprofile(on_event)
        try:
            yield
        finally:
            sys.setprofile(None)
    for code, namespace in codes.items():
        if not is_library(home := str(namespace.get("__name__"))):
            seen.add(code, namespace)
        elif home.startswith(_READ_USERS_VALUES):
            seen.attributes.update(code.co_names)
    for backward in backwards:
        seen.add_unrun(backward)


def _fault_of_entering(frame: FrameType) -> str | None:
    code = frame.f_code
    if code in _TORCH_CALLS:
        return _if_by_model(frame.f_back, _TORCH_CALLS[code])
    if code.co_filename == private.CHECKPOINT_FILE:
        return "it uses activation checkpointing, which runs its Python again in backward"
    module = frame.f_globals.get("__name__")
    if module == private.COLLECTIVES_MODULE and code.co_name.startswith(_COLLECTIVES):
        caller = _first_outside(frame, _STANDARD | {"torch"})
        if caller is not None and _package(caller.f_globals.get("__name__")) != "qatsync":
            return f"it calls torch.distributed.{code.co_name} at {_place(caller)}"
    return None


def _fault_of_built_in(frame: FrameType, function: Any) -> str | None:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, random.Random):
        return _if_by_model(frame, _PYTHON_DRAW)
    if function.__name__ == "retain_grad":
        return _if_by_model(frame, "calls retain_grad")
    return _if_by_model(frame, _BUILT_IN_CALLS[function]) if function in _BUILT_IN_CALLS else None


def _if_by_model(frame: FrameType | None, what: str) -> str | None:
    """Triton, for one, opens files and reads the clock when it builds a kernel."""
    caller = _first_outside(frame, _STANDARD)
    if caller is None or is_library(caller.f_globals.get("__name__")):
        return None
    return f"it {what} at {_place(caller)}"


def _first_outside(frame: FrameType | None, packages: frozenset[str]) -> FrameType | None:
    while frame is not None and _package(frame.f_globals.get("__name__")) in packages:
        frame = frame.f_back
    return frame


def _place(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def why_capture_failed(error: BaseException) -> str:
    """Only a capture can tell: transformers, for one, reads values unless it is being captured."""
    while "previous error" in str(error) and error.__context__ is not None:
        error = error.__context__  # code that ran on the way out has failed in its turn
    own = [
        f" at {frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not is_library(frame.f_globals.get("__name__"))
    ]
    place, text = "".join(own[-1:]), str(error).partition("\n")[0]
    if "stream is capturing" in text or "between CPU and CUDA" in text:
        return f"it waits for the GPU, to read or send a value{place}"
    return f"its capture failed{place}: {text}"


def random_states() -> dict[str, Any]:
    """Of the global generators on the host. A replay draws afresh only from the GPU's."""
    states = {"Python's": random.getstate(), "the CPU's": torch.get_rng_state().tolist()}
    if numpy := sys.modules.get("numpy"):
        states["NumPy's"] = [numpy.asarray(part).tolist() for part in numpy.random.get_state()]
    return states
