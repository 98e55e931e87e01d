import gguf
import pytest
import torch
import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

import qatsync
from qatsync import Activations, Recipe, Weights
from tests.language.helpers import (
    EXAMPLE,
    TEXT,
    byte_level_tokenizer,
    error,
    logits,
    prepared,
    run_gguf,
    sentencepiece_tokenizer,
    tiny,
    train,
)

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
GEMMA = {"query_pre_attn_scalar": 16, "sliding_window": 8}
ARCHITECTURES = {
    "llama": {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    "mistral": {"head_dim": 32, "rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "gemma": {},
    "gemma2": GEMMA | {"num_hidden_layers": 2, "final_logit_softcapping": 2.0},
    "gemma3_text": GEMMA | {"num_hidden_layers": 6},
}


def exported(model, folder, tokenizer=None):
    tokenizer = tokenizer or byte_level_tokenizer()
    return qatsync.export(model, EXAMPLE, folder / "model.gguf", tokenizer=tokenizer)


def error_in_llama_cpp(model, folder):
    tokens, scores = run_gguf(exported(model, folder))
    return error(scores, logits(model, torch.tensor([tokens]))[0, -1])


def tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_llama_cpp_computes_what_was_trained(kind, tmp_path):
    model = train(prepared("w4a16", "llama.cpp", kind, **ARCHITECTURES[kind]), lr=1e-3)
    quantized = logits(model)
    # llama.cpp rounds the inputs of quantized layers to 8 bits, and its cache to float16.
    found = error_in_llama_cpp(model, tmp_path)
    with qatsync.disabled(model):
        assert found < error(quantized, logits(model)) / 5
        assert error_in_llama_cpp(model, tmp_path) < 0.003


def test_q8_0_and_layers_in_bfloat16_run(tmp_path):
    recipe = Recipe(Weights(8, "group"), None, overrides={"*.o_proj": None})
    model = prepared(recipe, "llama.cpp", dtype=torch.bfloat16)
    assert error_in_llama_cpp(model, tmp_path) < 0.04
    kinds = {tensor.tensor_type.name for tensor in tensors(tmp_path / "model.gguf").values()}
    assert kinds == {"Q8_0", "BF16", "F32"}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("recipe", "kind"),
    [
        ("w4a16", "Q4_0"),
        ("w8a8", "Q8_0"),
        (Recipe(Weights(4, "group", learned=True), None), "Q4_0"),
    ],
)
def test_blocks_decode_to_exactly_the_trained_weights(recipe, kind, tied, tmp_path):
    model = train(prepared(recipe, "llama.cpp", "qwen3", tie_word_embeddings=tied))
    with torch.no_grad():  # scales of 0, and among float16's subnormal numbers
        model.model.layers[0].mlp.up_proj.weight[:4] *= torch.tensor([[0], [1e-7], [1e-5], [1e-3]])
    found = tensors(exported(model, tmp_path))
    assert ("output.weight" in found) == (not tied)
    found.setdefault("output.weight", found["token_embd.weight"])
    names, plain = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 1), tiny("qwen3")
    for key, parameter in plain.named_parameters():
        tensor = found[names.get_name(key, (".weight",))]
        parameter.data = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if parameter.dim() == 2:
            is_head = key == "lm_head.weight" or (tied and "embed" in key)
            assert tensor.tensor_type.name == ("Q8_0" if is_head else kind)
    assert torch.equal(logits(plain), logits(model))


def test_a_tuned_model_ships_its_pinned_scales_and_stays_tied(tmp_path):
    model = prepared("w4a16", "llama.cpp", tie_word_embeddings=True)
    batches = [{"input_ids": torch.randint(3, 448, (2, 32))} for _ in range(5)]
    qatsync.tune(model, batches, size_budget=0, progress=False)
    assert model._qatsync.plan.pinned
    assert error_in_llama_cpp(model, tmp_path) < 0.03
    assert "output.weight" not in tensors(tmp_path / "model.gguf")


TOKENIZERS = {
    "gpt-2": byte_level_tokenizer,
    "smollm": lambda: byte_level_tokenizer("digits"),
    "qwen2": lambda: byte_level_tokenizer(PRETOKENIZE_REGEX),
    "llama 3": lambda: byte_level_tokenizer(TikTokenConverter().pattern, bos=True),
    "llama 2": lambda: sentencepiece_tokenizer(transformers.LlamaTokenizer),
    "gemma": lambda: sentencepiece_tokenizer(transformers.GemmaTokenizer),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_llama_cpp_makes_the_same_tokens(name, tmp_path):
    tokenizer, text = TOKENIZERS[name](), TEXT + " Unseen words: 51234 wéights\t🙂 WE'LL go"
    path = exported(prepared("w4a16", "llama.cpp"), tmp_path, tokenizer)
    assert run_gguf(path, text)[0] == tokenizer(text)["input_ids"]


@pytest.mark.parametrize(
    ("recipe", "kind", "settings", "message"),
    [
        ("w4a16", "phi3", {"pad_token_id": 0}, "not Phi3ForCausalLM"),
        ("w4a16", "llama", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("w4a16", "qwen3", {"is_causal": False}, "is_causal is False"),
        ("w4a16", "gemma3_text", GEMMA, "num_hidden_layers is 1, and must be 6"),
        ("w4a16", "gemma2", {"num_hidden_layers": 2}, "query_pre_attn_scalar is 256"),
        ("w4a16", "gemma", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("w4a16", "qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, "'yarn'"),
        ("fp8", "llama", {}, "takes Q4_0 and Q8_0"),
        ("mxfp4", "llama", {}, "takes Q4_0 and Q8_0"),
        (Recipe(Weights(3, "group"), None), "llama", {}, "bits=3"),
        (Recipe(Weights(4, "group", 64), None), "llama", {}, "group_size=64"),
        (Recipe(Weights(4, "group"), Activations()), "llama", {}, "no format for activations"),
    ],
)
def test_prepare_refuses_what_llama_cpp_cannot_run(recipe, kind, settings, message):
    model = tiny(kind, **settings)
    with pytest.raises(ValueError, match=message):
        qatsync.prepare(model, EXAMPLE, recipe, target="llama.cpp")
    assert not hasattr(model, "qatsync_ranges")


@pytest.mark.filterwarnings("error:qatsync")
def test_prepare_looks_at_the_tokenizer_beside_the_model(tmp_path):
    def prepare():
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        qatsync.prepare(model, EXAMPLE, "w4a16", target="llama.cpp")

    tiny().save_pretrained(tmp_path)
    prepare()
    byte_level_tokenizer().save_pretrained(tmp_path)
    prepare()
    byte_level_tokenizer(r"\w+").save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="export will refuse the tokenizer.*splits text by"):
        prepare()


@pytest.mark.filterwarnings("error:qatsync")
def test_the_file_stops_where_generate_does(tmp_path):
    model = prepared("w4a16", "llama.cpp")

    def stops(given):
        model.generation_config.eos_token_id = given
        fields = gguf.GGUFReader(exported(model, tmp_path)).fields
        keys = (f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))
        return [fields[key].contents() for key in keys if key in fields]

    own = byte_level_tokenizer().eos_token_id
    assert stops(own) == stops(None) == [own]
    assert stops(7) == [own, 7]
    assert stops([7, own, 8]) == [own, 7, 8]
    with pytest.warns(UserWarning, match=r"may not stop at the tokens \[9\]"):
        stops([7, 8, 9])


def test_a_failed_export_leaves_the_earlier_file(tmp_path):
    model = prepared("w4a16", "llama.cpp")
    path = exported(model, tmp_path)
    before = path.read_bytes()
    with pytest.raises(TypeError, match="tokenizer="):
        qatsync.export(model, EXAMPLE, path)
    with pytest.raises(ValueError, match="would not give this tokenizer's tokens"):
        exported(model, tmp_path, byte_level_tokenizer(r"\w+"))
    with pytest.raises(ValueError, match=r"writes \.gguf, not \.onnx"):
        qatsync.export(model, EXAMPLE, tmp_path / "model.onnx")
    with pytest.raises(TypeError, match="takes no input_names"):
        qatsync.export(model, EXAMPLE, path, input_names=["x"])
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match=r"norm\.weight holds NaN"):
        exported(model, tmp_path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == before
