import random

import pytest
import torch
from torch import nn

import qatsync
from qatsync.data_parallel.mirror import Mirror
from tests.parallel.data_parallel.helpers import Net

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
]


def random_tensor(rng, dtype, device):
    shape = [rng.choice([0, 1, 1, 2, 3, 5, 8]) for _ in range(rng.randrange(5))]
    tensor = torch.randint(0, 2 if dtype == torch.bool else 100, shape).to(device, dtype)
    for _ in range(rng.randrange(3) if shape else 0):
        axis = rng.randrange(tensor.dim())
        tensor = rng.choice(
            [
                tensor.transpose(0, axis),
                tensor[1:],
                tensor[..., ::2],
                tensor.unsqueeze(0).expand(2, *tensor.shape),
            ]
        )
    return tensor


@pytest.mark.parametrize("seed", range(12))
def test_case_5_every_tensor_comes_back_in_order_and_alone(devices, seed):
    rng = random.Random(seed)
    lonely, *dtypes = rng.sample(DTYPES, rng.randrange(2, len(DTYPES)))
    tensors = [random_tensor(rng, rng.choice(dtypes), devices[0]) for _ in range(200)]
    tensors.insert(rng.randrange(201), torch.empty(0, dtype=lonely, device=devices[0]))
    targets = [torch.device(devices[1])] * 2
    mirror = Mirror(tensors, targets, bucket_bytes=rng.choice([1, 7, 64, 1000, 1 << 20]))
    mirror.refresh()
    assert mirror.fits()
    for copies in mirror.copies:
        for copy, tensor in zip(copies, tensors, strict=True):
            assert (copy.device, copy.dtype) == (targets[0], tensor.dtype)
            assert copy.stride() == tensor.stride()
            assert copy.cpu().equal(tensor.cpu())
    everything = [t for t in (*tensors, *mirror.copies[0], *mirror.copies[1]) if t.numel()]
    assert len({t.untyped_storage().data_ptr() for t in everything}) == len(everything)


def test_case_5_through_the_wrapper(devices):
    buffers = {f"b{i}": torch.full((i % 5 + 1,), i % 2).to(DTYPES[i % 4]) for i in range(300)}
    buffers = dict([*buffers.items()][:150], empty=torch.empty(0, dtype=torch.int8)) | buffers

    def forward(self, x):
        return torch.cat([b.double() for b in self.buffers()]).expand(len(x), -1)

    model = Net(forward, buffers).to(devices[0])
    x = torch.ones(3, 1)
    assert qatsync.DataParallel(model, devices)(x).equal(model(x))


def test_only_changed_buckets_are_sent(devices):
    tensors = [torch.full((8,), torch.nan, device=devices[0]) for _ in range(3)]
    mirror = Mirror(tensors, [torch.device(devices[1])], bucket_bytes=64)
    assert [mirror.refresh(), mirror.refresh()] == [3, 0]
    tensors[1].data.fill_(4)  # moves no version
    assert mirror.refresh() == 1
    assert mirror.copies[0][1].tolist() == [4] * 8


def test_views_of_one_storage_stay_views():
    flat = torch.arange(10.0)
    mirror = Mirror([flat[:4], flat[6:].view(2, 2), flat], [torch.device("cpu")])
    mirror.refresh()
    head, tail, whole = mirror.copies[0]
    whole.mul_(2)
    assert (head.tolist(), tail.tolist()) == ([0, 2, 4, 6], [[12, 14], [16, 18]])
    assert flat.tolist() == list(range(10))


def test_a_growing_copy_leaves_its_neighbour_alone():
    mirror = Mirror([torch.ones(1), torch.ones(4)], [torch.device("cpu")])
    mirror.refresh()
    mirror.copies[0][0].resize_(3).fill_(7)
    assert mirror.copies[0][1].tolist() == [1] * 4
    assert not mirror.fits()


def test_a_copy_is_a_parameter_whose_gradient_goes_back_every_time():
    weight = nn.Parameter(torch.ones(2))
    mirror = Mirror([weight], [torch.device("cpu")])
    mirror.refresh()
    copy = mirror.copies[0][0]
    assert isinstance(copy, nn.Parameter)
    for _ in range(3):
        copy.square().sum().backward()
    assert weight.grad.tolist() == [6, 6]
