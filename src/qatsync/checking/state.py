"""Findings about buffers, attributes and parameters."""

from collections.abc import Iterator, Sequence
from functools import cache

import torch
from torch import Tensor, nn

from qatsync._torch_private import NormBase, module_tables
from qatsync.checking.findings import DDP, EVERY_WRAPPER, TORCH_DP, Finding
from qatsync.checking.runs import Experiment, Run, seeded, synced_modules
from qatsync.checking.snapshot import replaced, same_contents, snapshot
from qatsync.data_parallel import structure
from qatsync.data_parallel.rules import Rules

_FILLED = "until forward fills it, which under DDP every rank must do in the same step"
_FINAL_SHAPE = "Register it with its final shape, or run one forward before wrapping the model."


def _state(model: nn.Module) -> Iterator[tuple[str, str, str, Tensor | None]]:
    for name, module in model.named_modules():
        parameters, buffers, _ = module_tables(module)
        yield from ((name, "parameter", key, p) for key, p in parameters.items() if p is not None)
        # A norm layer that tracks nothing has None for its statistics, for good.
        tracks = not isinstance(module, NormBase) or module.track_running_stats
        yield from ((name, "buffer", k, b) for k, b in buffers.items() if b is not None or tracks)


def misplaced(model: nn.Module, home: torch.device) -> Iterator[Finding]:
    for name, what, key, tensor in _state(model):
        if tensor is not None and tensor.device != home:
            cause = f"The {what} {key} is on {tensor.device}, but the model is on {home}."
            fix = "Create it on the model's device, or move the model after adding it."
            yield Finding("wrong-device", name, cause, fix, EVERY_WRAPPER)


def shapeless(model: nn.Module, after: nn.Module | None) -> Iterator[Finding]:
    """State that has no shape yet, given the model before and after a forward."""
    for name, what, key, tensor in _state(model):
        later = getattr(after.get_submodule(name), key, None) if after is not None else None
        filled = isinstance(later, Tensor) and not nn.parameter.is_lazy(later) and later.numel() > 0
        fate = _FILLED if filled else "and this forward left it so"
        breaks = (TORCH_DP,) if filled else ()
        if tensor is None:
            cause = f"The buffer {key} is None, {fate}."
            yield Finding("none-buffer", name, cause, _FINAL_SHAPE, breaks)
        elif nn.parameter.is_lazy(tensor):
            cause = f"The {what} {key} is lazy: it has no shape until the first forward."
            yield Finding("lazy", name, cause, _FINAL_SHAPE, (TORCH_DP, DDP))
        elif what == "buffer" and tensor.numel() == 0:
            cause = f"The buffer {key} is empty, {fate}."
            yield Finding("empty-buffer", name, cause, _FINAL_SHAPE, breaks)


def written(experiment: Experiment, whole: Run, chunks: Sequence[Run]) -> Iterator[Finding]:
    model, twice = experiment.model, cache(lambda: experiment.run_whole(times=2))
    rules = Rules(dict(whole.model.named_modules()), {})
    lazy = {name for name, _, _, t in _state(model) if t is not None and nn.parameter.is_lazy(t)}
    for (name, key), value in whole.after.items():
        path, before = f"{name}.{key}".removeprefix("."), whole.before.get((name, key))
        new = replaced(before, value)
        unchanged = not new and same_contents(before, value)
        if (
            unchanged
            or name in lazy
            or path in rules.declared
            or rules.of(path) in ("first", "mean")
        ):
            continue
        by_rows = not all(same_contents(value, run.after.get((name, key))) for run in chunks)
        # torch's replicas are thrown away, but the first one shares the original's tensors.
        in_place = not new and any(isinstance(leaf, Tensor) for leaf in value.objects)
        lost = not in_place and not same_contents(value, twice().after.get((name, key)))
        yield _write_finding(name, key, value.is_buffer, by_rows, lost)


def _write_finding(name: str, key: str, is_buffer: bool, by_rows: bool, lost: bool) -> Finding:
    what = "buffer" if is_buffer else "attribute"
    kind, cause = f"{what}-written", f"forward writes the {what} {key}"
    glob = f"{name}.{key}".removeprefix(".")
    rule = f'qatsync.DataParallel merges it by a rule: merge={{"{glob}": ...}}.'
    if by_rows and is_buffer:
        cause += " from the rows it sees, and only the first worker's value survives."
        return Finding(kind, name, cause, f"Under DDP, all-reduce it. {rule}", (TORCH_DP, DDP))
    if by_rows:
        cause += " from the rows it sees, and what a replica writes is thrown away."
        fix = "Return it from forward, or use qatsync.DataParallel, which merges it back."
        return Finding(kind, name, cause, fix, (TORCH_DP,))
    if lost:
        cause += " anew at every call, and what a replica assigns is thrown away."
        return Finding(kind, name, cause, f"Update a buffer in place. {rule}", (TORCH_DP,))
    return Finding(kind, name, f"{cause}, the same on every worker.", "Nothing needs to change.")


def unsynced_batch_norm(model: nn.Module, chunks: Sequence[Run]) -> Iterator[Finding]:
    synced = synced_modules(model)
    found = (name for run in chunks for name in run.batch_dependent if name not in synced)
    if names := list(dict.fromkeys(found)):
        others = f", like {len(names) - 1} more after it," if len(names) > 1 else ""
        yield Finding(
            "unsynced-batch-norm",
            names[0],
            f"This batch norm{others} takes its statistics from each worker's own rows under "
            "nn.DataParallel and DDP. They train, but not the model that one device would.",
            "Use qatsync.DataParallel, or for DDP nn.SyncBatchNorm.convert_sync_batchnorm.",
        )


def unused_parameters(experiment: Experiment) -> Iterator[Finding]:
    model = experiment.copy()
    args, kwargs = experiment.arguments(range(experiment.layout.rows))
    with seeded(0, experiment.device, model), torch.enable_grad():
        results = structure.tensors(model(*args, **kwargs))
        returned = set(map(id, results))
        # The loss may use an attribute, too.
        results += [leaf for value in snapshot(model).values() for leaf in value.objects]
        ends = [t for t in results if isinstance(t, Tensor) and t.grad_fn is not None]
        torch.autograd.backward(ends, [torch.ones_like(t) for t in ends])
    unused: dict[str, list[str]] = {}
    for path, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.grad is None and id(parameter) not in returned:
            name, _, key = path.rpartition(".")
            unused.setdefault(name, []).append(key)
    for name, keys in unused.items():
        yield Finding(
            "unused-parameter",
            name,
            f"No gradient reaches {' or '.join(keys)} from the outputs for this example.",
            "Remove it, freeze it with requires_grad_(False), or give DDP "
            "find_unused_parameters=True.",
            (DDP,),
        )
