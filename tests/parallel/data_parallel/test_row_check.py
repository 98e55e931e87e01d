"""Arguments whose entries are not samples."""

import copy
import warnings
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import qatsync
from tests.parallel.data_parallel.helpers import Net, as_unwrapped, pair, warns_once

IDS = tensor([7, 0, 3, 3, 8, 1, 6, 5])
RING = tensor([range(8), [1, 2, 3, 4, 5, 6, 7, 0]])
GRAPHS = tensor([0, 0, 0, 1, 1, 2, 2, 2])


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("starts", [[0], [0, 3], [0, 1, 1], [0, 2, 4, 6], [0, 0, 1, 2, 2, 3, 4]])
def test_bags(devices, starts, last):
    bag = nn.EmbeddingBag(10, 3, mode="sum", include_last_offset=last)
    with warns_once("offsets"):
        output = as_unwrapped(*pair(bag, devices), IDS, tensor([*starts, 8] if last else starts))
    assert len(output) == len(starts)


def test_as_many_bags_as_ids():
    with warns_once("offsets"):
        as_unwrapped(*pair(nn.EmbeddingBag(10, 3), ["cpu", "cpu"]), IDS[:4], tensor([0, 0, 1, 3]))


def packed(self, x, other):
    parts = [x[start:end] for start, end in pairwise(map(int, other))]
    return torch.cat([F.scaled_dot_product_attention(*[self.a(part)] * 3) for part in parts])


def needs_a_gpu(self, x, other):
    assert x.sum() == self.total, "only the whole call gets past this"
    return packed(self, x, other)


def messages(self, x, other):
    return torch.zeros_like(x).index_add(0, other[1], self.a(x)[other[0]])


def pooled(self, x, other, count=None):
    return x.new_zeros(count or other.max() + 1, 5).index_add(0, other, self.a(x))


TIED = {
    "cu_seqlens": (packed, tensor([0, 1, 6, 8], dtype=torch.int32)),
    "cu_seqlens in a list": (packed, [0, 3, 8]),
    "cu_seqlens in an array": (packed, np.array([0, 3, 8])),
    "cu_seqlens as long as the batch": (packed, tensor([0, 1, 2, 3, 5, 6, 7, 8])),
    "lengths": (
        lambda m, x, n: torch.stack([p.sum(0) for p in x.split(n.tolist())]),
        tensor([3, 5]),
    ),
    "edges": (messages, RING[:, :6]),
    "edges among the first nodes": (messages, tensor([[0, 1, 1], [1, 0, 1]])),
    "edges and only a loss": (lambda *args: messages(*args).square().mean(), RING[:, :6]),
    "chosen rows": (lambda m, x, chosen: m.a(x)[chosen], tensor([1, 0, 0])),
    "parents": (lambda m, x, parents: m.a(x)[parents], tensor([0, 0, 1, 1, 2, 2, 3, 3])),
    "graph numbers": (pooled, GRAPHS),
    "graph numbers and their count": (lambda *args: pooled(*args, 3), GRAPHS),
    "a table of weights": (lambda m, x, table: m.a(x)[:, :1].expand(-1, 8) @ table, (8, 3)),
    "a memory": (lambda m, x, memory: (m.a(x) @ memory.T).softmax(1) @ memory, (8, 5)),
    "prototypes": (lambda m, x, table: torch.cdist(m.a(x), table).amin(1), (8, 5)),
    "a list of names": (lambda m, x, names: m.a(x) * len(names[7]), list("abcdefgh")),
}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("case", TIED)
def test_an_argument_that_ties_rows_together_is_named_and_nothing_is_split(devices, case, nested):
    forward, other = TIED[case]
    batch = {"x": torch.randn(8, 5), "other": torch.randn(other) if type(other) is tuple else other}
    model = Net(
        lambda m, batch=None, **flat: forward(m, *(batch or flat).values()), a=nn.Linear(5, 5)
    )
    wrapper, reference = pair(model, devices)
    with warns_once("other"):
        for _ in range(2):
            as_unwrapped(wrapper, reference, **({"batch": batch} if nested else batch))


def test_as_many_edges_as_nodes():
    with warns_once("args[1]"):
        as_unwrapped(*pair(Net(messages, a=nn.Linear(5, 5)), ["cpu"] * 2), torch.randn(8, 5), RING)


def test_cu_seqlens_are_known_without_a_trial():
    x = torch.randn(8, 5)
    model = Net(needs_a_gpu, a=nn.Linear(5, 5), total=x.sum())
    with warns_once("holds row numbers of args[0]"):
        as_unwrapped(*pair(model, ["cpu", "cpu"]), x, tensor([0, 3, 8]))


def terms(self, x, labels):
    loss = F.cross_entropy(self.a(x), labels)
    return {"loss": loss, "logits": self.a(x), "terms": torch.stack([loss, 2 * loss]).detach()}


FREE = {
    "sorted labels": (lambda m, x, y: F.cross_entropy(m.a(x), y, reduction="none"), GRAPHS),
    "labels and a loss": (lambda m, x, y: F.cross_entropy(m.a(x), y), GRAPHS),
    "labels and a loss's terms": (terms, GRAPHS),
    "positions": (lambda m, x, places: m.a(x) + places, torch.arange(5)),
    "columns": (lambda m, x, columns: m.a(x)[:, columns], tensor([4, 0, 2])),
    "a mask": (lambda m, x, keep: m.a(x)[keep], GRAPHS > 0),
    "norm and dropout": (lambda m, x, y: F.dropout(m.norm(x + y)), (8, 5)),
    "time first": (lambda m, x, y: m.a(x + y).T.flatten(), (8, 5)),
}


@pytest.mark.parametrize("case", FREE)
def test_other_arguments_are_split_as_ever(case):
    warnings.filterwarnings("ignore", ".*terms has no batch axis")
    forward, other = FREE[case]
    model, rows = Net(forward, a=nn.Linear(5, 5), norm=nn.BatchNorm1d(5)), []
    model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    other = torch.randn(other) if type(other) is tuple else other
    qatsync.DataParallel(model, ["cpu", "cpu"])(torch.randn(8, 5), other)
    assert rows == [4, 4]


def test_a_model_that_pads_to_the_longest_sequence_is_split():
    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return x + pad_packed_sequence(self.gru(packed)[0], batch_first=True)[0]

    wrapper, reference = pair(Net(forward, gru=nn.GRU(3, 3)), ["cpu", "cpu"])
    as_unwrapped(wrapper, reference, torch.randn(8, 5, 3), tensor([1, 2, 3, 2, 1, 2, 5, 3]))


def test_a_quantized_model_with_labels_is_split():
    forward, labels = FREE["sorted labels"]
    model, x = Net(forward, a=nn.Linear(5, 5)), torch.randn(8, 5)
    with qatsync.calibrate(qatsync.prepare(model, (x, labels))):
        qatsync.DataParallel(model, ["cpu", "cpu"])(x, labels)
    as_unwrapped(*pair(model, ["cpu", "cpu"]), x, labels)


def test_a_table_is_in_the_way_only_at_its_own_length_and_not_with_in_dims():
    forward, _ = TIED["a memory"]
    model, memory = Net(forward, a=nn.Linear(5, 5)), torch.randn(8, 5)
    as_unwrapped(
        *pair(copy.deepcopy(model), ["cpu", "cpu"], in_dims=(0, None)), torch.randn(8, 5), memory
    )
    wrapper, reference = pair(model, ["cpu", "cpu"])
    with warns_once("is a table"):
        as_unwrapped(wrapper, reference, torch.randn(8, 5), memory)
    rows = []
    model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    as_unwrapped(wrapper, reference, torch.randn(6, 5), memory)
    assert rows == [3, 3]
