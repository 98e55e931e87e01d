"""Cutting the tuning batches into pieces for which a backward pass takes little memory."""

from operator import itemgetter

from torch import Tensor

from qatsync import _trees as trees
from qatsync.algorithms.output_error import Outputs
from qatsync.algorithms.samples import enough_samples
from qatsync.algorithms.tuning.batches import Batch, Part, part_of
from qatsync.algorithms.tuning.runs import Onlooker, Runs

# With about 1,024 tokens in each, these are eight for each input of the widest layers there are.
_MOST_PIECES = 128
_NOISE = 0.05  # of bfloat16, and of a router's near ties

Cut = tuple[int, int]  # the samples in a batch, and in each of its pieces


def in_pieces(runs: Runs) -> Part:
    """A batch stays whole unless the model computes the same for a piece of such a batch."""
    cuts = {batch.seed: cut for batch in runs.tuning.own if (cut := _cut_of(batch))}
    everyones = sorted(item for each in runs.gather(cuts) for item in each.items())
    examples = {cut: seed for seed, cut in everyones}
    # All workers try the same batches, since a sharded model has to fail on all or none.
    sound = {cut for cut, seed in examples.items() if _is_sound(runs, runs.shared(seed), cut)}
    by_batch = [
        _pieces(batch, cuts[batch.seed]) if cuts.get(batch.seed) in sound else [batch]
        for batch in runs.tuning.own
    ]
    most = -(-_MOST_PIECES // len(runs.tuning.seeds))
    own = [piece for pieces in by_batch for piece in pieces[:most]]
    by_worker = runs.gather([piece.seed for piece in own])
    return part_of(own, by_worker, sorted({seed for each in by_worker for seed in each}))


def _cut_of(batch: Batch) -> Cut | None:
    tensors = trees.tensors(batch.call)
    if (most := enough_samples(tensors, times=4)) is None:
        return None
    count = len(tensors[0])
    return count, next(size for size in range(most, 0, -1) if count % size == 0)


def _pieces(batch: Batch, cut: Cut) -> list[Batch]:
    count, size = cut
    return [
        Batch(trees.map_tensors(itemgetter(slice(n, n + size)), batch.call), batch.seed + n // size)
        for n in range(0, count, size)
    ]


def _is_sound(runs: Runs, batch: Batch, cut: Cut) -> bool:
    """If the first axis is time, the last piece lacks its context."""
    whole = runs.one(batch, Onlooker())
    try:
        return _is_the_end_of(whole, runs.one(_pieces(batch, cut)[-1], Onlooker()))
    except Exception:  # the model takes only some numbers of samples
        return False
    finally:
        runs.reshard()


def _is_the_end_of(whole: Outputs, piece: Outputs) -> bool:
    pairs = [
        (x, whole[name][-len(x) :])
        for name, x in piece.items()
        if x.dim() > 1 and name in whole and x.shape[1:] == whole[name].shape[1:]
    ]
    return bool(pairs) and all(_are_close(*pair) for pair in pairs)


def _are_close(x: Tensor, y: Tensor) -> bool:
    """Logits may share an offset that is far larger than what tells them apart."""
    x, y = (each.float().nan_to_num(0, 0, 0) for each in (x, y))
    spread = (y - y.mean(-1, keepdim=True)).norm()
    return x.shape == y.shape and bool((x - y).norm() <= _NOISE * spread)
