"""The ways in which a call's arguments can be read as a batch, going by their shapes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from qatsync._trees import ATOMS, Path, cycle_error, is_array, label
from qatsync.data_parallel import structure
from qatsync.data_parallel.split import SAMPLES
from qatsync.data_parallel.structure import AUTO


class Part(NamedTuple):
    path: Path
    value: Any
    spec: Any


class Reading(NamedTuple):
    """For one choice of the batch, each part's possible axes, the likeliest first."""

    rows: int
    options: dict[Path, tuple[Any, ...]]
    given: set[Path]  # the parts that in_dims speaks of


def walk(node: Any, spec: Any, path: Path = (), above: tuple[int, ...] = ()) -> list[Part]:
    """Every structure and leaf that may be split, each before its own parts."""
    if spec is None or spec == SAMPLES:
        structure.leaves({label(path): node})  # to refuse a cycle, since this walk goes no further
    if spec is None:
        return []
    parts = structure.children(node)
    if parts is None and isinstance(spec, (dict, list, tuple)) and node is not None:
        raise ValueError(f"in_dims has parts for {label(path)}, a {type(node).__name__}")
    found = [Part(path, node, spec)] if path else []
    if parts and spec != SAMPLES:
        if id(node) in above:
            raise cycle_error(node, path)
        specs, above = structure.part_specs(spec, parts, path), (*above, id(node))
        for (key, part), own in zip(parts.items(), specs, strict=True):
            if type(part) not in ATOMS:
                found += walk(part, own, (*path, key), above)
    return found


def readings(parts: list[Part], dim: int) -> list[Reading]:
    given = {part.path for part in parts if part.spec != AUTO}
    return [Reading(_rows(b, dim), _options(parts, b, dim), given) for b in _batch(parts, dim)]


def _batch(parts: list[Part], dim: int) -> Iterator[Part]:
    """The part that says how many rows there are: the first that can. A list may be it or not."""
    doubtful = None
    for part in sorted(parts, key=lambda part: part.spec == AUTO):
        value, spec = part.value, part.spec
        if isinstance(value, PackedSequence) or (
            isinstance(value, Tensor) and _has_axis(value, dim if spec == AUTO else 0)
        ):
            yield from [part, doubtful] if doubtful else [part]
            return
        if spec == SAMPLES or (spec in (AUTO, 0) and _surely_samples(value, parts, dim)):
            yield part
            return
        if doubtful is None and spec == AUTO and type(value) is list and _alike(value):
            doubtful = part
    # With no tensor in the call, a list of strings or numbers is the batch.
    yield from [part for part in parts if type(part.value) is list and part.value][:1]


def _rows(batch: Part, dim: int) -> int:
    if isinstance(batch.value, PackedSequence):
        return int(batch.value.batch_sizes[0])
    if isinstance(batch.value, Tensor):
        return batch.value.shape[dim if batch.spec == AUTO else _given_axis(batch)]
    return len(batch.value)


def _options(parts: list[Part], batch: Part, dim: int) -> dict[Path, tuple[Any, ...]]:
    rows, options = _rows(batch, dim), {}
    inside: Path | None = None
    for part in parts:
        if inside is not None and part.path[: len(inside)] == inside:
            continue
        if isinstance(part.value, Tensor):
            options[part.path] = _tensor_options(part, batch, rows, dim)
        elif isinstance(part.value, PackedSequence):
            options[part.path] = (SAMPLES if part.value.batch_sizes[0] == rows else None,)
        elif choices := _sequence_options(part, batch, rows, dim):
            options[part.path], inside = choices, part.path
    return options


def _tensor_options(part: Part, batch: Part, rows: int, dim: int) -> tuple[Any, ...]:
    shape = part.value.shape
    if not shape:
        return (None,)
    if part.spec != AUTO:
        axis = _given_axis(part)
        if rows and shape[axis] % rows:
            raise ValueError(
                f"in_dims splits {label(part.path)} along an axis of size {shape[axis]}, "
                f"but {label(batch.path)} has {rows} rows"
            )
        return (axis,)
    usual = dim % len(shape) if _has_axis(part.value, dim) else 0
    if part is batch:
        return (usual,)
    if isinstance(batch.value, Tensor) and shape == batch.value.shape:
        return (usual if batch.spec == AUTO else _given_axis(batch),)
    matches = [axis for axis, size in enumerate(shape) if size == rows]
    return (usual,) if matches == [usual] else (*sorted(matches, key=usual.__ne__), None)


def _sequence_options(part: Part, batch: Part, rows: int, dim: int) -> tuple[Any, ...]:
    """Nothing for a structure, whose parts speak for themselves."""
    value, spec = part.value, part.spec
    if spec == SAMPLES and len(value) != rows:
        raise ValueError(f"{label(part.path)} has {len(value)} samples, not {rows}")
    if spec == SAMPLES or part is batch:
        return (SAMPLES,)
    if is_array(value):
        return (SAMPLES,) if value.shape[:1] == (rows,) else ()
    if type(value) not in (list, tuple) or len(value) != rows or not isinstance(spec, str | int):
        return ()
    held = structure.tensors(value)
    if not held:
        could_be_a_size = type(value) is tuple and all(type(v) in (int, float) for v in value)
        return (SAMPLES, None) if could_be_a_size and spec == AUTO else (SAMPLES,)
    if spec not in (AUTO, 0):
        return ()
    if type(batch.value) in (list, tuple) or _ragged(value, dim):
        return (SAMPLES,)
    if type(value) is tuple and all(rows in tensor.shape for tensor in held):
        return ()  # such as an LSTM's two states, with two rows
    axes = [a for a in range(min(t.dim() for t in held)) if all(t.shape[a] == rows for t in held)]
    if not axes:
        return (SAMPLES,) if _alike(value) else ()
    return (SAMPLES, *axes) if spec == AUTO else ()


def _given_axis(part: Part) -> int:
    axis = 0 if part.spec == SAMPLES else part.spec
    if not _has_axis(part.value, axis):
        raise ValueError(
            f"in_dims gives axis {axis} for {label(part.path)}, "
            f"whose shape is {tuple(part.value.shape)}"
        )
    return axis % part.value.dim()


def _has_axis(tensor: Tensor, axis: int) -> bool:
    return -tensor.dim() <= axis < tensor.dim()


def _alike(value: Any) -> bool:
    """Whether this is a sequence of things of one kind, with tensors in them."""
    if type(value) not in (list, tuple):
        return False
    kinds = {tuple(tensor.dim() for tensor in structure.tensors(item)) for item in value}
    return len(kinds) == 1 and kinds != {()}


def _ragged(value: Any, dim: int) -> bool:
    """Whether its items are of one kind, but could not be batches of the same size."""
    if not _alike(value):
        return False
    items = map(structure.tensors, value)
    sizes = {tuple(t.shape[dim if _has_axis(t, dim) else 0] for t in i if t.dim()) for i in items}
    return len(sizes) > 1


def _surely_samples(value: Any, parts: list[Part], dim: int) -> bool:
    if not _alike(value):
        return False
    peers = [
        p.value for p in parts if type(p.value) in (list, tuple) and len(p.value) == len(value)
    ]
    # One pair alone may be a batch and its mask.
    lone_pair = type(value) is tuple and len(value) == 2 and len(peers) == 1
    return not lone_pair and any(_ragged(peer, dim) for peer in peers)
