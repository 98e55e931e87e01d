"""A model that is prepared on the meta device ends as one that was prepared with its weights."""

import pytest
import torch
from torch import nn

import qatsync
from tests.models import KINDS, Residual, logits

pytestmark = pytest.mark.filterwarnings("error:qatsync")
QUICK = "mobilenet_v2", "gpt2", "lstm", "encoder_layer"


def _layout(model):
    plan = model._qatsync.plan
    sites = [(site.name, site.format, site.limits) for site in plan.sites]
    return sites, [(site.name, site.shape, site.format) for site in plan.weights], plan.layers


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in KINDS]
)
def test_the_plan_is_that_of_the_real_model(name):
    build, example = KINDS[name].build, KINDS[name].example()
    with torch.device("meta"):
        hollow = build()
    real, hollow = (qatsync.prepare(model, example) for model in (build(), hollow))
    assert _layout(hollow) == _layout(real)
    assert all(tensor.is_meta for tensor in hollow.parameters())


def _from_meta(x, recipe):
    with torch.device("meta"):
        return qatsync.prepare(Residual(), x.to("meta"), recipe)


@pytest.mark.parametrize("recipe", ["int8", "w4a4"])
@pytest.mark.parametrize("way", ["to_empty", "assign", "there and back"])
def test_a_prepared_checkpoint_loads(recipe, way):
    x = torch.randn(4, 3, 6, 6)
    real = qatsync.prepare(Residual(), x, recipe)
    with qatsync.calibrate(real):
        real(x)
    if way == "there and back":
        model = qatsync.prepare(Residual(), x, recipe).to("meta")
    else:
        model = _from_meta(x, recipe)
    if way != "assign":
        model.to_empty(device="cpu")
    model.load_state_dict(
        {k: v.clone() for k, v in real.state_dict().items()}, assign=way == "assign"
    )
    for each in real, model:
        logits(each(x)).sum().backward()
        torch.optim.SGD(each.parameters(), 0.01).step()
    torch.testing.assert_close(model.state_dict(), real.state_dict(), rtol=0, atol=0)


def test_weights_that_are_initialised_after_to_empty_start_without_ranges():
    x = torch.randn(4, 3, 6, 6)
    model = _from_meta(x, "w4a4").to_empty(device="cpu")
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear | nn.BatchNorm2d):
            module.reset_parameters()
    assert set(qatsync.ranges(model).values()) == {(0, 0)}
    assert (model.qatsync_clips == 1).all()
    model(x).sum().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert all(high > low for low, high in qatsync.ranges(model).values())


def test_reading_weights_that_were_never_loaded_says_so():
    model = _from_meta(torch.randn(4, 3, 6, 6), "int8")
    with pytest.raises(ValueError, match="is on the meta device; load the model's weights"):
        next(qatsync.quantized_weights(model))
