import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import qatsync
from tests.parallel.data_parallel.helpers import Net, as_unwrapped, close, pair, warns_once


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 5)

    def forward(self, x, mask=None, scale=1.0, *, shift):
        return self.linear(x if mask is None else x @ mask) * scale + shift


@pytest.mark.parametrize(("rows", "count"), [(0, 2), (1, 2), (9, 4), (3, 4), (5, 2)])
def test_few_rows_with_keywords(devices, rows, count):
    wrapper, reference = pair(Keywords(), (devices * 2)[:count])
    x, shift = torch.randn(2, rows, 5)
    as_unwrapped(wrapper, reference, x, scale=2.0, shift=shift)
    as_unwrapped(wrapper, reference, shift=shift, scale=torch.tensor(3.0), x=x)


def test_keywords_are_read_in_the_order_of_the_signature(devices):
    wrapper, reference = pair(Keywords(), devices)
    as_unwrapped(wrapper, reference, mask=torch.randn(5, 5), shift=0, x=torch.randn(4, 5))


@pytest.mark.parametrize("rows", [4, 6])
def test_a_mask_goes_whole(devices, rows):
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
    wrapper, reference = pair(layer, devices)
    mask = nn.Transformer.generate_square_subsequent_mask(6, dtype=torch.float64)
    as_unwrapped(wrapper, reference, torch.randn(rows, 6, 8), mask)


def test_an_error_says_how_the_arguments_were_split():
    model, (x, mask) = Net(lambda self, x, mask: x @ mask), torch.randn(2, 6, 6)
    with pytest.raises(RuntimeError, match=r"split .* along axis 0; in_dims overrides that"):
        qatsync.DataParallel(model, ["cpu", "cpu"], in_dims=(0, 0))(x, mask)
    as_unwrapped(*pair(model, ["cpu", "cpu"], in_dims=(0, None)), x, mask)


def test_a_whole_tensor_that_meets_a_batch_of_its_size():
    wrapper, reference = pair(Net(lambda self, x, table: x @ table), ["cpu", "cpu"])
    table = torch.randn(3, 7)
    for rows in (4, 3):
        as_unwrapped(wrapper, reference, torch.randn(rows, 3), table)


class Recurrent(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.gru, self.head = nn.GRU(3, 6, layers, batch_first=True), nn.Linear(6, 7)

    def forward(self, x, lengths, state):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        out, state = self.gru(packed, state)
        out, lengths = pad_packed_sequence(out, batch_first=True)
        return self.head(out), lengths, state


@pytest.mark.parametrize("layers", [1, 2, 4])
@pytest.mark.parametrize("kind", [torch.tensor, list, tuple, np.array])
def test_lengths_and_state(devices, kind, layers):
    wrapper, reference = pair(Recurrent(layers), devices)
    x, state = torch.randn(4, 5, 3), torch.randn(layers, 4, 6)
    as_unwrapped(wrapper, reference, x, kind([5, 4, 2, 1]), state)


@pytest.mark.parametrize("lengths", [[5, 4, 2, 1], [2, 5, 1, 4]])
def test_a_packed_sequence(devices, lengths):
    wrapper, reference = pair(nn.GRU(3, 6, 2), devices)
    packed = pack_padded_sequence(torch.randn(5, 4, 3), lengths, enforce_sorted=lengths[0] == 5)
    as_unwrapped(wrapper, reference, packed, torch.randn(2, 4, 6))


def test_two_rows_and_two_states_of_two_layers(devices):
    wrapper, reference = pair(nn.LSTM(3, 6, 2, batch_first=True), devices)
    as_unwrapped(wrapper, reference, torch.randn(2, 5, 3), tuple(torch.randn(2, 2, 2, 6)))


def detect(self, images, targets=None):
    scores = [self.conv(image).mean() for image in images]
    boxes = [t["boxes"] if isinstance(t, dict) else t for t in targets or [1] * len(images)]
    return [
        {"boxes": b * score, "count": len(images) > 0}
        for b, score in zip(boxes, scores, strict=True)
    ]


@pytest.mark.parametrize("sequence", [list, tuple])
@pytest.mark.parametrize("wrap", [lambda boxes: boxes, lambda boxes: {"boxes": boxes}])
def test_images_and_their_boxes_stay_whole(devices, sequence, wrap):
    wrapper, reference = pair(Net(detect, conv=nn.Conv2d(3, 1, 1)), devices)
    images = sequence([torch.randn(3, 8, 8), torch.randn(3, 6, 9)])
    as_unwrapped(wrapper, reference, images, sequence(wrap(torch.randn(n, 4)) for n in (1, 4)))


def test_images_alone(devices):
    wrapper, reference = pair(Net(detect, conv=nn.Conv2d(3, 1, 1)), devices)
    as_unwrapped(wrapper, reference, [torch.randn(3, 8, 8), torch.randn(3, 6, 9)])


def test_a_list_of_batches_is_split_inside():
    def forward(self, views):
        first, second = views
        return first + second, torch.full((len(first),), len(first))

    views = [torch.randn(6, 5), torch.randn(6, 5)]
    total, sizes = qatsync.DataParallel(Net(forward), ["cpu", "cpu"])(views)
    close(total, sum(views))
    assert sizes.tolist() == [3] * 6


def test_a_size_is_not_taken_for_two_samples():
    model = Net(lambda self, x, size: nn.functional.interpolate(x, size))
    as_unwrapped(*pair(model, ["cpu", "cpu"]), torch.randn(2, 1, 4, 4), (6, 8))


def test_what_cannot_be_told_runs_whole_with_a_warning():
    model = Net(lambda self, x, other: x * other.sum())
    wrapper, reference = pair(model, ["cpu", "cpu"])
    with warns_once("in_dims"):
        for _ in range(2):
            as_unwrapped(wrapper, reference, torch.randn(4, 3), torch.randn(4, 4))


@pytest.mark.parametrize("in_dims", [(1, None, None), {"x": 1, "mask": None, "scale": None}])
def test_in_dims_overrides(devices, in_dims):
    wrapper, reference = pair(Keywords(), devices, in_dims=in_dims)
    x, mask, scale = torch.randn(3, 5, 5), torch.randn(5, 5), torch.randn(5)
    as_unwrapped(wrapper, reference, x, mask, scale=scale, shift=1)


def test_dim_is_the_first_tensors_batch_axis(devices):
    as_unwrapped(*pair(nn.LSTM(3, 4), devices, dim=1), torch.randn(4, 4, 3))


@pytest.mark.parametrize(
    ("in_dims", "text"),
    [
        ((3,), r"axis 3 for x, whose shape is \(4, 5\)"),
        ((0, 0), "mask along an axis of size 5, but x has 4 rows"),
        ((0, 0, 0, 0), "4 entries, but forward takes 3"),
        ({"y": 0}, "names 'y'"),
        (((0, 1),), "parts for x"),
    ],
)
def test_bad_in_dims(in_dims, text):
    wrapper = qatsync.DataParallel(Keywords(), ["cpu", "cpu"], in_dims=in_dims)
    with pytest.raises(ValueError, match=text):
        wrapper(torch.randn(4, 5), torch.randn(5, 5), shift=0)
