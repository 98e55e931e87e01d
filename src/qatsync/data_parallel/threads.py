"""Lasting worker threads that run a job each under the caller's thread-local state."""

import contextvars
import os
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from qatsync import _torch_private as private
from qatsync.data_parallel.checkpoints import shield_from_checkpoint
from qatsync.data_parallel.meeting import Meeting


class CallerState:
    """What torch keeps for each thread, and a new thread would not have."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), True, torch.is_autocast_cache_enabled())
            for kind in {"cpu", *(device.type for device in devices)}
            if torch.is_autocast_enabled(kind)
        ]
        self._streams = [torch.accelerator.current_stream(d) for d in {*devices} if d.type != "cpu"]
        self._hooks = private.top_saved_tensors_hooks()
        self._modes = private.active_modes()
        self._threads = torch.get_num_threads()

    def enter(self, stack: ExitStack) -> None:
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        for stream in self._streams:
            torch.accelerator.set_stream(stream)
        if self._inference:
            stack.enter_context(torch.inference_mode())
        torch.set_grad_enabled(self._grad)
        for settings in self._autocast:
            stack.enter_context(torch.autocast(*settings))
        if self._hooks is not None:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*self._hooks))
        if any(self._modes):
            stack.enter_context(private.modes_pushed(*self._modes))


class Threads:
    """The first job runs on the calling thread, and each other one on a thread of its own."""

    def __init__(self) -> None:
        self._inboxes: list[queue.SimpleQueue[Any]] = []
        self._process = os.getpid()
        weakref.finalize(self, _dismiss, self._inboxes)

    def run(
        self, jobs: Sequence[Callable[[], Any]], devices: Sequence[torch.device], meeting: Meeting
    ) -> list[Any]:
        self._hire(devices[1:])
        results: list[Any] = [None] * len(jobs)

        def work(index: int, state: CallerState | None) -> None:
            try:
                with ExitStack() as stack:
                    if state is not None:
                        state.enter(stack)
                    if devices[index].type != "cpu":
                        stack.enter_context(torch.accelerator.device_index(devices[index].index))
                    meeting.start(index)
                    results[index] = jobs[index]()
            except BaseException as error:
                meeting.finish(index, error)
            else:
                meeting.finish(index)

        with shield_from_checkpoint():
            self._dispatch(work, len(jobs), CallerState(devices), meeting)
        if meeting.failure is not None:
            index, error = meeting.failure
            meeting.failure = None  # or the error's frames would keep the meeting, and it them
            raise _naming(error, meeting.name(index))
        return results

    def _dispatch(self, work: Any, count: int, state: CallerState, meeting: Meeting) -> None:
        pending = []
        try:
            for index in range(1, count):
                done = threading.Lock()  # an Event costs ten times as much
                done.acquire()
                job = partial(contextvars.copy_context().run, work, index, state)
                self._inboxes[index - 1].put((job, done))
                pending.append(done)
            work(0, None)
            _wait_for(pending)
        except BaseException as interrupt:
            # The next call must not find a replica still running.
            meeting.finish(0, interrupt)
            _wait_for(pending)
            raise

    def _hire(self, devices: Sequence[torch.device]) -> None:
        if self._process != os.getpid():  # threads do not survive a fork
            self._process = os.getpid()
            self._inboxes.clear()
        for device in devices[len(self._inboxes) :]:
            inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
            name = f"qatsync-replica-{len(self._inboxes) + 1}"
            threading.Thread(target=_serve, args=(inbox, device), name=name, daemon=True).start()
            self._inboxes.append(inbox)


def _wait_for(locks: Sequence[Any]) -> None:
    for lock in locks:
        with lock:
            pass


def _serve(inbox: "queue.SimpleQueue[Any]", device: torch.device) -> None:
    if device.type == "cuda":
        # Any call gives the thread a CUDA context. cuBLAS warns if it comes first.
        with suppress(RuntimeError), torch.cuda.device(device):
            torch.cuda.current_stream().query()
    while (task := inbox.get()) is not None:
        job, done = task
        job()
        del task, job  # they hold the call's tensors
        done.release()


def _dismiss(inboxes: "list[queue.SimpleQueue[Any]]") -> None:
    for inbox in inboxes:
        inbox.put(None)


def _naming(error: BaseException, replica: str) -> BaseException:
    """The same error, so that handlers of its type still work, with the replica in its text."""
    if not isinstance(error, Exception):
        return error
    if len(error.args) <= 1 and str(error) == "".join(map(str, error.args)):
        error.args = (f"in {replica}: {error}",)
    if replica not in str(error):
        error.add_note(f"Raised in {replica}.")
    return error
