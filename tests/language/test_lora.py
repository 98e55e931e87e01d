import copy
import pickle
from itertools import product
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn

import qatsync
from qatsync import Recipe, Weights
from qatsync.runtime.replanning import pin_scales
from tests.language.helpers import (
    EXAMPLE,
    IDS,
    byte_level_tokenizer,
    error,
    logits,
    prepared,
    run_gguf,
    tiny,
    train,
)

pytestmark = pytest.mark.filterwarnings("error:qatsync")
ORDERS = ["prepare first", "peft first"]
LEARNED = Recipe(Weights(3, "group", learned=True), None)


def adapted(model, recipe="w4a16", target="onnxruntime", order=ORDERS[0], example=EXAMPLE, **lora):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | lora)
    if recipe and order == "prepare first":
        qatsync.prepare(model, example, recipe, target=target)
    torch.manual_seed(1)
    model = peft.get_peft_model(model, config)
    if recipe and order == "peft first":
        assert qatsync.prepare(model, example, recipe, target=target) is model
    return model


def codes(model):
    weights = qatsync.quantized_weights(model)
    return {w.name.removeprefix("base_model.model."): w.dequantize() for w in weights}


def assert_merging_changes_nothing(model):
    before = logits(model)
    expected, weights = logits(train(model)), codes(model)
    assert error(expected, before) > 0.02
    summary = qatsync.summary(model)
    merged = model.merge_and_unload()
    assert torch.equal(logits(merged), expected)
    torch.testing.assert_close(codes(merged), weights, rtol=0, atol=0)
    assert qatsync.summary(merged) == summary
    return merged


@pytest.mark.parametrize(
    ("recipe", "order"),
    [*product(["int4-weight-only", "int8"], ORDERS), ("w8a8", ORDERS[0]), (LEARNED, ORDERS[1])],
)
def test_the_merged_model_is_the_trained_one(recipe, order):
    merged = assert_merging_changes_nothing(adapted(tiny(), recipe, order=order))
    fresh = prepared(recipe, "onnxruntime")
    fresh.load_state_dict(merged.state_dict())
    assert torch.equal(logits(fresh), logits(merged))


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        ("llama", torch.bfloat16, {"use_rslora": True, "lora_dropout": 0.3}),
        ("llama", torch.bfloat16, {"use_dora": True}),
        ("llama", torch.float32, {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
        ("gpt2", torch.float32, {"fan_in_fan_out": True}),
        ("falcon", torch.float32, {}),  # its layers multiply by weight.T
    ],
)
def test_options_and_other_layers_merge_exactly(kind, dtype, options):
    assert_merging_changes_nothing(adapted(tiny(kind, dtype), **options))


def test_an_adapted_embedding_and_head_merge_exactly():
    layers = ["embed_tokens", "lm_head"]
    model = adapted(tiny(dtype=torch.bfloat16), target="llama.cpp", target_modules=layers)
    assert_merging_changes_nothing(model)


@pytest.mark.parametrize("layer", ["embed_tokens", "lm_head"])
@pytest.mark.filterwarnings("ignore:.*tie")
def test_merging_into_a_tied_weight_leaves_its_twin_alone(layer):
    model = adapted(tiny(tie_word_embeddings=True), target="llama.cpp", target_modules=[layer])
    assert_merging_changes_nothing(model)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("layer", ["embed_tokens", "lm_head"])
@pytest.mark.filterwarnings("ignore:.*tie")
def test_the_folder_says_that_a_saved_module_is_no_longer_tied(layer, order, tmp_path):
    model = tiny(tie_word_embeddings=True)
    model = adapted(model, target="vllm", order=order, modules_to_save=[layer])
    folder = qatsync.export(train(model), EXAMPLE, tmp_path / "m", tokenizer=byte_level_tokenizer())
    assert transformers.AutoConfig.from_pretrained(folder).tie_word_embeddings is False


def _gradients(model):
    torch.manual_seed(2)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.1)
    loss = model.train()(input_ids=IDS, labels=IDS).loss
    loss.backward()
    return loss, {name: p.grad for name, p in model.named_parameters() if "lora_" in name}


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_gradients_are_those_of_the_rounded_sum(kind, monkeypatch):
    def run():
        return _gradients(adapted(tiny(kind), "w8a8", fan_in_fan_out=kind == "gpt2"))

    loss, found = run()
    monkeypatch.setattr("qatsync.runtime.frozen_linear.takes", lambda *_: False)
    expected_loss, expected = run()
    assert torch.equal(loss, expected_loss)
    torch.testing.assert_close(found, expected)


def test_without_rounding_dropout_is_that_of_float_lora(monkeypatch):
    monkeypatch.setattr("qatsync.backends.dispatch.layer_parameters", lambda w, b, *_: (w, b))
    found = _gradients(adapted(tiny(), lora_dropout=0.5))
    torch.testing.assert_close(found, _gradients(adapted(tiny(), None, lora_dropout=0.5)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_autocast_change_no_gradient(reentrant):
    found = []
    for checkpointing in False, True:
        model = adapted(tiny(), lora_dropout=0.2)
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with torch.autocast("cpu"):
            found.append(_gradients(model))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def _kept_for_backward(model):
    held, own = {}, {p.untyped_storage().data_ptr() for p in model.parameters()}

    def pack(tensor):
        held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = model.train()(input_ids=IDS, labels=IDS).loss
    return sum(size for address, size in held.items() if address not in own), loss


@pytest.mark.parametrize("layers", ["all-linear", ["q_proj"]])
def test_backward_keeps_no_rounded_weight(layers):
    found, _ = _kept_for_backward(adapted(tiny(), target_modules=layers))
    assert found <= _kept_for_backward(adapted(tiny(), None, target_modules=layers))[0]


@pytest.mark.parametrize("order", ORDERS)
def test_the_float_teacher_needs_no_copy(order):
    model = train(adapted(tiny(), order=order, modules_to_save=["lm_head"]))
    with model.disable_adapter():
        assert torch.equal(logits(model), logits(prepared("w4a16", "onnxruntime")))
        with qatsync.disabled(model):
            assert torch.equal(logits(model), logits(tiny()))


def test_adapters_can_be_added_switched_and_merged_in_place():
    model = train(adapted(tiny()))
    first = logits(model)
    model.add_adapter("other", peft.LoraConfig(target_modules=["q_proj", "lm_head"]))
    model.base_model.set_adapter(["default", "other"])
    both = logits(train(model))
    assert torch.equal(logits(copy.deepcopy(model)), both)
    model.merge_adapter()
    assert torch.equal(logits(model), both)
    assert error(both, first) > 0.02
    with pytest.raises(ValueError, match="adapter_names"):
        model.unmerge_adapter() or model(IDS, adapter_names=["default", "other"])


def test_an_adapted_model_compiles_whole_and_pickles():
    plain, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)), torch.randn(4, 32)
    options = {"target_modules": ["0", "2"], "init_lora_weights": False}
    model = adapted(plain, "w8a8", order="peft first", example=x, **options).train()
    up = plain[0].lora_B.default.weight
    outputs = model(x), torch.compile(plain, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), up)) for y in outputs])
    assert torch.equal(pickle.loads(pickle.dumps(model.merge_and_unload()))(x), outputs[0])


def test_loading_an_adapter_keeps_pinned_scales():
    def pinned():
        model = prepared("w4a16", "vllm")
        scales = [0.8 * weight.scales for weight in qatsync.quantized_weights(model)]
        names = [site.name for site in model._qatsync.plan.weights]
        pin_scales(model, dict(zip(names, scales, strict=True)))
        return adapted(model, None)

    model, again = train(pinned()), pinned()
    peft.set_peft_model_state_dict(again, peft.get_peft_model_state_dict(model))
    assert torch.equal(logits(again), logits(model))


def test_refresh_and_unprepare_see_through_adapters():
    model = train(adapted(tiny(), "int8"))
    expected = logits(model)
    assert qatsync.refresh(model, EXAMPLE) == []
    assert torch.equal(logits(model), expected)
    with qatsync.disabled(model):
        expected = logits(model)
    assert torch.equal(logits(qatsync.unprepare(model)), expected)
    assert not [key for m in model.modules() for key in vars(m) if "qatsync" in key]


def test_a_convolution_keeps_its_fold_and_ships_as_onnx(tmp_path):
    x = torch.randn(4, 3, 8, 8)
    plain = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1))
    model = adapted(plain, "int8", example=x, target_modules=["0", "3"], init_lora_weights=False)
    with qatsync.calibrate(model):
        model.eval()(x)
    expected = model.eval()(x)
    shipped = qatsync.load(qatsync.export(model, x, tmp_path / "model.onnx"))(x)
    assert error(shipped, expected) < 0.005
    assert torch.equal(model.merge_and_unload()(x), expected)


@pytest.mark.parametrize("layers", ["all-linear", ["q_proj", "lm_head"]])
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_export_takes_the_model_unmerged(layers, tmp_path):
    model = adapted(tiny(tie_word_embeddings=True), target="vllm", target_modules=layers)
    path = qatsync.export(train(model), EXAMPLE, tmp_path / "a", tokenizer=byte_level_tokenizer())
    # A layer in float adds its adapter's output, and not its weight, which differs by a last bit.
    assert (
        error(logits(transformers.AutoModelForCausalLM.from_pretrained(path)), logits(model)) < 1e-6
    )


def test_gguf_is_the_same_merged_or_not(tmp_path):
    model, tokenizer = train(adapted(tiny(), target="llama.cpp")), byte_level_tokenizer()
    path = qatsync.export(model, EXAMPLE, tmp_path / "a.gguf", tokenizer=tokenizer)
    tokens, scores = run_gguf(path)
    assert error(scores, logits(model, torch.tensor([tokens]))[0, -1]) < 0.03
    merged = qatsync.export(
        model.merge_and_unload(), EXAMPLE, tmp_path / "b.gguf", tokenizer=tokenizer
    )
    assert merged.read_bytes() == path.read_bytes()


OTHER_ADAPTERS = pytest.mark.parametrize(
    ("config", "name"),
    [
        (peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "ia3"),
        (peft.LoHaConfig(target_modules=["k_proj"]), "loha"),
        (peft.LoraConfig(target_modules=["k_proj"], lora_bias=True), "lora_bias"),
        (peft.LoraConfig(target_modules=["embed_tokens"], use_dora=True), "DoraEmbedding"),
    ],
)


@OTHER_ADAPTERS
def test_files_without_a_graph_refuse_other_adapters_by_name(config, name):
    model = peft.get_peft_model(tiny(attention_bias=True), copy.deepcopy(config))
    keys = list(model.state_dict())
    with pytest.raises(ValueError, match=name):
        qatsync.prepare(model, EXAMPLE, "w4a16", target="llama.cpp")
    assert list(model.state_dict()) == keys
    with pytest.raises(ValueError, match=name):
        peft.get_peft_model(prepared("w4a16", "vllm", attention_bias=True), copy.deepcopy(config))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.filterwarnings("ignore:qatsync.*(was not met|in float|removed or replaced)")
def test_other_adapters_ship_unmerged_in_a_graph(order, tmp_path):
    plain, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)), torch.randn(16, 8)
    options = {"target_modules": ["0"], "feedforward_modules": [], "init_ia3_weights": False}
    if order == "prepare first":
        qatsync.prepare(plain, x)
    model = peft.get_peft_model(plain, peft.IA3Config(**options))
    if order == "peft first":
        qatsync.prepare(model, x)
        assert "qatsync_ranges" in model.state_dict()  # where 0.1.0 has them
    with qatsync.calibrate(model):
        model.eval()(x)
    assert len(codes(model)) == 2
    assert error(qatsync.load(qatsync.export(model, x, tmp_path / "a.onnx"))(x), model(x)) < 0.005
    with pytest.warns(UserWarning, match=r"ia3.*trained beside the rounded weight"):
        model.merge_and_unload()


def test_lora_on_torchs_attention_still_merges():
    plain, x = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), torch.randn(3, 2, 8)
    model = adapted(plain, "int8", example=x, target_modules=["self_attn"], init_lora_weights=False)
    with pytest.warns(UserWarning, match="not met by prepare"):
        expected = model(x)
    with pytest.warns(UserWarning, match="MultiheadAttention was trained beside"):
        merged = model.merge_and_unload()
    torch.testing.assert_close(merged(x), expected)


def test_learned_prompts_are_not_left_out_in_silence(tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(prepared("w4a16", "vllm"), config)
    with pytest.raises(ValueError, match="learned prompts"):
        qatsync.export(model, EXAMPLE, tmp_path / "model")


def test_a_state_dict_from_when_adapters_had_sites_loads():
    stored = torch.load(Path(__file__).parents[1] / "fixtures/state-v1-peft.pth")
    plain, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)), torch.randn(2, 4)
    model = adapted(plain, "w4a8", order="peft first", example=x, target_modules=["0", "2"])
    model.load_state_dict(stored["state"])
    old = stored["ranges"]
    assert list(qatsync.ranges(model).values()) == [old[k] for k in old if "lora" not in k]
    assert torch.equal(
        plain[2].lora_B.default.weight, stored["state"]["base_model.model.2.lora_B.default.weight"]
    )
    assert (plain.qatsync_clips < 1).any()
