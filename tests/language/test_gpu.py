from contextlib import nullcontext

import pytest
import torch
from torch import nn

import qatsync
from qatsync import Recipe, Weights
from tests.language.helpers import IDS, error, tiny
from tests.language.test_experts import IMPLEMENTATIONS, MIXTURES, with_rounded_weights
from tests.language.test_lora import adapted, codes

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:qatsync")]
CASES = [
    *[(recipe, "vllm") for recipe in ("w4a16", "w8a8", "fp8", "nvfp4", "mxfp4")],
    (Recipe(Weights(3, "group", learned=True), None), "vllm"),
    *[(recipe, target) for recipe in ("w4a16", "w8a8") for target in ("llama.cpp", "onnxruntime")],
]


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS.cuda()).logits


def train(model):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2)
    for _ in range(2):
        with torch.autocast("cuda", torch.bfloat16):
            model.train()(input_ids=IDS.cuda(), labels=IDS.cuda()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def prepared(model, recipe, target):
    return qatsync.prepare(model.cuda(), {"input_ids": IDS.cuda()}, recipe, target=target)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("recipe", "target"), CASES)
def test_a_gpu_trains_the_codes_that_a_cpu_exports(recipe, target, dtype):
    model = train(prepared(tiny(dtype=dtype), recipe, target))
    found, on_gpu = logits(model), codes(model)
    if model._qatsync.plan.recipe.activations is None:
        plain = tiny(dtype=dtype).cuda()
        plain.load_state_dict(model.state_dict(), strict=False)
        assert torch.equal(logits(with_rounded_weights(plain, model)), found)
    torch.testing.assert_close(codes(model.cpu()), on_gpu, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(("recipe", "target"), CASES)
def test_lora_merges_exactly(recipe, target):
    model = prepared(tiny(dtype=torch.bfloat16), recipe, target)
    before = logits(model)
    trained = logits(train(model := adapted(model, None, lora_dropout=0.1)))
    assert error(trained, before) > 0.02
    assert torch.equal(logits(model.merge_and_unload()), trained)


def test_a_convolutions_adapter_trains():
    x = torch.randn(4, 3, 8, 8, device="cuda")
    plain = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1))
    model = adapted(plain.cuda(), "int8", example=x, target_modules=["0", "3"]).train()
    model(x).square().sum().backward()
    assert all(plain[index].lora_B.default.weight.grad.any() for index in (0, 3))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("recipe", ["w4a16", "mxfp4", "fp8"])
def test_experts_are_rounded(recipe, implementation):
    settings = MIXTURES["mixtral"] | {"experts_implementation": implementation}
    model, plain = (tiny("mixtral", torch.bfloat16, **settings).cuda() for _ in range(2))
    with pytest.warns(match="inputs of experts in float") if recipe == "fp8" else nullcontext():
        prepared(model, recipe, "vllm")
    plain.load_state_dict(train(model).state_dict(), strict=False)
    off = error(logits(with_rounded_weights(plain, model)), logits(model))
    assert 0 < off < 0.2 if recipe == "fp8" else off == 0
