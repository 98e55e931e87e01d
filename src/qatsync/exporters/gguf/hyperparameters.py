"""A model's configuration, under GGUF's keys."""

import math
from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np

from qatsync.targets.llama_cpp import head_size, rope_settings


def add(file: gguf.GGUFWriter, config: Any) -> None:
    if config.name_or_path:
        file.add_name(config.name_or_path.rstrip("/").rpartition("/")[2])
    file.add_block_count(config.num_hidden_layers)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_key_length(head_size(config))
    file.add_value_length(head_size(config))
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_context(file, config)
    _add_rope(file, rope_settings(config), head_size(config))
    if file.arch == "gemma2":  # without the keys, llama.cpp would cap at its defaults
        file.add_attn_logit_softcapping(config.attn_logit_softcapping or _NO_CAP)
        file.add_final_logit_softcapping(config.final_logit_softcapping or _NO_CAP)
    elif file.arch == "gemma3" and config.final_logit_softcapping:
        file.add_final_logit_softcapping(config.final_logit_softcapping)


_NO_CAP = 1e6


def _add_context(file: gguf.GGUFWriter, config: Any) -> None:
    length, window = config.max_position_embeddings, getattr(config, "sliding_window", None)
    if window and file.arch == "llama":
        length = min(length, window)  # it has no sliding window, so it differs beyond one
    elif window and file.arch in ("gemma2", "gemma3"):
        file.add_sliding_window(window)
    file.add_context_length(length)


def _add_rope(file: gguf.GGUFWriter, rope: Mapping[str, Any], size: int) -> None:
    file.add_rope_dimension_count(size)
    file.add_rope_freq_base(rope["rope_theta"])
    if rope.get("rope_type") == "linear":
        file.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        file.add_rope_scaling_factor(rope["factor"])
    elif rope.get("rope_type") == "llama3":
        file.add_tensor("rope_freqs.weight", _llama3_divisors(rope, size))


def _llama3_divisors(rope: Mapping[str, Any], size: int) -> np.ndarray:
    """Slow rotations are divided by the factor, fast ones stay, and those between are blended."""
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    ends = rope["low_freq_factor"], rope["high_freq_factor"]
    return (1 / np.interp(turns, ends, (1 / rope["factor"], 1))).astype(np.float32)
