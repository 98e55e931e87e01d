import pytest
import torch

from qatsync.algorithms import histogram
from qatsync.formats import reference
from qatsync.formats.integer import Integer
from qatsync.formats.scaled import ActivationFormat

SHAPES = {
    "normal": lambda: torch.randn(20_000),
    "after a relu": lambda: torch.randn(20_000).relu(),
    "long tail": lambda: torch.randn(20_000).exp() - 0.5,
    "negative": lambda: -torch.randn(20_000).exp(),
    "tiny": lambda: 1e-20 * torch.randn(20_000),
    "constant": lambda: torch.full((100,), 0.3),
}


def span_of(x):
    return torch.stack(x.aminmax())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
def test_counts_add_up_over_any_split(dtype):
    x = torch.randn(50, 40).to(dtype)
    counts = histogram.count(x)
    assert counts.sum() == x.numel()
    assert torch.equal(histogram.count(x[:, :7]) + histogram.count(x.T[7:]), counts)


@pytest.mark.parametrize("name", SHAPES)
def test_percentiles_are_within_a_bin_of_the_exact_ones(name):
    x = SHAPES[name]()
    expected = x.quantile(torch.tensor([0.01, 0.99]), interpolation="nearest")
    actual = histogram.percentile_range(histogram.count(x), span_of(x), 99)
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=1e-30)


@pytest.mark.parametrize(
    "grid",
    [
        ActivationFormat(Integer(0, 15)),
        ActivationFormat(Integer(-8, 7)),
        ActivationFormat(Integer(0, 255)),
        ActivationFormat(Integer(0, 65535)),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", SHAPES)
def test_mse_is_near_the_best_of_a_search_on_the_data(name, grid):
    x = SHAPES[name]()
    span = span_of(x)

    def error(span):
        return (reference.fake_quantize(x.double(), span.double(), grid) - x).square().mean()

    best = min(error(span * shrink) for shrink in torch.linspace(0.1, 1, 19))
    assert error(histogram.mse_range(histogram.count(x), span, grid)) <= 1.1 * best + 1e-60
