"""Writing the trained codes and scales as the blocks of a GGUF file, without rounding again."""

import hashlib
from collections import Counter
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor, nn

from qatsync.exporters.gguf import hyperparameters, vocabulary
from qatsync.exporters.named_tensors import (
    Named,
    check_tokenizer,
    language_model,
    layout_of,
    named_tensors,
    notes_on,
)
from qatsync.exporters.saving import draft_of
from qatsync.runtime.weights import QuantizedWeight
from qatsync.targets.llama_cpp import BLOCK, architecture, check_architecture

_HALF = {torch.float16: Kind.F16, torch.bfloat16: Kind.BF16}


def write(model: nn.Module, example: Any, path: Path, *, tokenizer: Any = None) -> list[str]:
    root = language_model(model)
    check_tokenizer(tokenizer)
    check_architecture(root, layout_of(root).tied)
    with draft_of(path) as draft, (draft.parent / "tensors.spool").open("w+b") as spool:
        file = gguf.GGUFWriter(draft, architecture(root))
        # The header comes first and lists the tensors, so they wait on the destination's disk.
        file.temp_file = spool  # type: ignore[assignment]
        hyperparameters.add(file, root.config)
        vocabulary.add(file, tokenizer, root)
        notes = vocabulary.add_stop_tokens(file, tokenizer, root)
        _add_tensors(file, root, named_tensors(root))
        try:
            file.write_header_to_file()
            file.write_kv_data_to_file()
            file.write_tensors_to_file()
        finally:
            file.close()
    return [*notes_on(root), *notes]


def _add_tensors(file: gguf.GGUFWriter, root: Any, tensors: Named) -> None:
    layout, config = layout_of(root), root.config
    arch = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == file.arch)
    names = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    kinds: Counter[Kind] = Counter()
    embedding = None
    for key, tensor in tensors:
        data, kind = _encoded(key, tensor, file.arch)
        if key == f"{layout.embedding}.weight":
            embedding = hashlib.sha256(data.data).digest()
        elif key == f"{layout.head}.weight":
            if hashlib.sha256(data.data).digest() == embedding:
                continue  # llama.cpp then takes the embedding
            check_architecture(root, tied=False)
        if (name := names.get_name(key, try_suffixes=(".weight", ".bias"))) is None:
            raise ValueError(f"llama.cpp's {file.arch} has no place for {key}")
        file.add_tensor(name, _paired_for_rope(key, data, file.arch, config), raw_dtype=kind)
        kinds[kind] += data.ndim > 1
    commonest = kinds.most_common(1)[0][0]
    file_type = "ALL_F32" if commonest == Kind.F32 else f"MOSTLY_{commonest.name}"
    file.add_file_type(gguf.LlamaFileType[file_type])
    file.add_quantization_version(gguf.GGML_QUANT_VERSION)


def _encoded(key: str, tensor: Tensor | QuantizedWeight, arch: str) -> tuple[np.ndarray, Kind]:
    if isinstance(tensor, QuantizedWeight):
        return _blocks(tensor)
    tensor = tensor.cpu().contiguous()
    if tensor.dim() > 1 and tensor.dtype in _HALF:
        return tensor.view(torch.uint8).numpy(), _HALF[tensor.dtype]
    if arch.startswith("gemma") and key.endswith("norm.weight"):
        tensor = tensor.float() + 1  # transformers adds this in each forward
    return tensor.float().numpy(), Kind.F32


def _blocks(weight: QuantizedWeight) -> tuple[np.ndarray, Kind]:
    """Each block is a float16 scale and its codes. In Q4_0, j and j + 16 share a byte."""
    codes, kind = weight.codes.unflatten(1, (-1, BLOCK)), Kind.Q8_0
    if weight.format.number.bits == 4:
        low, high = (codes + 8).to(torch.uint8).chunk(2, dim=-1)
        codes, kind = low | high << 4, Kind.Q4_0
    scales = weight.scales.half().unsqueeze(-1)
    blocks = torch.cat([part.contiguous().view(torch.uint8) for part in (scales, codes)], dim=-1)
    return blocks.flatten(1).cpu().numpy(), kind


def _paired_for_rope(key: str, rows: np.ndarray, arch: str, config: Any) -> np.ndarray:
    """llama.cpp's Llama rotates neighbouring features, and transformers' the halves of a head."""
    counts = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    heads = counts.get(key.split(".")[-2])
    if arch != "llama" or heads is None:
        return rows
    return rows[np.arange(len(rows)).reshape(heads, 2, -1).swapaxes(1, 2).ravel()]
