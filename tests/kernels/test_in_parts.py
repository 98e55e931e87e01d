import pytest
import torch

from qatsync.backends import in_parts
from qatsync.formats import reference
from qatsync.formats.integer import Integer
from qatsync.formats.rounded_scales import GgmlBlocks
from qatsync.formats.scaled import StoredScales, WeightFormat

FORMATS = [WeightFormat(Integer(-7, 7), 0), GgmlBlocks(Integer(-8, 7), 0, 32)]


@pytest.fixture(autouse=True)
def _three_rows_in_a_part(monkeypatch):
    monkeypatch.setattr(in_parts, "_ON_CPU", 200)


@pytest.mark.parametrize("fmt", FORMATS, ids=["channels", "groups"])
@pytest.mark.parametrize("kept", ["nothing", "learned", "pinned"])
def test_values_and_gradients_are_those_of_the_whole(fmt, kept):
    weight = torch.randn(10, 64, dtype=torch.bfloat16, requires_grad=True)
    delta, grad = torch.zeros(10, requires_grad=True), torch.randn_like(weight)
    stored = {
        "nothing": None,
        "learned": StoredScales(torch.rand(10) / 2 + 0.5, delta),
        "pinned": StoredScales(pinned=0.8 * reference.quantize_weight(weight, fmt)[1].flatten()),
    }[kept]

    def by(module):
        rounded = module.fake_quantize_weight(weight, fmt, stored)
        return rounded, torch.autograd.grad(rounded, [weight, delta], grad, materialize_grads=True)

    assert in_parts.rows_in_a_part(weight, fmt) == 3
    torch.testing.assert_close(by(in_parts), by(reference), rtol=0, atol=0)
    assert torch.equal(in_parts.best_clip(weight, fmt), reference.best_clip(weight, fmt))


@pytest.mark.parametrize("axis", [None, 1])
def test_a_scale_that_spans_rows_keeps_them_together(axis):
    weight, fmt = torch.randn(10, 64), WeightFormat(Integer(-7, 7), axis)
    expected = reference.fake_quantize_weight(weight, fmt)
    assert torch.equal(in_parts.fake_quantize_weight(weight, fmt, None), expected)
    assert torch.equal(in_parts.best_clip(weight, fmt), reference.best_clip(weight, fmt))


@pytest.mark.parametrize("fmt", FORMATS, ids=["channels", "groups"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_transposed_weight_that_has_diverged(fmt, dtype):
    weight = torch.randn(64, 10, dtype=dtype).t()
    weight[0, 0], weight[4, 40] = torch.inf, torch.nan
    actual, expected = (m.fake_quantize_weight(weight, fmt, None) for m in (in_parts, reference))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert actual[0, 0].isnan()
