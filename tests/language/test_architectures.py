"""Folders of many architectures, as transformers loads them."""

import pytest
import torch
import transformers

import qatsync
from tests.language.helpers import EXAMPLE, IDS, byte_level_tokenizer, error, tiny
from tests.language.test_compressed_tensors import loaded

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:qatsync")]
# Each config takes those of these settings that it has.
_SETTINGS = {
    448: "vocab_size",
    128: "intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim ffn_hidden_size",
    64: "hidden_size d_model embedding_size word_embed_proj_dim shared_expert_intermediate_size",
    32: "moe_intermediate_size kv_lora_rank q_lora_rank",
    16: "head_dim d_kv qk_rope_head_dim qk_nope_head_dim v_head_dim",
    8: "rotary_dim chunk_size",
    4: "num_attention_heads num_key_value_heads encoder_attention_heads decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers num_decoder_layers decoder_layers num_experts_per_tok eos_token_id",
    1: "n_group topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id decoder_start_token_id",
}
_OWN_SETTINGS = {
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "qwen3_next": {"num_hidden_layers": 4},
}
_KINDS = {
    transformers.AutoModelForCausalLM: "bloom camembert codegen cohere cohere2 deepseek_v3 ergo "
    "exaone4 falcon falcon_mamba gemma2 glm4 glm4_moe gpt2 gpt_bigcode gpt_oss gptj granite "
    "granitemoe hrm_text jamba lfm2 mamba mamba2 mpt nemotron olmo olmo2 olmo_hybrid olmoe "
    "openai-gpt persimmon phi phimoe qwen2_moe qwen3_moe qwen3_next rwkv sarvam_moe smollm3 "
    "stablelm starcoder2 xglm xlm-roberta",
    transformers.AutoModelForSeq2SeqLM: "bart m2m_100 marian mt5 pegasus t5 umt5",
    transformers.AutoModelForMaskedLM: "albert deberta-v2 distilbert gte modernbert nomic_bert",
}
CASES = {kind: auto for auto, kinds in _KINDS.items() for kind in kinds.split()}


def small(kind):
    default = transformers.AutoConfig.for_model(kind)
    settings = {
        default.attribute_map.get(name, name): value
        for value, names in _SETTINGS.items()
        for name in names.split()
    }
    known = {name: value for name, value in settings.items() if name in default.to_dict()}
    return type(default)(**known | _OWN_SETTINGS.get(kind, {}))


def assert_loads_exactly(model, example, auto, folder, recipe="w4a16"):
    qatsync.prepare(model.eval(), example, recipe, target="vllm")
    path = qatsync.export(model, example, folder / "model", tokenizer=byte_level_tokenizer())
    with torch.no_grad():
        expected = model(**example).logits
        assert error(loaded(path, auto)(**example).logits, expected) < 1e-6
        with qatsync.disabled(model):
            assert error(model(**example).logits, expected) > 1e-5


@pytest.mark.parametrize("recipe", ["w4a16", "w8a8"])
@pytest.mark.parametrize("kind", CASES)
def test_text_models(kind, recipe, tmp_path):
    torch.manual_seed(0)
    auto = CASES[kind]
    example = EXAMPLE | ({"decoder_input_ids": IDS} if "Seq2Seq" in auto.__name__ else {})
    model = auto.from_config(small(kind))
    if recipe == "w8a8" and kind in ("gpt2", "openai-gpt"):
        with pytest.raises(ValueError, match="Conv1D"):
            qatsync.prepare(model, example, recipe, target="vllm")
    else:
        assert_loads_exactly(model, example, auto, tmp_path, recipe)


def test_a_model_that_also_sees_images(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "image_size": 8, "patch_size": 4}
    vision = transformers.CLIPVisionConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny().config, image_token_index=1
    )
    example = {"input_ids": IDS.index_fill(1, torch.arange(4), 1)}
    example["pixel_values"] = torch.randn(2, 3, 8, 8)
    auto = transformers.AutoModelForImageTextToText
    assert_loads_exactly(auto.from_config(config), example, auto, tmp_path)
