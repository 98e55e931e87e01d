import pytest
import torch

from qatsync import Weights
from qatsync.formats import reference
from qatsync.formats.fp8 import Float8E4M3
from qatsync.formats.scaled import ActivationFormat

FP8 = Float8E4M3()


def codes():
    every = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    return every[every.isfinite()].unique()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_rounding_is_torchs_cast_at_every_code_and_tie(device):
    marks = torch.cat([codes(), (codes()[1:] + codes()[:-1]) / 2])
    beside = [marks.nextafter(torch.tensor(side)) for side in (-448.0, 448.0)]
    x = torch.cat([marks, *beside, torch.randn(9999) * torch.logspace(-4, 2, 9999)]).clamp(
        -448, 448
    )
    assert torch.equal(FP8.round(x.to(device)).cpu(), x.to(torch.float8_e4m3fn).float())
    assert torch.equal(FP8.encode(codes()).float(), codes())


def test_a_site_saturates_and_stops_the_gradient_there():
    x = torch.tensor([-1000.0, -460.0, 0.3, 500.0, torch.inf], requires_grad=True)
    y = reference.fake_quantize(x, torch.tensor([-1.0, 448.0]), ActivationFormat(FP8))
    y.sum().backward()
    assert y.tolist() == [-448.0, -448.0, 0.3125, 448.0, torch.inf]
    assert x.grad.tolist() == [0, 1, 1, 0, 1]


def test_other_widths_and_names_are_refused():
    with pytest.raises(ValueError, match="fp8_e4m3 has 8 bits, not 4"):
        Weights(4, format="fp8_e4m3")
    with pytest.raises(ValueError, match=r"format must be 'int' or .*not 'fp9'"):
        Weights(format="fp9")
