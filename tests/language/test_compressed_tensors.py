import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import qatsync
from qatsync import Activations, Recipe, Weights
from qatsync.exporters import compressed_tensors
from tests.language.helpers import (
    EXAMPLE,
    IDS,
    TEXT,
    byte_level_tokenizer,
    error,
    logits,
    prepared,
    tiny,
    tiny_config,
    train,
)

RECIPES = {
    **{name: name for name in ("w4a16", "w8a8", "fp8", "nvfp4", "mxfp4")},
    "2 bits": Recipe(Weights(2, "group", learned=True), None),
    "3 bits": Recipe(Weights(3, "group"), None),
    "w8a16": Recipe(Weights(8), None),
    "fp8 weights": Recipe(Weights(format="fp8_e4m3"), None),
    "mixed": Recipe(
        Weights(4, "group"), None, overrides={"*.mlp": "w8a8", "*.o_proj": None, "lm_head": "w4a16"}
    ),
}


def exported(model, folder):
    return qatsync.export(model, EXAMPLE, folder / "model", tokenizer=byte_level_tokenizer())


def loaded(path, auto=transformers.AutoModelForCausalLM, **options):
    model, info = auto.from_pretrained(path, output_loading_info=True, **options)
    assert not any(info.values()), info
    return model


def config_of(path):
    return json.loads((path / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("name", RECIPES)
def test_transformers_gives_the_trained_logits(name, tmp_path):
    # compressed-tensors decodes FP4 to bfloat16, whatever the model's dtype.
    dtype = torch.bfloat16 if "fp4" in name else torch.float32
    model = train(prepared(RECIPES[name], "vllm", dtype=dtype))
    expected = logits(model)
    assert torch.equal(logits(loaded(exported(model, tmp_path))), expected)
    with qatsync.disabled(model):
        assert error(logits(model), expected) > 0.002


def test_fp4_from_a_float32_model_runs_as_it_is_loaded(tmp_path):
    model = prepared("mxfp4", "vllm")
    assert error(logits(loaded(exported(model, tmp_path))), logits(model)) < 0.02


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scales_survive_either_half_precision(dtype, tmp_path):
    model = prepared("w4a16", "vllm", dtype=dtype, tie_word_embeddings=True)
    path = exported(model, tmp_path)
    assert torch.equal(logits(loaded(path)), logits(model))
    stored = load_file(path / "model.safetensors")
    assert "lm_head.weight" not in stored
    for weight in qatsync.quantized_weights(model):
        scales = stored[f"{weight.name}_scale"]
        assert scales.dtype == dtype
        assert (scales > 0).all()
        assert torch.equal(scales.half().bfloat16().float(), weight.scales)


@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text", "phi3", "gpt_neox", "opt"])
def test_other_decoders_load(kind, tmp_path):
    model = prepared("w4a16", "vllm", kind, pad_token_id=0)
    assert torch.equal(logits(loaded(exported(model, tmp_path))), logits(model))
    assert qatsync.summary(model).quantized_share > 0.4


@pytest.mark.parametrize("recipe", ["w4a16", "w8a8"])
def test_layers_that_multiply_by_their_transposed_weight_load(recipe, tmp_path):
    model = train(prepared(recipe, "vllm", "falcon"))
    assert torch.equal(logits(loaded(exported(model, tmp_path))), logits(model))
    weights = list(qatsync.quantized_weights(model))
    assert len(weights) == 4
    for weight in weights:  # also the square one, whose shape would not show a mistake
        assert error(weight.dequantize(), model.get_parameter(weight.name)) < 0.15


@pytest.mark.parametrize("name", ["w4a16", "2 bits", "w8a16", "fp8 weights"])
def test_gpt2_loads_in_transformers_and_says_that_vllm_cannot(name, tmp_path):
    with pytest.warns(UserWarning, match="not in vLLM"):
        model = train(prepared(RECIPES[name], "vllm", "gpt2"))
    with pytest.warns(UserWarning, match="not in vLLM"):
        path = exported(model, tmp_path)
    assert torch.equal(logits(loaded(path)), logits(model))
    scales = next(qatsync.quantized_weights(model)).scales
    assert scales.shape[1] == 3 * 64  # one for each output


@pytest.mark.parametrize(
    ("kind", "recipe", "message"),
    [
        ("gpt2", "w8a8", "c_attn with this recipe"),
        ("gpt2", "mxfp4", "c_attn with this recipe"),
        (
            "falcon",
            Recipe(Weights(4), None, overrides={"*.mlp": "w8a8"}),
            "one format for all quantized layers",
        ),
    ],
)
def test_prepare_refuses_what_transformers_cannot_load(kind, recipe, message):
    with pytest.raises(ValueError, match=message):
        prepared(recipe, "vllm", kind)


def test_an_encoder_with_a_decoder_generates_at_once(tmp_path):
    sizes = {"vocab_size": 448, "d_model": 64, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    auto = transformers.AutoModelForSeq2SeqLM
    model = auto.from_config(transformers.T5Config(decoder_start_token_id=0, **sizes)).eval()
    qatsync.prepare(model, EXAMPLE | {"decoder_input_ids": IDS}, "w4a16", target="vllm")
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    found = loaded(exported(model, tmp_path), auto).generate(IDS, **options).logits
    torch.testing.assert_close(found, model.generate(IDS, **options).logits)
    with pytest.warns(UserWarning, match="call the model once before generate"):
        qatsync.prepare(qatsync.unprepare(model), (IDS, None, IDS), "w8a8", target="vllm")


@pytest.mark.parametrize("target", ["vllm", "llama.cpp"])
def test_a_model_that_is_not_what_its_config_says_is_refused(target, tmp_path):
    model = tiny(num_hidden_layers=2)
    del model.model.layers[1]
    with pytest.raises(ValueError, match=r"layers\.1\..* is missing in the model"):
        qatsync.prepare(model, EXAMPLE, "w4a16", target=target)
    model.config.num_hidden_layers = 1
    qatsync.prepare(model, EXAMPLE, "w4a16", target=target).config.intermediate_size = 32
    with pytest.raises(ValueError, match=r"gate_proj.weight is \(128, 64\) in the model"):
        exported(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_weights_that_only_the_user_tied_are_both_written(tmp_path):
    model = tiny()
    model.model.norm.weight = model.model.layers[0].input_layernorm.weight
    qatsync.prepare(model, EXAMPLE, "w4a16", target="vllm")
    assert torch.equal(logits(loaded(exported(model, tmp_path))), logits(model))


_OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class LoudConfig(LlamaConfig):
    model_type = "loud"

class Loud(LlamaForCausalLM):
    config_class = LoudConfig

    def forward(self, input_ids):
        output = super().forward(input_ids)
        output.logits = 2 * output.logits
        return output
"""


def test_a_model_with_its_own_code_takes_it_along(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    monkeypatch.syspath_prepend(tmp_path / "hf")
    source, auto = tmp_path / "float", transformers.AutoModelForCausalLM
    tiny().save_pretrained(source)
    (source / "loud.py").write_text(_OWN_CODE)
    classes = {"AutoConfig": "loud.LoudConfig", "AutoModelForCausalLM": "loud.Loud"}
    config = json.loads((source / "config.json").read_text())
    config |= {"model_type": "loud", "auto_map": classes}
    (source / "config.json").write_text(json.dumps(config))
    model = auto.from_pretrained(source, trust_remote_code=True)
    path = exported(qatsync.prepare(model, EXAMPLE, "w4a16", target="vllm"), tmp_path)
    assert torch.equal(logits(loaded(path, trust_remote_code=True)), logits(model))


class Quiet(transformers.LlamaForCausalLM):
    def forward(self, input_ids):
        output = super().forward(input_ids)
        output.logits = output.logits / 2
        return output


@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        ("Emu3ForCausalLM", "emu3_text_model", {}),
        ("MllamaForCausalLM", "mllama_text_model", {"cross_attention_layers": []}),
        ("MistralForCausalLM", "mistral", {"layer_types": ["full_attention"]}),  # as Ministral
        ("Quiet", "llama", {}),
    ],
)
def test_a_folder_that_no_auto_class_loads_names_the_class_that_does(
    name, kind, settings, tmp_path
):
    cls = Quiet if name == "Quiet" else getattr(transformers, name)
    model = cls(tiny_config(kind, pad_token_id=0, **settings)).eval()
    with pytest.warns(UserWarning, match=f"with {name}.from_pretrained"):
        qatsync.prepare(model, EXAMPLE, "w4a16", target="vllm")
    with pytest.warns(UserWarning, match=f"with {name}.from_pretrained"):
        path = exported(model, tmp_path)
    assert torch.equal(logits(loaded(path, cls)), logits(model))


def test_a_classifier_keeps_its_head_in_float(tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_config(tiny("bert", is_decoder=True).config)
    qatsync.prepare(model, EXAMPLE, "w8a8", target="vllm")
    assert "head" in qatsync.summary(model).left_in_float["classifier:linear"]
    assert torch.equal(logits(loaded(exported(model, tmp_path), auto)), logits(model))


@pytest.mark.parametrize(("width", "size"), [(128, 128), (192, 64), (96, 32)])
def test_w4a16_takes_the_largest_groups_that_fit(width, size, tmp_path):
    model = prepared("w4a16", "vllm", hidden_size=128, head_dim=32, intermediate_size=width)
    config = config_of(exported(model, tmp_path))
    (group,) = config["config_groups"].values()
    assert (group["targets"], group["weights"]["group_size"]) == (["Linear"], size)
    assert config["ignore"] == ["lm_head"]


def test_a_layer_that_fits_no_group_stays_in_float_and_says_so(tmp_path):
    model = prepared("w4a16", "vllm", intermediate_size=48)
    assert (
        "48 inputs" in qatsync.summary(model).left_in_float["model.layers.0.mlp.down_proj:linear"]
    )
    assert torch.equal(logits(loaded(exported(model, tmp_path))), logits(model))


def test_fused_layers_share_nvfp4s_tensor_scale(tmp_path):
    model = prepared("nvfp4", "vllm")
    model.model.layers[0].self_attn.k_proj.weight.data *= 20
    stored = load_file(exported(model, tmp_path) / "model.safetensors")
    shared = [value.item() for key, value in stored.items() if key.endswith("global_scale")]
    assert shared == shared[:1] * 7


def _overriding(**overrides):
    return Recipe(Weights(4, "group"), None, overrides=overrides)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("int8", "only as 'w8a8' and 'fp8'"),
        (Recipe(Weights(4, "group"), Activations(dynamic=True)), "only as 'w8a8' and 'fp8'"),
        (Recipe(Weights(per="tensor"), None), "per='channel'"),
        (Recipe(Weights(4, "group", 16), None), "groups of 128 or 64 or 32"),
        (Recipe(Weights(4, "group", 128), None), "64 inputs are no multiple of 128"),
        (Recipe(Weights(4, format="nvfp4"), None), "groups of 16"),
        (Recipe(Weights(), None, embeddings=Weights()), "embeddings"),
        (_overriding(**{"*.k_proj": None}), "as one layer"),
        (_overriding(**{"*.up_proj": "w8a8"}), "as one layer"),
        (_overriding(lm_head="w4a16"), "both quantized and tied"),
    ],
)
def test_prepare_refuses_what_vllm_cannot_run(recipe, message):
    with pytest.raises(ValueError, match=message):
        prepared(recipe, "vllm", tie_word_embeddings=True)


def test_other_models_and_targets_are_refused():
    layer, x = torch.nn.Linear(32, 32), torch.randn(2, 32)
    with pytest.raises(ValueError, match="takes a Hugging Face transformers model"):
        qatsync.prepare(layer, x, "w4a16", target="vllm")
    with pytest.raises(ValueError, match="'onnxruntime' has no nvfp4"):
        qatsync.prepare(layer, x, "nvfp4")


def test_a_folder_is_replaced_whole_and_keeps_other_files(tmp_path, monkeypatch):
    model = prepared("w4a16", "vllm")
    path = exported(model, tmp_path)
    (path / "README.md").write_text("mine")
    monkeypatch.setattr(compressed_tensors, "SHARD_BYTES", 20_000)
    exported(train(model), tmp_path)
    assert not (path / "model.safetensors").exists()
    assert len(list(path.glob("model-*"))) > 2
    expected = logits(model)
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        exported(model, tmp_path)
    assert list(tmp_path.iterdir()) == [path]
    assert (path / "README.md").read_text() == "mine"
    again = loaded(path)
    assert torch.equal(logits(again), expected)
    assert again.generate(IDS, max_new_tokens=2).shape == (2, 14)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    assert tokenizer(TEXT)["input_ids"] == byte_level_tokenizer()(TEXT)["input_ids"]


def test_the_float_models_folder_is_not_overwritten(tmp_path):
    tiny().save_pretrained(tmp_path / "model")
    model = prepared("w4a16", "vllm")
    with pytest.raises(FileExistsError, match="no earlier export"):
        exported(model, tmp_path)
    with pytest.warns(UserWarning, match="has no tokenizer"):
        qatsync.export(model, EXAMPLE, tmp_path / "other")


def test_the_weights_are_as_readable_as_the_config(tmp_path):
    folder = qatsync.export(prepared("w4a16", "vllm"), EXAMPLE, tmp_path / "model")
    modes = {(folder / name).stat().st_mode for name in ("model.safetensors", "config.json")}
    assert len(modes) == 1
