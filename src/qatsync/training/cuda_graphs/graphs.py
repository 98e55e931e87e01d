"""Choosing, for each call of a model, between an eager run, a capture and a replay."""

import functools
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qatsync.runtime.changes import replayed_later
from qatsync.training.cuda_graphs import audit, device, obstacles
from qatsync.training.cuda_graphs.call import Call, Forward, output_tensors, replaced
from qatsync.training.cuda_graphs.recording import Recording
from qatsync.training.cuda_graphs.refusal import NotReplayable
from qatsync.training.cuda_graphs.snapshot import Snapshot

# Eager calls before a capture: one builds kernels and caches, one is audited, and one shows
# whether forward changes anything, and which outputs the loss uses.
_WARM_UP = 3
_RECENT = 8  # a shape that stays away for more calls, as an epoch's last does, warms up anew
_IDLE = 50  # calls after which a shape gives its graphs up to a new one
_WORTH_A_CAPTURE = 10  # replays
_CHANGES_TOLERATED = 8  # in a row, with no graph in between that was worth its capture
_REST = 200  # eager calls after that many changes, before the next try
_PATIENCE = 100  # calls in a row that find no graph, before a warning

_capturing = threading.Lock()  # torch allows one capture at a time
_this_thread = threading.local()


@dataclass
class _Use:
    """What the loop does with the outputs. Those hold on to it, so it must hold no graph."""

    outputs: set[int] = field(default_factory=set)  # the positions of those that get a gradient
    saw_create_graph: bool = False


@dataclass
class _Shape:
    """What is known of the calls with one signature."""

    calls: int = 0
    last_call: int = 0
    use: _Use = field(default_factory=_Use)
    recordings: list[Recording] = field(default_factory=list)


def _warn(reason: str) -> None:
    warnings.warn(f"qatsync: the model runs without CUDA graphs, because {reason}", stacklevel=2)


@contextmanager
def _as_outermost() -> Iterator[None]:
    """The graphs of a model inside this one would hide its Python from the audit."""
    _this_thread.is_running = True
    try:
        yield
    finally:
        _this_thread.is_running = False


class CudaGraphs:
    """The graphs of one forward. ``model`` holds every module that it runs."""

    def __init__(
        self, model: nn.Module, max_graphs: int = 4, warn: Callable[[str], None] = _warn
    ) -> None:
        self._model, self._max_graphs, self._warn = model, max_graphs, warn
        self._running = threading.Lock()
        self._code = audit.CodeSeen()
        self._snapshot: Snapshot | None = None
        self._shapes: dict[Hashable, _Shape] = {}
        self._refused = self._hindered = self._warned = False
        self._calls = self._misses = self._changes = self._rest = 0

    def takes(self, model: nn.Module) -> bool:
        """False for the replicas of a DataParallel, and for all calls that a ``run`` makes."""
        return (
            model is self._model
            and model.training
            and not (self._refused or self._running.locked())
            and not getattr(_this_thread, "is_running", False)
            and obstacles.is_ordinary_training_call()
        )

    def run(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """``forward(*args, **kwargs)``, for a call that this ``takes``."""
        with self._running, _as_outermost():
            try:
                route = self._route(forward, args, kwargs)
            except NotReplayable as reason:
                self._refuse(str(reason))
                route = None
            return forward(*args, **kwargs) if route is None else route()

    def _route(
        self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[], Any] | None:
        """How to run this call, or None for plain eager mode."""
        snapshot = self._current_snapshot()
        if snapshot is None or not all(map(obstacles.is_training_as_usual, snapshot.roots)):
            return None
        call = Call(args, kwargs, snapshot.device)
        shape = self._shape_of((call.signature, snapshot.switches()))
        if shape.use.saw_create_graph or any(each.saw_create_graph for each in shape.recordings):
            raise NotReplayable("the loop takes its second derivative, with create_graph=True")
        recording = next((each for each in shape.recordings if not each.is_busy), None)
        has_room = recording is None and self._make_room()
        if has_room and shape.calls >= _WARM_UP:
            recording = self._capture(forward, call, snapshot, shape)
        if recording is not None:
            self._misses, self._warned = 0, False
            return functools.partial(recording.replay, call)
        self._count_miss()
        if not has_room or not obstacles.can_audit():
            return None
        shape.calls += 1
        if shape.calls == 1:
            return functools.partial(self._run_first, forward, call, snapshot)
        if shape.calls == 2:
            return functools.partial(self._run_audited, forward, call, snapshot)
        return functools.partial(self._run_compared, forward, call, snapshot, shape)

    def _current_snapshot(self) -> Snapshot | None:
        """After a change, the graphs are dropped. None while the model cannot have any."""
        if self._rest:
            self._rest -= 1
            return None
        if self._snapshot is not None:
            if (change := self._snapshot.change()) is None:
                return None if self._hindered else self._snapshot
            self._count_change(change)
        self._snapshot, self._shapes = None, {}
        home = next(self._model.parameters()).device
        if home.type != device.TYPE or self._rest:
            return None
        self._snapshot, self._hindered = Snapshot(self._model, self._code, home), False
        try:
            obstacles.check_modules(self._model, self._snapshot)
        except NotReplayable as reason:  # until the next change, which may remove the hook
            self._hindered = True
            self._warn_once(str(reason))
        return None if self._hindered else self._snapshot

    def _shape_of(self, signature: Hashable) -> _Shape:
        self._calls += 1
        self._shapes = {
            key: shape
            for key, shape in self._shapes.items()
            if shape.recordings or self._calls - shape.last_call <= _RECENT
        }
        shape = self._shapes.setdefault(signature, _Shape())
        shape.last_call = self._calls
        return shape

    def recordings(self) -> list[Recording]:
        return [recording for shape in self._shapes.values() for recording in shape.recordings]

    def vouch(self) -> Snapshot | None:
        """The model's state, if it is one in which the model has been audited and captured."""
        snapshot = self._snapshot
        return snapshot if snapshot and self.recordings() and snapshot.change() is None else None

    def _make_room(self) -> bool:
        """Whether another graph may be captured, if need be in the place of a long idle one."""
        if len(self.recordings()) >= self._max_graphs:
            captured = (shape for shape in self._shapes.values() if shape.recordings)
            oldest = min(captured, key=lambda shape: shape.last_call)
            if self._calls - oldest.last_call > _IDLE:
                oldest.recordings.clear()
        return len(self.recordings()) < self._max_graphs

    def _run_first(self, forward: Forward, call: Call, snapshot: Snapshot) -> Any:
        output = call.run(forward)
        if not self.recordings() and snapshot.change() is not None:  # it has filled a cache
            self._snapshot = Snapshot(self._model, self._code, snapshot.device)
        return output

    def _run_audited(self, forward: Forward, call: Call, snapshot: Snapshot) -> Any:
        faults: list[str] = []
        with audit.auditing(self._code, faults):
            output = call.run(forward)
        if faults:
            self._refuse(faults[0])
        elif snapshot.change() is None or not self.recordings():
            self._snapshot = Snapshot(self._model, self._code, snapshot.device)
        return output

    def _run_compared(self, forward: Forward, call: Call, snapshot: Snapshot, shape: _Shape) -> Any:
        check = _checker_of_side_effects(call, snapshot)
        output = call.run(forward)
        try:
            check()
            return _with_noted_gradients(output, shape.use)
        except NotReplayable as reason:
            self._refuse(str(reason))
            return output

    def _capture(
        self, forward: Forward, call: Call, snapshot: Snapshot, shape: _Shape
    ) -> Recording:
        check = _checker_of_side_effects(call, snapshot)
        try:
            with _capturing, replayed_later(snapshot.roots):
                recording = Recording(forward, call, snapshot, shape.use.outputs)
        except NotReplayable:
            raise
        except Exception as error:  # a fault of the model's own comes again in the eager call
            raise NotReplayable(audit.why_capture_failed(error)) from error
        check()
        shape.recordings.append(recording)
        return recording

    def _count_miss(self) -> None:
        self._misses += 1
        if self._misses == _PATIENCE:
            self._warn_once(
                f"none of its last {_PATIENCE} calls has found one. Its arguments keep changing in "
                f"shape or value, or all of max_graphs={self._max_graphs} are taken."
            )

    def _count_change(self, name: str) -> None:
        paid = any(recording.replays >= _WORTH_A_CAPTURE for recording in self.recordings())
        self._changes = 0 if paid else self._changes + 1
        if self._changes == _CHANGES_TOLERATED:
            self._changes, self._rest = 0, _REST
            self._warn_once(f"{name} keeps changing. Keep it in a buffer, and write in place.")

    def _refuse(self, reason: str) -> None:
        self._refused, self._snapshot, self._shapes = True, None, {}
        self._warn_once(reason)

    def _warn_once(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            self._warn(reason)


def _checker_of_side_effects(call: Call, snapshot: Snapshot) -> Callable[[], None]:
    """It raises if anything on the host has changed since this call."""
    contents, draws = call.contents(), audit.random_states()

    def check() -> None:
        for owner, state in audit.random_states().items():
            if state != draws.get(owner):
                raise NotReplayable(f"it draws from {owner} random numbers")
        if (name := snapshot.change()) is not None:
            raise NotReplayable(f"its forward changes {name}, which a replay would not do")
        if snapshot.iterators:
            raise NotReplayable(f"it reads the iterator {snapshot.iterators[0]}")
        if call.contents() != contents:
            raise NotReplayable("its forward writes to its arguments")

    return check


def _with_noted_gradients(output: Any, use: _Use) -> Any:
    """Copies tell a gradient that comes from the loss from one that comes from another output."""

    def note(position: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            use.outputs.add(position)
            use.saw_create_graph |= torch.is_grad_enabled()

    tensors = output_tensors(output)
    copies = [tensor.clone() for tensor in tensors]
    for position, copy in enumerate(copies):
        if copy.requires_grad:
            copy.register_hook(functools.partial(note, position))
    return replaced(output, tensors, copies)


class ModelGraphs:
    """A prepared model's attribute. Code that looks through a model's state finds none in here."""

    __slots__ = ("_settings", "recordings", "run", "takes")

    def __init__(self, model: nn.Module, max_graphs: int) -> None:
        self.__setstate__((model, max_graphs))

    def __getstate__(self) -> tuple[nn.Module, int]:
        """A copy of the model captures graphs of its own."""
        return self._settings

    def __setstate__(self, settings: tuple[nn.Module, int]) -> None:
        self._settings, graphs = settings, CudaGraphs(*settings)
        self.takes, self.run, self.recordings = graphs.takes, graphs.run, graphs.recordings
