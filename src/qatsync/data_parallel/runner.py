"""One call of the wrapper, from the arguments to the merged result."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from qatsync._torch_private import in_functorch_transform
from qatsync.data_parallel import inputs, structure
from qatsync.data_parallel.axes import Axes, Evidence, Unmergeable
from qatsync.data_parallel.call import Call, Signature
from qatsync.data_parallel.folded import Folded
from qatsync.data_parallel.gather import Gather, GatherOutput
from qatsync.data_parallel.layouts import Layouts
from qatsync.data_parallel.meeting import Meeting
from qatsync.data_parallel.replicas import Replicas
from qatsync.data_parallel.row_check import RowCheck
from qatsync.data_parallel.seat import Seat
from qatsync.data_parallel.shared import Arguments, SharedObjects
from qatsync.data_parallel.split import Layout, shares
from qatsync.data_parallel.structure import AUTO
from qatsync.data_parallel.threads import Threads
from qatsync.data_parallel.trial import OUTPUT, Trial
from qatsync.data_parallel.visit import Visit
from qatsync.data_parallel.whole_batch import WholeBatch
from qatsync.data_parallel.writes import Writes


class Warner:
    """Says each thing once, on the caller's thread, when the call's work is done."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._pending: list[str] = []

    def __call__(self, subject: str, message: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            self._pending.append(message)

    def flush(self) -> None:
        while self._pending:
            warnings.warn(f"qatsync.DataParallel: {self._pending.pop(0)}", stacklevel=6)


class Runner:
    """Everything that the wrapper keeps between calls. None of it is saved or copied with it."""

    def __init__(
        self,
        devices: Sequence[torch.device],
        output_device: torch.device,
        dim: int,
        in_dims: Any,
        out_dims: Any,
        merge: Mapping[str, Any],
        sync: bool,
    ) -> None:
        self.devices, self.output_device, self.dim = devices, output_device, dim
        self.in_dims, self.sync = in_dims, sync
        self.out_dims = AUTO if out_dims is None else out_dims
        self.warn = Warner()
        self.replicas = Replicas(devices, merge)
        self.threads = Threads()
        self.layouts = Layouts(self.warn)
        self.row_check = RowCheck(self.warn, len(devices), out_dims is not None)
        self.axes = Axes(dim, self.warn)
        self.folded = Folded(self.warn)
        self.per_sample: dict[str, int] = {}  # attributes that were joined, and along which axis
        self._signature: tuple[nn.Module, Signature] | None = None
        self._last: tuple[Any, Any, Layout | None] = None, None, None  # most calls repeat it
        self._calls: Counter[bool] = Counter()
        self._lock = threading.RLock()

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._lock:
            if self._signature is None or self._signature[0] is not module:
                self._signature = module, Signature(module, self.in_dims)
                self._last = None, None, None
            call = Call(self._signature[1], args, kwargs, module.training)
            trial = Trial(self.replicas, call, self.per_sample)
            layout = self._choose_layout(module, call, trial)
            if layout is None:
                result = self._run_whole(module, args, kwargs)
            else:
                result = self._run_split(call, layout, trial)
            self.warn.flush()
            return result

    def _choose_layout(self, module: nn.Module, call: Call, trial: Trial) -> Layout | None:
        if len(self.devices) == 1:
            return None
        if in_functorch_transform() or torch.jit.is_tracing():
            self.warn("transform", "torch.func and tracing see one thread, so nothing is split.")
            return None
        if not self.replicas.update(module):
            return None  # lazy layers take their shapes and initial values from this call
        outline = call.outline()
        if outline is None or outline != self._last[0]:
            readings = inputs.readings(call.parts, self.dim)
            if not readings:
                self.warn("no batch", "found no batch in the arguments, so nothing is split.")
            layout = self.layouts.choose(readings, call.context, trial.works)
            if layout and layout.rows > 1 and not self.row_check.allows(call, layout, trial):
                layout = None
            self._last = outline, call.context, layout
        _, call.context, layout = self._last
        return layout if layout is not None and layout.rows > 1 else None

    def _run_whole(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        home = self.devices[0]
        args, kwargs = structure.move((args, kwargs), home)
        if home.type == "cpu":
            output = module(*args, **kwargs)
        else:
            with torch.accelerator.device_index(home.index):
                output = WholeBatch(None).call(module, args, kwargs)
        return output if self.output_device == home else structure.move(output, self.output_device)

    def _run_split(self, call: Call, layout: Layout, trial: Trial) -> Any:
        # Reading every byte finds writes that move no version. It stalls a GPU, so it gets rarer.
        self._calls[call.training] += 1
        thorough = self._calls[call.training].bit_count() == 1
        visits = self._visits(layout)
        shared = SharedObjects(self.replicas, visits) if thorough else None
        parts = [call.named_part(layout, visit.share) for visit in visits]
        arguments = Arguments(parts)
        outputs = self._apply(list(map(call.unbind, parts)), layout, visits)

        def original(value: Any) -> Any:
            return next((v.original(value) for v in visits if v.lent(value)), value)

        rows, home = [len(visit.share.rows) for visit in visits], self.devices[0]
        evidence = Evidence(
            call.context,
            lambda size: size in self.replicas.sizes or size in call.other_sizes(layout),
            partial(trial.resized, layout, rows[0]),
            partial(trial.twins, layout),
        )
        common = self.axes, self.folded, evidence, original, self.warn
        state = Gather(rows, home, home, *common, joined={})
        writes = Writes(self.replicas, visits, state)
        writes.collect(thorough)
        try:
            gather = GatherOutput(rows, home, self.output_device, *common, joined={})
            result = gather.merge(outputs, self.out_dims, (OUTPUT,))
        except Unmergeable as error:
            raise ValueError(f"{error}. Say how to merge it with out_dims.") from None
        if shared is not None:
            shared.report(self.warn)
        arguments.report(outputs, self.warn)
        writes.store()
        self.per_sample.update(state.joined)
        return result

    def _visits(self, layout: Layout) -> list[Visit]:
        replicas, visits = self.replicas, []
        replicas.refresh()
        for index, share in enumerate(shares(layout.rows, self.devices)):
            visit = Visit(replicas, replicas.all[index], replicas.restless, share, self.per_sample)
            visit.watches.append(replicas.settled[index])
            visits.append(visit)
        return visits

    def _apply(self, parts: list[Any], layout: Layout, visits: list[Visit]) -> list[Any]:
        devices = self.devices[: len(visits)]
        meeting, grad = Meeting(devices), torch.is_grad_enabled()
        jobs: list[Callable[[], Any]] = []
        for index, visit in enumerate(visits):
            seat = Seat(meeting, index, len(visit.share.rows), grad, visit.name_of, self.warn)
            mode = WholeBatch(seat if self.sync else None)
            jobs.append(partial(mode.call, visit.replica.root, *parts[index]))
        try:
            return self.threads.run(jobs, devices, meeting)
        except BaseException as error:
            self.replicas.unsettle([])  # they may hold half of a call's writes
            error.add_note(f"DataParallel split {layout.describe()}; in_dims overrides that.")
            raise
