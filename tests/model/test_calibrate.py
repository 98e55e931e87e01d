import math

import pytest
import torch
from torch import nn

import qatsync
from tests.model.helpers import assert_same, images, in_float, snapshot
from tests.models import Dynamic, Residual, step

pytestmark = pytest.mark.filterwarnings("error:qatsync")
METHODS = ["minmax", "percentile", "mse"]


def range_after(batches, method, recipe="int8", **options):
    model = qatsync.prepare(nn.Linear(1, 1), torch.full((1, 1), 1e6), recipe)
    with qatsync.calibrate(model, method, **options):
        for x in batches:
            model(x[:, None])
    return qatsync.ranges(model)[":linear.in"]


def test_minmax_takes_the_extremes_of_all_batches():
    batches = [torch.tensor([-3.0, 1.0]), torch.tensor([0.0, 7.0]), torch.tensor([1.0])]
    assert range_after(batches, "minmax") == (-3, 7)


def test_percentile_leaves_out_both_tails():
    x = torch.randn(100_000)
    expected = x.quantile(torch.tensor([0.01, 0.99])).tolist()
    assert range_after([x], "percentile", percentile=99) == pytest.approx(expected, rel=0.01)
    assert range_after([x], "percentile", percentile=100) == (x.min(), x.max())


def test_a_percentile_without_its_method_is_not_ignored_in_silence():
    with pytest.warns(UserWarning, match="percentile=90 has no effect with the method") as caught:
        range_after([torch.randn(8)], "minmax", percentile=90)
    assert caught[0].filename == __file__


def test_mse_clips_an_outlier_that_costs_more_than_it_saves():
    x = torch.cat([torch.randn(100_000), torch.tensor([40.0])])
    low, high = range_after([x], "mse", qatsync.Recipe(activations=qatsync.Activations(4)))
    assert -4 < low < -2
    assert 2 < high < 4


@pytest.mark.parametrize("method", METHODS)
def test_batch_boundaries_and_non_finite_values_change_nothing(method):
    x = torch.randn(3000).exp() - 1
    spoiled = [*x.split(700), torch.tensor([math.nan, math.inf, -math.inf]), torch.zeros(0)]
    assert range_after(spoiled, method) == range_after([x], method)


@pytest.mark.parametrize("method", METHODS)
def test_a_nearly_dead_site_keeps_a_usable_range(method):
    x = torch.zeros(100_000)
    x[0] = 3
    assert range_after([x], method) == pytest.approx((0, 3), rel=0.01)


@pytest.mark.parametrize("method", METHODS)
def test_forwards_are_float_and_change_only_ranges(method):
    model, x = qatsync.prepare(Residual(), images()), 3 * images()
    expected = in_float(model.eval(), x)
    model.train().norm.eval()
    before = snapshot(model)
    with qatsync.calibrate(model, method):
        output = model(x)
    assert_same(output, expected)
    assert not output.requires_grad
    assert (model.training, model.stem[1].training, model.norm.training) == (True, True, False)
    after = model.state_dict()
    assert [key for key in before if not torch.equal(before[key], after[key])] == [
        "qatsync_ranges",
        "qatsync_updates",
    ]


def test_it_forgets_earlier_observations_and_training_goes_on_from_it():
    model = qatsync.prepare(nn.Linear(1, 1), torch.ones(1, 1))
    model(torch.tensor([[-1000.0]]))
    with qatsync.calibrate(model):
        model(torch.tensor([[-1.0], [1.0]]))
    step(model, torch.tensor([[-1.0], [101.0]]))
    assert qatsync.ranges(model)[":linear.in"] == pytest.approx((-1, 2))


def test_a_frozen_model_is_calibrated_and_stays_frozen():
    model = qatsync.prepare(Residual(), images())
    qatsync.freeze(model)
    with qatsync.calibrate(model):
        model(torch.full((1, 3, 4, 4), 9.0))
    step(model, images())
    assert qatsync.ranges(model)["stem.0:conv.in"] == (9, 9)
    assert not model.norm.training
    qatsync.unfreeze(model)
    assert model.norm.training


def fail(model):
    model(images())
    raise KeyboardInterrupt


def nest(model):
    with qatsync.calibrate(model):
        model(images())


@pytest.mark.parametrize("method", ["minmax", "mse"])
@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda model: None, RuntimeError, "saw no data"),
        (lambda model: model(images(0)), RuntimeError, "saw no data"),
        (lambda model: model(images() * math.nan), RuntimeError, "saw no data"),
        (lambda model: model(images() * 0), RuntimeError, "saw only zeros"),
        (nest, RuntimeError, "already inside"),
        (fail, KeyboardInterrupt, None),
    ],
)
def test_a_failed_calibration_changes_nothing(body, error, message, method):
    model, x = qatsync.prepare(Residual(), images()), images()
    expected, before = model.eval()(x), snapshot(model)
    with pytest.raises(error, match=message), qatsync.calibrate(model.train(), method):
        body(model)
    assert model.training
    assert torch.is_grad_enabled()
    assert_same(model.state_dict(), before)
    assert_same(model.eval()(x), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"method": "kl"}, "unknown method 'kl'.*minmax"), ({"percentile": 0.999}, "above 50")],
)
def test_bad_arguments(options, message):
    model = qatsync.prepare(Residual(), images())
    with pytest.raises(ValueError, match=message), qatsync.calibrate(model, **options):
        model(images())


def test_sites_that_no_batch_reached_are_named():
    model = qatsync.prepare(Dynamic(), torch.ones(2, 8), more_examples=[-torch.ones(2, 8)])
    missed = pytest.warns(UserWarning, match="never reached 1 of 3 sites.*negative:linear.in")
    with missed, qatsync.calibrate(model):
        model(torch.full((2, 8), 4.0))
    assert qatsync.ranges(model)["negative:linear.in"] == (-1, -1)
    assert qatsync.ranges(model)["positive:linear.in"] == (4, 4)
