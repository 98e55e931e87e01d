import copy
import io
import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

import qatsync
from qatsync.algorithms.tuning import hessians, layers, steps
from qatsync.algorithms.tuning.batches import split
from qatsync.algorithms.tuning.edits import Edits
from qatsync.algorithms.tuning.views import vocabularies
from tests.export.helpers import Net, with_live_statistics
from tests.models import KINDS
from tests.report.models import trained_digits
from tests.tune.helpers import (
    PostNorm,
    assert_same_state,
    calibrated,
    cnn,
    codes,
    error,
    features,
    mlp,
    output,
    smooth_images,
    tuned,
    with_outliers,
)

pytestmark = pytest.mark.filterwarnings("ignore:qatsync. the range of")
NO_LIFTS = {"compute_budget": 0, "size_budget": 0}
TWO_BITS = qatsync.Recipe(qatsync.Weights(2), None)


@pytest.mark.parametrize(
    ("recipe", "most"),
    [("int8", 1.0), ("w4a8", 0.5), ("w4a4", 0.85), ("fp8", 0.95), (TWO_BITS, 0.35)],
)
def test_it_beats_calibration_on_other_data(recipe, most):
    plain, batches, test = cnn(), smooth_images(160).split(32), smooth_images(256)
    model, result = tuned(plain, batches, recipe, **NO_LIFTS)
    before = error(calibrated(plain, batches, recipe), plain, test)
    assert error(model, plain, test) < most * before
    assert result.error == pytest.approx(error(model, plain, test), rel=0.25)
    assert result.calibrated_error == pytest.approx(before, rel=0.25)
    assert f"{result.error:.1%} off" in str(result)


def test_a_trained_model_ships_as_it_was_tuned(tmp_path):
    plain, images = trained_digits()
    model, result = tuned(plain, images[:40].split(8), "w4a8")
    test = images[40:]
    before = error(calibrated(plain, [images], "w4a8"), plain, test)
    assert error(model, plain, test) < 0.7 * before  # about half, as training on this CPU has it
    assert error(qatsync.load(qatsync.export(model, test, tmp_path / "m.onnx")), model, test) < 5e-3

    torch.save(model.state_dict(), file := io.BytesIO())
    other = qatsync.prepare(copy.deepcopy(plain), test, "w4a8")
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(output(other, test), output(model, test))
    result.recipe.save(tmp_path / "recipe.json")
    assert qatsync.Recipe.load(tmp_path / "recipe.json") == result.recipe


@pytest.mark.filterwarnings("ignore:qatsync. calibration never reached")
@pytest.mark.parametrize(
    "name",
    [
        name
        if name in ("lstm", "attention", "dynamic")
        else pytest.param(name, marks=pytest.mark.slow)
        for name in KINDS
    ],
)
def test_any_kind_of_model(name):
    kind = KINDS[name]
    plain = with_live_statistics(kind.build(), kind.example(16))
    batches, test = [kind.example(32) for _ in range(5)], kind.example(64)
    model, result = tuned(plain, batches, "w4a8")
    assert "only calibrated" not in str(result)
    most = 1.05 if name == "attention" else 1.0  # in white noise there is nothing to exploit
    assert error(model, plain, test) < most * error(calibrated(plain, batches, "w4a8"), plain, test)


def _functional(forward, *shape):
    model = Net(forward)
    model.weight = nn.Parameter(torch.randn(shape))
    return model


WEIGHTS = {
    "transposed": (lambda: _functional(lambda m, x: x @ m.weight.T, 16, 32), 0.4),
    "in two parts": (
        lambda: _functional(lambda m, x: F.linear(x, m.weight[:8]) * (x @ m.weight[8:].T), 16, 32),
        0.4,
    ),
    "used twice": (
        lambda: Net(lambda m, x: m.fc(x) + m.fc(-2 * x).tanh(), fc=nn.Linear(32, 8)),
        0.4,
    ),
    "read both ways": (
        lambda: _functional(lambda m, x: F.linear(x, m.weight).relu() @ m.weight, 16, 32),
        1.1,
    ),
    "normalized": (lambda: nn.Sequential(weight_norm(nn.Linear(32, 16))), 1.1),
    "upsampling": (
        lambda: nn.Sequential(nn.Unflatten(1, (8, 2, 2)), nn.ConvTranspose2d(8, 8, 4, 2, 1)),
        0.85,
    ),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_weight_is_rewritten_only_where_that_is_safe(name):
    build, most = WEIGHTS[name]
    plain, batches, test = build().eval(), features(320).split(64), features(256)
    model, _ = tuned(plain, batches, "w4a8", **NO_LIFTS)
    assert error(model, plain, test) < most * error(calibrated(plain, batches, "w4a8"), plain, test)
    if most > 1:
        weights = [(key, value) for key, value in plain.state_dict().items() if "weight" in key]
        assert all(torch.equal(model.state_dict()[key], value) for key, value in weights)


@pytest.mark.parametrize(
    "result", [lambda y: y.argmax(1), lambda y: torch.distributions.Categorical(logits=y)]
)
def test_a_model_that_returns_no_float_tensor_is_judged_by_its_last_layers(result):
    plain, batches = mlp(), features(160).split(32)
    with_outliers(plain[0], [plain[2]])
    expected, told = tuned(Net(lambda m, x: m.layers(x), layers=plain), batches, "w4a8")
    model, tuning = tuned(Net(lambda m, x: result(m.layers(x)), layers=plain), batches, "w4a8")
    assert_same_state(codes(model), codes(expected))
    assert str(tuning) == str(told)
    assert "Evened out" in str(tuning)


@pytest.mark.parametrize(("rows", "expected"), [(4096, {4096: 8}), (50, {})])
def test_a_wide_output_is_logits_only_if_it_scores_an_embeddings_rows(rows, expected):
    model = nn.Sequential(nn.Embedding(rows, 8), nn.Linear(8, 4096))
    assert vocabularies(qatsync.prepare(model, torch.arange(4))) == expected


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.bfloat16().T, torch.Tensor.numpy])
def test_batches_that_differ_in_one_value_are_told_apart(form):
    batches = torch.zeros(10, 100, 100)
    batches[:, 0, 1] = torch.arange(10)
    workers = qatsync.prepare(mlp(), features(4))._qatsync.workers
    tuning, held_out = split([(form(x),) for x in batches], 64, workers, torch.device("cpu"))
    assert (len(tuning.seeds), len(held_out.seeds)) == (8, 2)
    assert not set(tuning.seeds) & set(held_out.seeds)


def test_the_baseline_is_what_calibrate_gives_on_the_sites_that_prepare_placed():
    first = (nn.Conv2d(3, 32, 3), nn.Hardswish(), nn.Conv2d(32, 32, 3), nn.Hardswish())
    plain, batch = nn.Sequential(*first, nn.Conv2d(32, 8, 1)).eval(), smooth_images(32)
    _, result = tuned(plain, [batch], float_if_faster=True)
    expected = error(calibrated(plain, [batch]), plain, batch)
    assert result.calibrated_error == pytest.approx(expected, rel=1e-4)


def test_a_tied_head_gets_codes_for_its_inputs_in_any_stages(monkeypatch):
    plain = nn.Sequential(nn.Embedding(200, 32), nn.Linear(32, 4), nn.Linear(4, 32))
    plain.append(nn.Linear(32, 200, False)).eval()
    plain[3].weight = plain[0].weight
    recipe = qatsync.Recipe(qatsync.Weights(4), None, overrides={"1": None, "2": "w8a8"})
    batches, test = torch.randint(200, (640,)).split(128), torch.arange(200)
    model, _ = tuned(plain, batches, recipe, **NO_LIFTS)
    assert model[3].weight is model[0].weight
    monkeypatch.setattr(hessians, "_BYTES_ON_A_CPU", 1)
    assert_same_state(tuned(plain, batches, recipe, **NO_LIFTS)[0].state_dict(), model.state_dict())
    monkeypatch.setattr(layers, "_as_tied", lambda *_: None)
    nearest, _ = tuned(plain, batches, recipe, **NO_LIFTS)
    assert error(model, plain, test) < 0.9 * error(nearest, plain, test)


def test_pruned_weights_stay_zero():
    plain = mlp()
    plain[0].weight.data[:, ::2] = 0
    model, _ = tuned(plain, features(160).split(32), "w4a8", **NO_LIFTS)
    assert not model[0].weight[:, ::2].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    plain, batches = mlp().to(dtype), features(160).to(dtype).split(32)
    model, result = tuned(plain, batches, "int4-weight-only", **NO_LIFTS)
    assert result.error < result.calibrated_error / 2
    assert all(parameter.dtype == dtype for parameter in model.parameters())


def test_the_callers_modes_do_not_matter_and_are_kept():
    plain, batches = cnn(), smooth_images(80).split(16)
    expected = tuned(plain, batches, "w4a8")[0].state_dict()
    model = qatsync.prepare(copy.deepcopy(plain), batches[0], "w4a8").train()
    states = torch.get_rng_state(), random.getstate()
    with torch.inference_mode():
        qatsync.tune(
            torch.compile(model), (x.clone() for x in reversed(batches)), float_if_faster=False
        )
    assert_same_state(model.state_dict(), expected)
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    assert all(parameter.grad is None for parameter in model.parameters())
    model(batches[0]).sum().backward()


def test_a_layer_at_a_time_gives_the_same(monkeypatch):
    plain, batches = cnn(), smooth_images(80).split(16)
    expected = tuned(plain, batches, "w4a8")[0].state_dict()
    monkeypatch.setattr(hessians, "_BYTES_ON_A_CPU", 1)
    assert_same_state(tuned(plain, batches, "w4a8")[0].state_dict(), expected)


@pytest.mark.parametrize("recipe", ["int8", "w4a8", "w4a4"])
def test_training_goes_on_from_the_result(recipe):
    plain, batches = cnn(), smooth_images(160).split(32)
    model, _ = tuned(plain, batches, recipe)
    before, spans = codes(model), model.qatsync_ranges.clone()
    optimizer = torch.optim.Adam(model.train().parameters(), 1e-6)
    for batch in batches * 4:
        optimizer.zero_grad()
        model(3 * batch).square().mean().backward()
        optimizer.step()
    assert_same_state(codes(model), before)
    torch.testing.assert_close(model.qatsync_ranges, spans, rtol=1e-3, atol=0)
    if recipe == "w4a4":  # learned scales still learn, and have room to grow
        assert not torch.equal(model.qatsync_ranges, spans)
        assert model.qatsync_clips.max() < 0.6


def test_if_it_does_worse_the_model_is_only_calibrated(monkeypatch):
    def spoil(runs, edits, *_):
        edits.write("query.weight", -edits.read("query.weight"))
        return 0

    monkeypatch.setattr(steps, "reconstruct", spoil)
    plain, batch = PostNorm().eval(), features(64)
    with pytest.warns(UserWarning, match="no better than calibrate"):
        model, result = tuned(plain, [batch], "w4a8", **NO_LIFTS)
    assert "only calibrated" in str(result)
    assert result.error == result.calibrated_error
    assert torch.equal(output(model, batch), output(calibrated(plain, [batch], "w4a8"), batch))


def test_an_interruption_at_any_write_leaves_the_model_as_it_was(monkeypatch):
    plain = nn.Sequential(mlp(), nn.Linear(16, 32), PostNorm()).eval()
    batches = features(48).split(16)
    model = calibrated(plain, batches, "w4a8")
    before, expected = copy.deepcopy(model.state_dict()), output(model, batches[0])
    parameters, write, left = list(model.parameters()), Edits.write, [0]

    def interrupted(self, key, values):
        write(self, key, values)
        left[0] -= 1
        if not left[0]:
            raise KeyboardInterrupt

    monkeypatch.setattr(Edits, "write", interrupted)
    for count in itertools.count(1, 3):
        left[0] = count
        try:
            qatsync.tune(model, batches, progress=False)
            break
        except KeyboardInterrupt:
            assert_same_state(model.state_dict(), before)
            assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
            assert torch.equal(output(model, batches[0]), expected)
    assert count > 9


def test_tuning_again_keeps_the_gain():
    plain, batches, test = PostNorm().eval(), features(160).split(32), features(64)
    model, _ = tuned(plain, batches, "w4a8")
    once = error(model, plain, test)
    qatsync.tune(model, batches, progress=False)
    assert error(model, plain, test) < 1.5 * once


def test_it_shows_progress_and_takes_only_so_many_batches(capsys):
    model, taken = qatsync.prepare(mlp(), features(4)), itertools.count()
    result = qatsync.tune(model, (features(8) for _ in taken), max_batches=3)
    assert next(taken) == 3
    shown = capsys.readouterr()
    assert "qatsync.tune: rounding weights" in shown.err
    assert f"are {result.error:.1%} off" in shown.err.splitlines()[-1]
    assert not shown.out


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        (torch.ones(4, 32), {}, "not one batch"),
        ([], {}, "no batches"),
        ([[torch.ones(4, 32), torch.ones(4)]], {}, "Leave the labels out"),
        ([torch.zeros(4, 32)], {}, "only zeros"),
        ([torch.full((4, 32), torch.nan)], {}, "no finite"),
        ([torch.ones(4, 32)], {"compute_budget": 10}, "pass 0.05"),
        ([torch.ones(4, 32)], {"size_budget": -1}, "size_budget must be"),
        ([torch.ones(4, 32)], {"max_batches": 0}, "max_batches must be"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(batches, options, message):
    model = qatsync.prepare(mlp(), features(4))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        qatsync.tune(model, batches, progress=False, **options)
    assert_same_state(model.state_dict(), before)


def test_one_sample_that_is_not_finite_spoils_nothing():
    plain, x, test = mlp(), features(160), features(64)
    x[::32, 0] = torch.nan
    model, _ = tuned(plain, x.split(32), "w4a8", **NO_LIFTS)
    assert error(model, plain, test) < error(calibrated(plain, [x], "w4a8"), plain, test) / 2


def test_no_tensor_is_made_on_the_default_device():
    """Which need not be the model's. Any use of a meta tensor here would raise, or show."""
    plain = nn.Sequential(cnn(), nn.Linear(10, 32), PostNorm()).eval()
    batches = smooth_images(80).split(16)
    expected = tuned(plain, batches, "w4a8")[0]
    model = qatsync.prepare(copy.deepcopy(plain), batches[0], "w4a8")
    with torch.device("meta"):
        qatsync.tune(model, batches, progress=False, float_if_faster=False)
    assert_same_state(model.state_dict(), expected.state_dict())


@pytest.mark.cuda
@pytest.mark.parametrize("autocast", [False, True])
def test_on_a_gpu(autocast):
    plain = nn.Sequential(cnn(), nn.Linear(10, 32), PostNorm()).eval()
    batches, test = smooth_images(320).split(32), smooth_images(256)
    expected = error(tuned(plain, batches, "w4a8")[0], plain, test)
    plain, state = plain.cuda().to(memory_format=torch.channels_last), torch.cuda.get_rng_state()
    with torch.autocast("cuda", torch.bfloat16, autocast):
        model, _ = tuned(plain, [batches[0].cuda(), *batches[1:]], "w4a8")
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert error(model, plain, test.cuda()) < 1.3 * expected
