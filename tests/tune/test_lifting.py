from contextlib import nullcontext

import pytest
import torch
from torch import nn

import qatsync
from qatsync.algorithms.tuning import steps
from tests.export.helpers import Net
from tests.models import relative_error
from tests.report.models import BoxHead, mixed_head, peaked_logits
from tests.tune.helpers import cnn, features, output, smooth_images, tuned


@pytest.mark.parametrize("has_gradients", [True, False])
def test_a_mixed_head_comes_out_right(has_gradients):
    def forward(m, x):
        with torch.set_grad_enabled(has_gradients and torch.is_grad_enabled()):
            return m.layers(x)

    plain, x = Net(forward, layers=mixed_head()), torch.randn(24, 3, 16, 16)
    with nullcontext() if has_gradients else pytest.warns(UserWarning, match="got no gradients"):
        model, result = tuned(plain, x[:16].split(4))
    assert relative_error(output(model, x[16:])[:, 1], output(plain, x[16:])[:, 1]) < 0.03
    assert result.recipe.overrides["layers.2"] is None
    assert "layers.2  float" in str(result)


def test_a_budget_that_was_given_holds_and_the_ruin_is_named():
    with pytest.warns(UserWarning, match="2:conv.out ruins this model"):
        _, result = tuned(mixed_head(), torch.randn(16, 3, 16, 16).split(4), compute_budget=0.01)
    assert not result.lifted


def test_a_box_decoder_is_left_in_float():
    plain, x = BoxHead().eval(), peaked_logits()
    model, _ = tuned(plain, x.split(4))
    assert "dfl:conv" in qatsync.summary(model).left_in_float
    assert (output(model, x) - output(plain, x)).mean().abs() < 0.05  # pixels


def test_a_healthy_model_keeps_its_recipe():
    model, result = tuned(cnn(), smooth_images(160).split(32))
    assert not result.lifted
    assert qatsync.summary(model).quantized_share == 1


@pytest.mark.parametrize(
    ("outlier", "budget", "lifted"), [(12.0, None, ["layers.0"]), (12.0, 0, []), (0.0, None, [])]
)
def test_a_range_that_stands_out_is_lifted_in_a_healthy_model(outlier, budget, lifted):
    """One sample in 16 is large in every channel, which no factors can even out."""
    layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(12))
    plain = Net(lambda m, x: sum(f(x[:, n]) for n, f in enumerate(m.layers)), layers=layers).eval()
    x = torch.rand(480, 12, 16) * 2 - 1
    x[::16, 0] *= 1 + outlier
    model, result = tuned(plain, x.split(96), target="onnxruntime-vnni", compute_budget=budget)
    assert result.calibrated_error < 0.02
    assert list(result.lifted) == lifted
    assert qatsync.summary(model).quantized_share == 1  # there is no room for float weights
    if lifted:
        assert result.error < result.calibrated_error / 2
        roomy = tuned(plain, x.split(96), target="onnxruntime-vnni", size_budget=0.5)[1]
        assert roomy.lifted == {"layers.0": None}


@pytest.mark.parametrize(("budget", "is_float"), [(None, True), (0, False)])
def test_a_stem_that_is_slower_as_integers_computes_in_float(budget, is_float):
    options = {"float_if_faster": True, "compute_budget": budget}
    model, result = tuned(cnn(), smooth_images(80).split(16), **options)
    assert ("0:conv.in" not in qatsync.ranges(model)) == is_float
    assert ("faster with float activations: 0" in str(result)) == is_float
    assert result.recipe.placement == 2
    assert qatsync.summary(model).quantized_share == 1


def _with_a_bottleneck():
    """The small layer gets white noise, so reconstruction cannot help it."""
    layers = {"small": nn.Linear(32, 4), "large": nn.Linear(32, 256)}
    return Net(lambda m, x: m.small(x) + m.large(x)[:, :4] / 100, **layers).eval()


@pytest.mark.parametrize(("budget", "bits"), [(None, 8), (0.001, 4)])
def test_a_weight_that_hurts_gets_more_bits_if_there_is_room(budget, bits):
    plain = _with_a_bottleneck()
    model, result = tuned(plain, torch.randn(320, 32).split(32), "w4a8", size_budget=budget)
    small, large = qatsync.quantized_weights(model)
    assert (small.format.number.bits, large.format.number.bits) == (bits, 4)
    if bits == 8:  # rounded from the float weight, and not from its 4-bit codes
        assert relative_error(model.small.weight, plain.small.weight) < 0.02
        assert result.error < 0.02


@pytest.mark.parametrize(("budget", "bits"), [(0.016, 8), (0.014, 4)])
def test_a_module_with_two_names_counts_once_towards_the_size(budget, bits):
    layers = {"small": nn.Linear(32, 4, False), "large": nn.Linear(32, 256, False)}
    layers["alias"] = layers["large"]
    plain = Net(lambda m, x: m.small(x) + m.large(x)[:, :4] / 100, **layers).eval()
    model, _ = tuned(plain, torch.randn(320, 32).split(32), "w4a8", size_budget=budget)
    assert next(qatsync.quantized_weights(model)).format.number.bits == bits  # 4 of 260 rows


def test_one_backward_pass_tells_each_sites_effect(monkeypatch):
    found, measure = {}, steps.squared_effects
    monkeypatch.setattr(steps, "reconstruct", lambda *_: 0)
    monkeypatch.setattr(steps, "squared_effects", lambda *a: found.update(measure(*a)) or {})
    layers = (nn.Linear(32, 64, False), nn.Tanh(), nn.Linear(64, 64, False))
    batches = torch.randn(1024, 32).split(256)
    model, _ = tuned(nn.Sequential(*layers), batches)
    rows = qatsync.report(model, batches).rows
    assert len(rows) == 4
    for row in rows:
        assert found[row.name] ** 0.5 == pytest.approx(row.effect, rel=0.2)


@pytest.mark.parametrize("recipe", ["w4a8", "int4-weight-only"])
def test_the_effects_of_rounded_weights_add_up_to_the_error(recipe, monkeypatch):
    found, measure = {}, steps.squared_effects
    monkeypatch.setattr(steps, "squared_effects", lambda *a: found.update(measure(*a)) or {})
    _, result = tuned(cnn(), smooth_images(320).split(32), recipe)
    assert sum(found.values()) ** 0.5 == pytest.approx(result.error, rel=0.3)


def test_a_lift_that_does_not_help_is_taken_back(monkeypatch):
    plain, batches = _with_a_bottleneck(), features(160).split(32)
    expected = tuned(plain, batches, "w4a8", size_budget=0, compute_budget=0)[0]
    spoil = lambda self, *_: self.edits.write("small.weight", torch.zeros(4, 32))  # noqa: E731
    monkeypatch.setattr(steps, "squared_effects", lambda *_: {"small:linear": 1.0})
    monkeypatch.setattr(steps.Steps, "_round_again", spoil)
    model, result = tuned(plain, batches, "w4a8")
    assert not result.lifted
    assert torch.equal(output(model, batches[0]), output(expected, batches[0]))


@pytest.mark.filterwarnings("error:qatsync")
def test_a_usual_budget_that_gives_way_is_told():
    batches = torch.randn(16, 3, 16, 16).split(4)
    with pytest.warns(UserWarning, match="over its usual budget.* of the quantized multiply"):
        _, usual = tuned(mixed_head(), batches)
    _, allowed = tuned(mixed_head(), batches, compute_budget=1, size_budget=10)
    assert usual.lifted.keys() <= allowed.lifted.keys()


@pytest.mark.filterwarnings("error:qatsync. even after", "ignore:.*ruins this model")
def test_a_large_error_that_is_left_is_told_only_for_eight_bits():
    plain, batches = mixed_head(), torch.randn(16, 3, 16, 16).split(4)
    with pytest.warns(UserWarning, match=r"even after tune, the outputs are \d+% off"):
        tuned(plain, batches, compute_budget=0)
    assert tuned(plain, batches, "w4a8", compute_budget=0)[1].error > 0.15


def test_summary_tells_unlike_layers_apart():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))
    in_float = qatsync.Recipe(qatsync.Weights(4), None)
    qatsync.prepare(model, torch.ones(1, 32), qatsync.Recipe(overrides={"3": in_float}))
    assert str(qatsync.summary(model)).splitlines()[1:] == [
        "Their weights are int8 in 3, int4 in 1.",
        "These, with 25.0% of that, have float activations:",
        "  3:linear",
    ]
