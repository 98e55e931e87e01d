"""The warning of calibrate and export that a few sites cost a model its accuracy."""

import copy
import os
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import update_bn

import qatsync
from benchmarks.accuracy import diagnosis as pretrained
from qatsync import Recipe, Weights
from qatsync._examples import as_call
from qatsync.algorithms.diagnosis import lost_accuracy
from qatsync.formats.recipe import get_recipe
from tests.models import KINDS, Residual, relative_error, step
from tests.processes import run_ranks
from tests.report.models import BoxHead, mixed_head, peaked_logits, trained_digits

pytestmark = pytest.mark.filterwarnings("error:qatsync")


def calibrate(model, *args, method="minmax", **kwargs):
    with qatsync.calibrate(model, method):
        model(*args, **kwargs)
    return model


def one_warning(function, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "qatsync")
        function(*args, **kwargs)
    (warning,) = [each for each in caught if "To mend it" in str(each.message)]
    assert warning.filename in (__file__, pretrained.__file__)
    return str(warning.message)


def pasted(message):
    return eval(message.partition("prepare the model with ")[2], {"qatsync": qatsync})


def images(count=8):
    return torch.randn(count, 3, 16, 16)


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse"])
@pytest.mark.parametrize("recipe", ["int8", "w4a8", "w4a4"])
def test_a_mixed_head_is_named_and_the_override_mends_it(recipe, method):
    plain, x = mixed_head(), images()
    model = qatsync.prepare(copy.deepcopy(plain), x, recipe)
    message = one_warning(calibrate, model, x, method=method)
    assert "2:conv.out ruins this model: channels of unlike size" in message
    mended = qatsync.prepare(copy.deepcopy(plain), x, pasted(message))
    calibrate(mended, x, method=method)
    assert pasted(message) == replace(get_recipe(recipe), overrides={"2": None})
    assert relative_error(model(x)[:, 1], plain(x)[:, 1]) > 0.9
    assert relative_error(mended(x)[:, 1], plain(x)[:, 1]) < (0.15 if recipe == "w4a8" else 0.03)


def mlp():
    return nn.Sequential(
        nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)
    )


def unlike_features():
    model, sizes = mlp(), torch.tensor([5e4, *[1.0] * 7])
    model[0].weight.data /= sizes
    return model, torch.randn(64, 8) * sizes, "int8", "minmax", "0:linear.in"


def outlier_unit():
    model = mlp()
    model[2].bias.data[0], model[4].weight.data[:, 0] = 500, 0
    return model, torch.randn(64, 8), "int8", "minmax", "3:relu.out"


def outlier_at_four_bits():
    model = mlp()
    model[0].bias.data[0], model[2].weight.data[:, 0] = 2000, 0
    return model, torch.randn(64, 8), "w4a4", "minmax", "1:relu.out"


def one_scale_for_unlike_weights():
    model = mlp()
    model[4].weight.data[0] *= 600
    return model, torch.randn(64, 8), Recipe(Weights(per="tensor")), "minmax", "4:linear"


def clipped_peak():
    x = torch.randn(4096, 8)
    x[0, 0] = 3000
    return mlp()[:1].append(nn.Linear(32, 4)), x, "int8", "percentile", "0:linear.in"


@pytest.mark.parametrize(
    "case",
    [
        unlike_features,
        outlier_unit,
        outlier_at_four_bits,
        one_scale_for_unlike_weights,
        clipped_peak,
    ],
)
def test_other_ruinous_ranges(case):
    plain, x, recipe, method, site = case()
    model = qatsync.prepare(copy.deepcopy(plain), x, recipe)
    message = one_warning(calibrate, model, x, method=method)
    assert f" {site}" in message
    mended = calibrate(qatsync.prepare(plain, x, pasted(message)), x, method=method)
    before, after = (qatsync.report(each, [x]).output_error for each in (model, mended))
    assert after < before / 4


def test_the_override_keeps_those_that_the_recipe_had():
    x, recipe = images(), Recipe(overrides={"0": Recipe(Weights(6))})
    message = one_warning(calibrate, qatsync.prepare(mixed_head(), x, recipe), x)
    assert pasted(message).overrides == {**recipe.overrides, "2": None}


def test_it_is_said_once():
    x = images()
    one_warning(calibrate, model := qatsync.prepare(mixed_head(), x), x)
    assert not lost_accuracy(calibrate(model, x), ((x,), {}))


def only_trained():
    model = qatsync.prepare(mixed_head().train(), images())
    step(model, images(), lr=1e-9)
    return model


def test_a_model_that_was_only_trained_hears_it_at_export(tmp_path):
    model = only_trained()
    message = one_warning(qatsync.export, model, images(1), tmp_path / "m.onnx")
    assert pasted(message).overrides == {"2": None}
    assert model.training


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_example_of_ones_shows_it_too_unless_the_model_is_disabled(dtype):
    model, call = only_trained().to(dtype), ((torch.ones(1, 3, 16, 16),), {})
    with qatsync.disabled(model):
        assert not lost_accuracy(model, call)
    assert "2:conv.out" in lost_accuracy(model, call)[0]


def _calibrate_unevenly(rank):
    torch.manual_seed(0)
    model = qatsync.prepare(mixed_head(), images())
    wrapped = DistributedDataParallel(model)
    with warnings.catch_warnings(action="error"), qatsync.calibrate(wrapped):
        for _ in range(2 * rank):
            model(images())
    notes = lost_accuracy(wrapped, ((images(),), {})) if rank == 0 else []
    dist.all_reduce(total := torch.tensor([rank + 1.0]))
    return notes, total.item()


def test_among_workers_it_waits_for_export_where_one_checks_alone():
    (notes, total), (_, other_total) = run_ranks(_calibrate_unevenly, 2)
    assert "2:conv.out" in notes[0]
    assert total == other_total == 3


@pytest.mark.parametrize("size", [0, 1e-3, 1, 100])
def test_a_made_up_example_is_not_held_against_the_model(size):
    model, x = trained_digits()
    calibrate(qatsync.prepare(model, x), x)
    assert not lost_accuracy(model, ((size * torch.randn(4, 3, 8, 8),), {}))


@pytest.mark.parametrize("method", ["minmax", "mse"])
@pytest.mark.parametrize("recipe", ["int8", "w4a8", "w4a4", "int4-weight-only"])
def test_the_expected_loss_of_a_recipe_is_no_fault(recipe, method):
    model, x = trained_digits()
    calibrate(qatsync.prepare(model, x, recipe), x, method=method)
    assert not lost_accuracy(model, ((x,), {}))


@pytest.mark.parametrize("name", ["mobilenet_v2", "vit", "bert", "gpt2", "lstm", "attention"])
def test_small_random_models_are_not_nagged(name):
    args, kwargs = KINDS[name].inputs(4, 1)
    model = calibrate(qatsync.prepare(KINDS[name].build(), kwargs or args), *args, **kwargs)
    assert not lost_accuracy(model, (args, kwargs))


@pytest.mark.parametrize(("frozen", "eval_only"), [(True, True), (True, False), (False, True)])
def test_a_box_decoder_is_named_and_the_override_mends_it(frozen, eval_only):
    plain, x = BoxHead(frozen, eval_only).eval(), peaked_logits()
    model = qatsync.prepare(copy.deepcopy(plain), x)
    message = one_warning(calibrate, model, x)
    assert "dfl:conv looks like fixed arithmetic" in message
    mended = calibrate(qatsync.prepare(copy.deepcopy(plain), x, pasted(message)), x)
    before, after = ((each(x) - plain(x)).abs().mean() for each in (model, mended))
    assert after < before / 4


def test_frozen_or_evenly_spaced_weights_alone_are_no_fixed_arithmetic():
    for model, x in [
        (Residual().requires_grad_(False), images()),
        (BoxHead(frozen=False, eval_only=False), peaked_logits()),
    ]:
        assert not lost_accuracy(calibrate(qatsync.prepare(model, x), x), ((x,), {}))


def compiled(model):
    return torch.compile(model, backend="eager")


@pytest.mark.parametrize(
    "wrap", [compiled, nn.DataParallel, lambda model: qatsync.DataParallel(model, ["cpu", "cpu"])]
)
def test_through_wrappers(wrap):
    x = images()
    model = qatsync.prepare(mixed_head(), x)
    assert "2:conv.out" in one_warning(calibrate, wrap(model), x)
    assert not model._forward_pre_hooks


def test_a_healthy_model_costs_two_runs_on_part_of_a_batch_and_leaves_no_trace():
    class Noisy(Residual):
        def forward(self, x):
            sizes.append(len(x))
            self.calls += 1
            return super().forward(x.add_(torch.rand(())))

    sizes, model, x = [], Noisy(), torch.randn(16, 3, 128, 128)
    model.calls = 0
    qatsync.prepare(model, x[:2])
    with qatsync.calibrate(model):
        model(x)
        sizes.clear()
        after, state = x.clone(), torch.get_rng_state()
    assert sizes in ([4], [4, 4])
    assert model.calls == 1
    assert torch.equal(x, after)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_model_that_takes_only_whole_batches():
    x = torch.randn(8, 3, 128, 128)
    model = mixed_head().insert(0, nn.Unflatten(0, (8,)))
    assert "3:conv.out" in one_warning(calibrate, qatsync.prepare(model, x), x)


@pytest.mark.slow
def test_yolo_is_told_of_its_box_decoder():
    from ultralytics.nn.tasks import DetectionModel

    plain, x = DetectionModel("yolo11n.yaml", verbose=False), torch.rand(4, 3, 128, 128)
    update_bn([x], plain)  # with its initial statistics, the signal dies out
    message = one_warning(calibrate, qatsync.prepare(copy.deepcopy(plain), x), x)
    assert "model.23.dfl.conv:conv looks like fixed arithmetic" in message
    mended = calibrate(qatsync.prepare(plain, x, pasted(message)), x)
    assert "model.23.dfl.conv:conv" in qatsync.summary(mended).left_in_float


@pytest.fixture
def data():
    if "QATSYNC_DATA" not in os.environ:
        pytest.skip("set QATSYNC_DATA to the folder that benchmarks/accuracy/diagnosis.py takes")
    return Path(os.environ["QATSYNC_DATA"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "resnet50", "vit", "distilbert"])
def test_healthy_pretrained_models_are_not_nagged(name, data):
    model, batches = pretrained.load(name, data, batches=3)
    pretrained.calibrate(qatsync.prepare(model, batches[0]), batches)
    if name == "distilbert":  # among single sentences, some are borderline
        examples = [{k: v[n : n + 1] for k, v in batches[2].items()} for n in range(8)]
    else:
        examples = [batches[1][:1], torch.randn_like(batches[1][:1])]
    for example in examples:
        assert not lost_accuracy(model, as_call(example))


@pytest.mark.slow
def test_the_override_brings_a_language_model_back(data):
    plain, batches = pretrained.load("smollm2", data, batches=4)
    model = qatsync.prepare(copy.deepcopy(plain), batches[0])
    message = one_warning(pretrained.calibrate, model, batches)
    assert "mlp.down_proj:linear.in ruins this model: outliers" in message
    mended = qatsync.prepare(copy.deepcopy(plain), batches[0], pasted(message))
    pretrained.calibrate(mended, batches)
    exact, before, after = (pretrained.perplexity(each, data) for each in (plain, model, mended))
    print(message, exact, before, after, qatsync.summary(mended).quantized_share)
    assert before > 1.3 * exact
    assert after < 1.06 * exact
    assert qatsync.summary(mended).quantized_share > 0.9
