"""Weight sites: reading their codes, pinning their scales, and plans that a state dict carries."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import qatsync
from qatsync import Recipe, Weights
from qatsync.capture.survey import capture
from qatsync.formats.recipe import RECIPES
from qatsync.planning.placement import make_plan
from qatsync.runtime.quantizer import Quantizer
from qatsync.runtime.replanning import pin_scales, replan
from qatsync.runtime.state import computing_with
from qatsync.targets import TARGETS
from tests.model.helpers import Net, assert_same, calibrated, images, in_float, notices
from tests.models import KINDS, Residual, relative_error, step


class Recording(Quantizer):
    def __init__(self):
        self.used = []

    def weight(self, context, site, weight, bias, norm):
        self.used.append(super().weight(context, site, weight, None, None)[0])
        return super().weight(context, site, weight, bias, norm)


def assert_yields_what_forward_uses(model, *args, **kwargs):
    weights = list(qatsync.quantized_weights(model))
    with computing_with(model.eval(), recording := Recording()):
        model(*args, **kwargs)
    assert_same([weight.dequantize() for weight in weights], recording.used)
    return weights


@pytest.mark.parametrize("recipe", ["int8", "w4a4", "int4-weight-only", "fp8"])
@pytest.mark.parametrize("name", ["mobilenet_v2", "gpt2", "lstm", "attention"])
def test_the_codes_are_those_of_forward(name, recipe):
    kind = KINDS[name]
    model, (args, kwargs) = kind.build(), kind.inputs(2, 1)
    qatsync.prepare(model, kwargs or args, recipe)
    step(model, *args, **kwargs)
    state = model.state_dict()
    for weight in assert_yields_what_forward_uses(model, *args, **kwargs):
        number = weight.format.number
        assert weight.codes.shape == state[weight.name].shape
        assert weight.codes.dtype == number.dtype
        assert (
            number.qmin <= weight.codes.float().min() <= weight.codes.float().max() <= number.qmax
        )


def _linear():
    return nn.Linear(32, 32)


def _scaled():
    model = Net(lambda m, x: F.linear(x, m.weight * m.gain), weight=_linear().weight)
    model.gain = 0.5
    return model


def _masked(m, x):
    weight = m.matrix.clone()
    weight[:3] = 0
    return x @ weight.t()


COMPUTED = {
    "weight norm": (lambda: parametrizations.weight_norm(_linear()), ["weight"]),
    "spectral norm": (lambda: parametrizations.spectral_norm(_linear()), ["weight"]),
    "pruned": (lambda: prune.l1_unstructured(_linear(), "weight", 0.5), ["weight"]),
    "scaled": (_scaled, ["weight"]),
    "written": (lambda: Net(_masked, matrix=_linear().weight), [":matmul"]),
    "parts": (
        lambda: Net(lambda m, x: m.a(x, x + 1, x + 2)[0], a=nn.MultiheadAttention(32, 2)),
        ["a:linear", "a:linear#1", "a:linear#2", "a.out_proj.weight"],
    ),
}


@pytest.mark.parametrize("name", COMPUTED)
def test_computed_weights_follow_their_parameters(name):
    (build, names), x = COMPUTED[name], torch.randn(4, 32)
    model = qatsync.prepare(build(), x, "int4-weight-only")
    step(model, x, lr=1.0)
    assert [weight.name for weight in assert_yields_what_forward_uses(model, x)] == names


def test_a_weight_that_is_now_made_otherwise_is_refused():
    x = torch.randn(4, 32)
    scaled, pruned = qatsync.prepare(_scaled(), x), qatsync.prepare(_linear(), x)
    scaled.gain = 2.0
    prune.l1_unstructured(pruned, "weight", 0.5)
    for model, cause in (scaled, "gain has changed"), (pruned, "weight is no longer a parameter"):
        with pytest.raises(ValueError, match=f"{cause}.*refresh"):
            list(qatsync.quantized_weights(model))
        qatsync.refresh(model, x)
        assert_yields_what_forward_uses(model, x)


def test_names_are_the_keys_of_the_model_that_is_given():
    layer, x = _linear(), torch.randn(4, 32)
    model = nn.ModuleDict({"inner": qatsync.prepare(nn.Sequential(layer, layer), x)})
    assert [weight.name for weight in qatsync.quantized_weights(model)] == ["inner.0.weight"]


def halved_scales(model):
    sites, weights = model._qatsync.plan.weights, qatsync.quantized_weights(model)
    return {site.name: weight.scales / 2 for site, weight in zip(sites, weights, strict=True)}


@pytest.mark.parametrize("recipe", ["int8", "int4-weight-only", "fp8"])
def test_pinned_scales_stay_while_the_weight_trains(recipe):
    model, x = qatsync.prepare(_linear(), torch.randn(4, 32), recipe), torch.randn(4, 32)
    pin_scales(model, pins := halved_scales(model))
    before = model.weight.detach().clone()
    step(model, x, lr=0.5)
    (weight,) = assert_yields_what_forward_uses(model, x)
    assert_same(weight.scales, pins[":linear"])
    # The largest weights are beyond the pinned range, and get no gradient.
    assert 0.3 < (model.weight == before).float().mean() < 0.7
    pin_scales(model, {":linear": None})
    assert "qatsync_scales" not in model.state_dict()


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({"other": torch.ones(32, 1)}, "no weight site named 'other'"),
        ({":linear": torch.ones(32)}, r"shape \(32, 1\)"),
        ({":linear": torch.zeros(32, 1)}, "above 0"),
    ],
)
def test_bad_scales_are_refused(scales, message):
    model = qatsync.prepare(_linear(), torch.randn(4, 32))
    with pytest.raises(ValueError, match=message):
        pin_scales(model, scales)
    assert not model._qatsync.plan.pinned


def version(state):
    return json.loads(bytes(state["qatsync_header"].tolist()))["version"]


@pytest.mark.filterwarnings("error:qatsync")
def test_a_state_dict_carries_its_plan_both_ways():
    x = images()
    model = calibrated(Residual().eval(), x)
    other, first, first_output = copy.deepcopy(model), copy.deepcopy(model.state_dict()), model(x)
    assert replan(model, Recipe(Weights(4, learned=True), overrides={"head": None})) == []
    pin_scales(model, halved_scales(model))
    assert (version(first), version(model.state_dict())) == (1, 2)
    other.load_state_dict(model.state_dict())
    assert_same((other(x), other.state_dict()), (model(x), model.state_dict()))
    assert "head:linear" in qatsync.summary(other).left_in_float
    assert step(other.train(), x) == step(model.train(), x)
    model.load_state_dict(first)
    assert_same((model.eval()(x), model.state_dict()), (first_output, first))


def test_float_weights_do_not_get_the_pinned_scales_of_others():
    model = qatsync.prepare(_linear(), torch.randn(4, 32))
    pin_scales(model, halved_scales(model))
    with pytest.warns(UserWarning, match="has no ranges"):
        model.load_state_dict(_linear().state_dict())
    assert version(model.state_dict()) == 1


def test_a_plan_for_another_target_is_refused():
    model, x = qatsync.prepare(_linear(), x := torch.randn(4, 32)), x
    pin_scales(model, halved_scales(model))
    with pytest.raises(ValueError, match=r"carries a plan.*'onnxruntime'"):
        qatsync.prepare(_linear(), x, target="tensorrt").load_state_dict(model.state_dict())


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize("name", ["mobilenet_v2", "vit", "encoder_layer"])
def test_capture_needs_no_values(name, target):
    plans = []
    for device in ("cpu", "meta"):
        model, example = KINDS[name].build().to(device), KINDS[name].example()[0].to(device)
        plans.append(make_plan(capture(model, example), RECIPES["w4a4"], TARGETS[target]))
    real, meta = plans
    assert (meta.ops, meta.modules, meta.layers) == (real.ops, real.modules, real.layers)


def embedder(**options):
    table = nn.Embedding(20, 32, **options)
    return nn.Sequential(table, nn.Linear(32, 4)), torch.randint(20, (3, 5))


@pytest.mark.parametrize("spec", [Weights(), Weights(4, "group"), Weights(4, learned=True)])
def test_embeddings_are_quantized_when_asked(spec):
    model, ids = embedder(padding_idx=0)
    calibrated(model, ids, recipe=Recipe(embeddings=spec))
    table, _ = assert_yields_what_forward_uses(model, ids)
    assert (table.name, table.format.number.bits) == ("0.weight", spec.bits)
    assert_same(model[0](ids), table.dequantize()[ids])
    assert 0 < relative_error(model[0](ids), model[0].weight[ids]) < 0.15
    assert not qatsync.summary(model).left_in_float
    step(model.train(), torch.tensor([[0, 1]]))
    assert model[0].weight.grad.any(dim=1).tolist() == [False, True] + [False] * 18


@pytest.mark.parametrize(
    ("options", "recipe", "reason"),
    [
        ({}, Recipe(), "has no embeddings="),
        ({"sparse": True}, Recipe(embeddings=Weights()), "sparse"),
        ({"max_norm": 100.0}, Recipe(embeddings=Weights()), "max_norm"),
    ],
)
def test_other_embeddings_stay_in_float_and_say_why(options, recipe, reason):
    model, ids = embedder(**options)
    with notices() as messages:
        actual = calibrated(model, ids, recipe=recipe)[0](ids)
    assert not messages
    assert_same(actual, model[0].weight[ids])
    (given,) = qatsync.summary(model).left_in_float.values()
    assert reason in given


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_fp8_layer_is_torchs_own_casts(dynamic):
    def cast(x, largest):
        scale = largest / 448
        return (x / scale).to(torch.float8_e4m3fn).float() * scale

    activations = qatsync.Activations(dynamic=dynamic, format="fp8_e4m3")
    layer, x = _linear().eval(), torch.randn(16, 32)
    calibrated(layer, x, recipe=Recipe(Weights(format="fp8_e4m3"), activations))
    weight = cast(layer.weight, layer.weight.abs().amax(1, keepdim=True))
    rounded = cast(x, x.abs().amax(1, keepdim=True) if dynamic else x.abs().max())
    assert_same(layer(x), F.linear(rounded, weight, layer.bias))
    assert 0.01 < relative_error(layer(x), in_float(layer, x)) < 0.06
