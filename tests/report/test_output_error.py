import math

import pytest
import torch

from qatsync.algorithms.output_error import output_error
from qatsync.algorithms.trials import culprits
from tests.models import relative_error


def error_of(actual, exact):
    return output_error([{"": actual}], [{"": exact}])


@pytest.mark.parametrize("shape", [(), (5,), (1, 1000), (2, 1000), (4, 10), (2, 7, 300)])
def test_channels_of_like_size_have_the_plain_relative_error(shape):
    exact = torch.randn(shape)
    actual = exact + 0.01 * torch.randn(shape)
    assert error_of(actual, exact).size == pytest.approx(relative_error(actual, exact), 1e-4)


@pytest.mark.parametrize(("shape", "axis"), [((8, 5), 1), ((2, 85, 40), 1), ((2, 40, 85), 2)])
@pytest.mark.parametrize("size", [1e-2, 1e-6])
def test_one_small_channel_is_judged_alone(shape, axis, size):
    exact = torch.randn(shape)
    exact.select(axis, 4).mul_(size)
    actual = exact.clone()
    actual.select(axis, 4).mul_(1.5)
    error = error_of(actual, exact)
    assert error.size == pytest.approx(0.5)
    assert error.where == f"channel 4 on axis {axis} of the output"


def test_a_large_offset_does_not_hide_another_channel():
    exact = torch.randn(32, 2) + torch.tensor([1000.0, 0])
    assert error_of(exact * torch.tensor([1, 0]), exact).size == pytest.approx(1)


def test_batches_add_up_also_with_other_lengths():
    exact = [torch.randn(2, length, 4) * torch.tensor([500, 1, 1, 1]) for length in (3, 9)]
    actual = [x + 0.1 * torch.randn_like(x) for x in exact]
    error = output_error([{"": x} for x in actual], [{"": x} for x in exact])
    small = (torch.cat(parts, dim=1)[..., 1:] for parts in (actual, exact))
    assert error.size == pytest.approx(relative_error(*small), 1e-4)


@pytest.mark.parametrize("mask", [-math.inf, math.nan, torch.finfo(torch.float32).min])
def test_masked_scores_hide_nothing(mask):
    assert error_of(torch.tensor([1.0, mask]), torch.tensor([2.0, mask])).size == 0.5


def test_what_is_missing_misshapen_or_nan_is_wholly_wrong():
    exact = torch.randn(4, 3)
    assert output_error([{}], [{"boxes": exact}]).size == 1
    assert error_of(exact[:3], exact).size == 1
    assert error_of(exact * math.nan, exact).size == 1


def test_culprits_are_found_in_few_runs():
    effects, runs = {str(n): 0.001 for n in range(256)} | {"17": 0.3, "200": 0.2}, []

    def effect(names):
        runs.append(names)
        return math.hypot(*map(effects.get, names))

    assert culprits(tuple(effects), effect, 0.1) == ["17", "200"]
    assert len(runs) <= 31
