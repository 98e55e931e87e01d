import copy

import pytest
import torch
from torch import nn

import qatsync
from tests.model.helpers import calibrated, gradients, images
from tests.models import KINDS, Residual, logits, relative_error, step

pytestmark = pytest.mark.filterwarnings("error:qatsync")
HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, *HALVES], ids=str)
def test_a_converted_model_trains_in_its_dtype(dtype, convert_first, frozen):
    model, x = Residual(), images()
    expected = calibrated(copy.deepcopy(model), x).eval()(x)
    model = calibrated(model.to(dtype), x.to(dtype)) if convert_first else calibrated(model, x)
    output = model.to(dtype).eval()(x.to(dtype))
    assert output.dtype == dtype
    assert relative_error(output.float(), expected) < 0.03
    qatsync.freeze(model, ranges=False, batch_norm=frozen)
    step(model.train(), x.to(dtype))
    assert all(g.dtype == dtype and g.isfinite().all() for g in gradients(model).values())
    assert model.qatsync_ranges.dtype == torch.promote_types(dtype, torch.float32)
    assert model.qatsync_updates.min() == 2


def test_float64_is_never_narrowed():
    x = torch.tensor([[0.0], [1 + 1e-12]], dtype=torch.float64)
    model = nn.Linear(1, 1, bias=False).double()
    nn.init.constant_(model.weight, 1 + 1e-11)
    step(qatsync.prepare(model, 5 * x), x, lr=0)
    assert qatsync.ranges(model)[":linear.in"] == (0, 1 + 1e-12)
    assert model(x)[1].item() == pytest.approx(1 + 1.1e-11, abs=1e-15)


@pytest.mark.parametrize(
    "convert",
    [nn.Module.half, lambda m: m.type(torch.half), lambda m: nn.Sequential(m).bfloat16()],
)
def test_ranges_do_not_overflow_in_half_precision(convert):
    model = qatsync.prepare(nn.Linear(1, 1), torch.tensor([[-1e-9], [100_001.0]]))
    before = qatsync.ranges(model)
    convert(model)
    assert qatsync.ranges(model) == before
    assert model.qatsync_updates.dtype == torch.int64


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("frozen", [False, True])
def test_autocast_gradients_are_near_those_in_float32(dtype, frozen):
    x = images(16)
    model = calibrated(Residual(), x)
    qatsync.freeze(model, ranges=False, batch_norm=frozen)
    twin = copy.deepcopy(model)
    step(twin, x)
    with torch.autocast("cpu", dtype):
        output = model(x)
    output.float().square().mean().backward()
    assert output.dtype == dtype
    assert relative_error(model.conv.weight.grad, twin.conv.weight.grad) < 0.2


@pytest.mark.parametrize("name", ["mobilenet_v2", "vit", "gpt2", "encoder_layer"])
def test_autocast_meets_the_sites_that_float32_did(name):
    kind = KINDS[name]
    model = qatsync.prepare(kind.build(), kind.example())
    args, kwargs = kind.inputs(2, 1)
    with torch.autocast("cpu", torch.bfloat16):
        assert logits(model(*args, **kwargs)).isfinite().all()
    qatsync.update_ranges(model)
    assert model.qatsync_updates.min() == 1


def test_channels_last_is_kept():
    x = images().contiguous(memory_format=torch.channels_last)
    model = calibrated(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()), x)
    for training in False, True:
        assert model.train(training)(x).is_contiguous(memory_format=torch.channels_last)
