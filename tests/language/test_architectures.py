"""Folders of many architectures, as transformers loads them."""

import pytest
import torch
import transformers

import qatsync
from qatsync import Recipe, Weights
from tests.language.helpers import EXAMPLE, IDS, byte_level_tokenizer, error, tiny
from tests.language.test_compressed_tensors import loaded

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:qatsync")]
_EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_ROUTED = _EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "v_head_dim": 16, "num_key_value_heads": 4}
DECODERS = {
    **{kind: {} for kind in ("cohere", "granite", "olmo2", "smollm3", "starcoder2", "bloom")},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe": _ROUTED | {"num_hidden_layers": 2},
    "deepseek_v3": _ROUTED
    | _LATENT
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "first_k_dense_replace": 0},
    "qwen3_next": _EXPERTS | {"num_experts": 4, "num_hidden_layers": 4},
    "granitemoe": {"num_local_experts": 4},
}


def assert_loads_exactly(model, example, auto, folder, recipe="w4a16"):
    qatsync.prepare(model.eval(), example, recipe, target="vllm")
    path = qatsync.export(model, example, folder / "model", tokenizer=byte_level_tokenizer())
    with torch.no_grad():
        assert error(loaded(path, auto)(**example).logits, model(**example).logits) < 1e-6


@pytest.mark.parametrize("kind", DECODERS)
def test_decoders(kind, tmp_path):
    model = tiny(kind, pad_token_id=0, **DECODERS[kind])
    assert_loads_exactly(model, EXAMPLE, transformers.AutoModelForCausalLM, tmp_path)


@pytest.mark.parametrize(
    ("kind", "recipe"), [("t5", Recipe(Weights(format="fp8_e4m3"), None)), ("bart", "w4a16")]
)
def test_encoders_with_decoders(kind, recipe, tmp_path):
    sizes = {"vocab_size": 448, "d_model": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    auto = transformers.AutoModelForSeq2SeqLM
    sizes |= {"decoder_layers": 1, "num_decoder_layers": 1}
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    assert_loads_exactly(model, EXAMPLE | {"decoder_input_ids": IDS}, auto, tmp_path, recipe)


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
