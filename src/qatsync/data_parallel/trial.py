"""A forward on a few rows, in a replica that is thrown away, to learn what shapes cannot tell."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from qatsync._random_state import random_state_kept
from qatsync._torch_private import forward_hook_tables, pad_packed_op
from qatsync._trees import Path, walk
from qatsync.data_parallel import structure
from qatsync.data_parallel.call import Call
from qatsync.data_parallel.checkpoints import shield_from_checkpoint
from qatsync.data_parallel.mirror import Mirror
from qatsync.data_parallel.replicas import Replica, Replicas
from qatsync.data_parallel.split import Layout, Share, take
from qatsync.data_parallel.visit import Visit
from qatsync.data_parallel.whole_batch import WholeBatch

OUTPUT = "the output"  # no attribute has such a name


class _NotingPadding(WholeBatch):
    pads = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is pad_packed_op:
            self.pads = True
        return super().__torch_function__(func, types, args, kwargs)


class Trial:
    """It changes neither the model nor the random state."""

    def __init__(self, replicas: Replicas, call: Call, per_sample: Mapping[str, int]) -> None:
        self._replicas, self._call, self._per_sample = replicas, call, per_sample
        self._results: dict[Any, dict[str, Any] | None] = {}
        self.pads_sequences = False

    def works(self, layout: Layout, size: int | None) -> bool:
        """On the CPU, since one index out of range ends a process's use of its GPU."""
        share = Share(self._call.trial_rows(layout, size), layout.rows, torch.device("cpu"))
        # About a whole batch must not keep its activations.
        with torch.set_grad_enabled(torch.is_grad_enabled() and size is None):
            return any(self._run(layout, share, hooks) for hooks in self._hook_choices())

    def resized(self, layout: Layout, chunk: int, path: Path) -> tuple[int, Any]:
        """A number of rows other than the chunk's, and an output or attribute for that many."""
        rows = self._call.trial_rows(layout, avoid=chunk)
        return len(rows), self._value(layout, tuple(rows), path)

    def twins(self, layout: Layout, path: Path) -> Iterator[Any]:
        """The value when the first of three rows comes twice, and the same without dropout."""
        for evaluating in (False, True):
            yield self._value(layout, (0, 0, layout.rows - 1), path, evaluating)

    def output(
        self,
        layout: Layout,
        rows: Sequence[int],
        paths: Collection[Path] = (),
        other_rows: Sequence[int] = (),
    ) -> tuple[Any] | None:
        """The output in eval mode on the CPU, in a tuple, or None if forward raises.

        The tensors at ``paths`` give ``other_rows`` in place of ``rows``.
        """
        share = Share(rows, layout.rows, torch.device("cpu"))
        other = share._replace(rows=other_rows)
        whole = {path: value for path, value, _ in self._call.parts if path in paths}

        def swap(path: Path, leaf: Any) -> Any:
            return take(whole[path], layout.axes[path], other) if path in whole else leaf

        def arguments() -> Any:
            named = self._call.named_part(layout, share)
            return self._call.unbind(walk(named, swap, structure.children))

        with torch.no_grad():
            for hooks in self._hook_choices():
                if found := self._run(layout, share, hooks, True, arguments):
                    return (found[OUTPUT],)
        return None

    def _value(
        self, layout: Layout, rows: tuple[int, ...], path: Path, evaluating: bool = False
    ) -> Any:
        share = Share(rows, layout.rows, self._replicas.devices[0])
        for hooks in self._hook_choices():
            if (run := (rows, hooks, evaluating)) not in self._results:
                self._results[run] = self._run(layout, share, hooks, evaluating)
            found: Any = self._results[run]
            for key in path:
                found = (structure.children(found) or {}).get(key)
            if found is not None:
                return found
        return None

    def _hook_choices(self) -> tuple[bool, ...]:
        """The user's hooks may keep what they see, so they run only if it fails without them."""
        tables = [t for m in self._replicas.modules.values() for t in forward_hook_tables(m)]
        return (False, True) if any(tables) else (True,)

    def _run(
        self,
        layout: Layout,
        share: Share,
        hooks: bool,
        evaluating: bool = False,
        arguments: Callable[[], Any] | None = None,
    ) -> dict[str, Any] | None:
        replicas, home = self._replicas, share.device
        mirror = Mirror([*replicas.parameters.tensors, *replicas.buffers.tensors], [home])
        mirror.refresh()
        replica = Replica(replicas.modules, zip(mirror.tensors, mirror.copies[0], strict=True))
        visit = Visit(replicas, replica, replicas.modules, share, self._per_sample)
        for module in replica.modules.values() if evaluating else ():
            module.training = False
        for module in () if hooks else replica.modules.values():
            for table in forward_hook_tables(module):
                for key in [key for key, hook in table.items() if not _is_torchs(hook)]:
                    del table[key]
        mode = _NotingPadding(None)
        with (
            random_state_kept([home], replica.modules.values()),
            warnings.catch_warnings(action="ignore"),
            shield_from_checkpoint(),
        ):
            try:
                args, kwargs = arguments() if arguments else self._call.part(layout, share)
                output = mode.call(replica.root, args, kwargs)
            except torch.OutOfMemoryError:
                raise
            except Exception:
                return None
            finally:
                self.pads_sequences |= mode.pads
        return {write.name: write.value for _, write in visit.writes()} | {OUTPUT: output}


def _is_torchs(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.")
