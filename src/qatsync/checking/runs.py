"""Running a copy of the model on some rows, and recording what happened."""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qatsync._random_state import random_state_kept
from qatsync._torch_private import BatchNorm
from qatsync.checking.clone import clone
from qatsync.checking.snapshot import Snapshot, snapshot
from qatsync.checking.steady import Statistics, Steady, steady_layers
from qatsync.data_parallel import structure
from qatsync.data_parallel.call import Call
from qatsync.data_parallel.split import Layout, Share


class Event(NamedTuple):
    """Tensors that crossed a module's border, and the module whose code had them last."""

    place: str
    author: str
    tensors: list[Tensor]


@dataclass
class Run:
    rows: Sequence[int]
    model: nn.Module
    before: Snapshot
    output: Any = None
    after: Snapshot = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    statistics: Statistics = field(default_factory=list)
    batch_dependent: list[str] = field(default_factory=list)
    stack: list[str] = field(default_factory=list)  # after an error, the way to where it was raised
    error: Exception | None = None


@dataclass(frozen=True)
class Experiment:
    model: nn.Module
    call: Call
    layout: Layout
    device: torch.device
    float64: bool = False
    evaluating: bool = False
    tracing: bool = False

    def copy(self) -> nn.Module:
        model = clone(self.model, to_cpu=self.device.type == "cpu")
        if self.evaluating:
            model.eval()
        # The other ranks are not here to answer a collective.
        for name in synced_modules(model) if _distributed() else ():
            if isinstance(module := model.get_submodule(name), BatchNorm):
                module.training = False
        return model.to(self.device, torch.float64 if self.float64 else None)

    def arguments(self, rows: Sequence[int]) -> tuple[Any, Any]:
        def prepare(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            return (leaf.double() if self.float64 and leaf.is_floating_point() else leaf).detach()

        part = self.call.part(self.layout, Share(rows, self.layout.rows, self.device))
        return structure.map_leaves(prepare, part)

    def run(
        self, rows: Sequence[int], whole: Run | None = None, seed: int = 0, times: int = 1
    ) -> Run:
        model = self.copy()
        steady_layers(model)
        run = Run(rows, model, snapshot(model))
        for name, module in model.named_modules():
            module.register_forward_pre_hook(partial(self._enter, run, name), with_kwargs=True)
            module.register_forward_hook(partial(self._leave, run, name))
        try:
            for _ in range(times):
                args, kwargs = self.arguments(rows)
                steady = Steady(whole.statistics if whole else None, lambda: run.stack[-1])
                with seeded(seed, self.device, model), steady:
                    run.output = model(*args, **kwargs)
                run.statistics, run.batch_dependent = steady.statistics, steady.batch_dependent
        except Exception as error:
            run.error = error
        run.output = structure.map_leaves(_detached, run.output)
        run.after = snapshot(model)
        return run

    def run_whole(self, seed: int = 0, times: int = 1) -> Run:
        return self.run(range(self.layout.rows), seed=seed, times=times)

    def works(self, layout: Layout, size: int | None) -> bool:
        """On the CPU, since one index out of range ends a process's use of its GPU."""
        trial = replace(self, layout=layout, device=torch.device("cpu"))
        return trial.run(self.call.trial_rows(layout, size)).error is None

    def _enter(self, run: Run, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self.tracing and run.stack:
            run.events.append(Event(f"the input of {name}", run.stack[-1], _copies((args, kwargs))))
        run.stack.append(name)

    def _leave(self, run: Run, name: str, module: nn.Module, args: Any, output: Any) -> None:
        run.stack.pop()
        if self.tracing:
            run.events.append(Event("its output", name, _copies(output)))


def _detached(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf


def _copies(tree: Any) -> list[Tensor]:
    return [leaf.detach().clone() for _, leaf in structure.leaves(tree) if isinstance(leaf, Tensor)]


def _distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def synced_modules(model: nn.Module) -> set[str]:
    """The modules whose batch norm is taken over all of DDP's ranks."""
    return {
        inner
        for name, module in model.named_modules()
        if isinstance(module, nn.SyncBatchNorm) or getattr(module, "_syncs_batch_norm", False)
        for inner, _ in module.named_modules(prefix=name)
    }


@contextmanager
def seeded(seed: int, device: torch.device, model: nn.Module) -> Iterator[None]:
    """Start from this seed, and leave the caller's random state as it was."""
    with random_state_kept([device], model.modules()):
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed)
        for module in model.modules():
            for generator in vars(module).values():
                if isinstance(generator, torch.Generator):
                    generator.manual_seed(seed)
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            with torch.accelerator.device_index(device.index):
                torch.get_device_module(device).manual_seed(seed)
        yield
