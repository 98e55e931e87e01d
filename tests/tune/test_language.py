import copy

import peft
import pytest
import torch
import transformers
from torch import nn

import qatsync
from qatsync.algorithms.output_error import output_error
from qatsync.algorithms.tuning import curvature
from qatsync.algorithms.tuning.views import View
from tests.export.helpers import Net
from tests.language.helpers import EXAMPLE, VOCABULARY, error, logits, tiny
from tests.tune.helpers import assert_same_state, codes, with_outliers


def text(count):
    """Of a dozen different tokens, since a layer's inputs are far from white in real text too."""
    return 3 + 7 * torch.randint(12, (count, 16))


def _with_outliers(**settings):
    model = tiny(**settings)
    block = model.model.layers[0]
    with_outliers(block.mlp.up_proj, [block.mlp.down_proj], 30.0)
    return model


def _tuned(plain, recipe, target):
    model = qatsync.prepare(copy.deepcopy(plain), EXAMPLE, recipe, target=target)
    before = copy.deepcopy(model)
    batches = [{"input_ids": ids} for ids in text(40).split(8)]
    return model, before, qatsync.tune(model, batches, progress=False)


@pytest.mark.parametrize(
    ("recipe", "target"),
    [("w4a16", "llama.cpp"), ("w8a8", "vllm"), ("nvfp4", "vllm"), ("mxfp4", "vllm")],
)
def test_each_format_is_tuned_through_its_own_scales(recipe, target):
    plain, test = _with_outliers(tie_word_embeddings=True), text(8)
    model, before, _ = _tuned(plain, recipe, target)
    exact = logits(plain, test)
    assert error(logits(model, test), exact) < 0.6 * error(logits(before, test), exact)
    assert torch.equal(model.lm_head.weight, plain.lm_head.weight)
    for weight in qatsync.quantized_weights(model):
        assert weight.input_factors is None
        assert torch.equal(weight.format.representable(weight.scales), weight.scales)


@pytest.mark.filterwarnings("ignore:qatsync.*no tokenizer")
def test_the_file_has_the_tuned_model(tmp_path):
    model, _, _ = _tuned(_with_outliers(), "w4a16", "vllm")
    qatsync.export(model, EXAMPLE, tmp_path / "model")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert error(logits(loaded), logits(model)) < 1e-5


def test_an_adapter_is_rounded_with_its_layer_and_trains_on():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    plain, test = peft.get_peft_model(_with_outliers(), config).eval(), text(8)
    model, before, _ = _tuned(plain, "int4-weight-only", "onnxruntime")
    exact, tuned = logits(plain, test), logits(model, test)
    assert error(tuned, exact) < 0.6 * error(logits(before, test), exact)
    trained = model.train()(input_ids=test).logits
    assert error(trained, tuned) < 1e-4
    before.load_state_dict(model.state_dict())
    assert_same_state(codes(before), codes(model))


def _with_lora(model):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.filterwarnings("error:qatsync.*gradients")
@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny(dtype=torch.bfloat16, vocab_size=4096, tie_word_embeddings=True),
        lambda: _with_lora(tiny(vocab_size=4096)),
        lambda: tiny("gpt2", vocab_size=4096),
    ],
    ids=["bfloat16", "lora", "gpt2"],
)
def test_gradients_reach_each_kind_of_layer_and_do_no_harm(make, monkeypatch):
    """Random weights leave them little to gain."""
    plain, recipe = make(), qatsync.Recipe(qatsync.Weights(3, "group", 32), None)
    tokens = torch.randint(4096, (72, 32))

    def divergence():
        model = qatsync.prepare(copy.deepcopy(plain), EXAMPLE, recipe)
        batches = [{"input_ids": ids} for ids in tokens[8:].split(8)]
        qatsync.tune(model, batches, size_budget=0, progress=False)
        return qatsync.distillation_loss(logits(model, tokens[:8]), logits(plain, tokens[:8]))

    guided = divergence()
    monkeypatch.setattr(curvature, "_gains", lambda layer: False)
    unguided = divergence()
    assert guided != unguided
    assert guided < 1.05 * unguided


@pytest.mark.filterwarnings("error:qatsync.*gradients")
def test_a_frozen_model_that_returns_its_embeddings_gives_gradients():
    model = qatsync.prepare(tiny(vocab_size=4096).requires_grad_(False), EXAMPLE, "w4a16")
    batches = [{"input_ids": ids, "output_hidden_states": True} for ids in text(40).split(8)]
    result = qatsync.tune(model, batches, progress=False)
    assert result.error < 0.6 * result.calibrated_error


def test_dead_channels_of_a_hidden_state_do_not_outweigh_the_logits():
    exact = {"logits": torch.randn(4, 16, 4096), "hidden": torch.randn(4, 16, 64)}
    exact["hidden"][..., :3] *= 0.01
    other = exact | {"hidden": exact["hidden"] + 0.005 * torch.randn(4, 16, 64)}

    def largest_error(vocabularies):
        view = View(exact, vocabularies)
        return output_error([view(other)], [view(exact)]).size

    assert largest_error({4096: 64}) < 0.01 < 0.3 < largest_error({})


@pytest.mark.parametrize("length", [16, 32])  # 32 is also the hidden width
def test_the_small_output_of_a_second_head_counts_beside_the_logits(length):
    def forward(net, ids):
        hidden = net.body(net.table(ids)).relu()
        return net.head(hidden), net.side(hidden.mT)

    layers = {"table": nn.Embedding(4096, 32), "body": nn.Linear(32, 32)}
    plain = Net(forward, **layers, head=nn.Linear(32, 4096), side=nn.Conv1d(32, 2, 1)).eval()
    plain.side.weight.data[0] *= 1000
    *batches, unseen = torch.randint(4096, (44, length)).split(4)
    model = qatsync.prepare(copy.deepcopy(plain), unseen)
    qatsync.tune(model, batches, float_if_faster=False, progress=False)
    score, exact = (each(unseen)[1][:, 1] for each in (model, plain))
    assert (score - exact).norm() < 0.05 * exact.norm()


def test_a_language_models_error_is_its_kl_divergence():
    exact = 8 * torch.randn(2, 5, 10 * VOCABULARY).double()
    other = exact + 0.01 * torch.randn_like(exact) + 5
    view = View({"": exact}, {exact.shape[-1]: 64})
    squared = (view({"": other})[""] - view({"": exact})[""]).square().sum().item()
    divergence = qatsync.distillation_loss(other, exact).item()
    assert squared / 10 == pytest.approx(2 * divergence, rel=0.03)
