"""How a compressed-tensors folder names and splits the tensors of a transformers model."""

from typing import Any

import torch
from torch import Tensor


def as_saved(model: Any, key: str, tensor: Tensor, *, quantized: bool = True) -> dict[str, Tensor]:
    """Some architectures have other names on disk, or each expert's matrices apart.

    Args:
        quantized: Whether the folder has a quantization config.
    """
    from transformers.core_model_loading import revert_weight_conversion

    saved = revert_weight_conversion(model, {key: tensor})
    if not (quantized and model.config.model_type.startswith("llama4") and tensor.dim() == 3):
        return saved
    # Loaders give a quantized Llama 4 an MLP for each expert, and a float one its stacks.
    ((key, tensor),) = saved.items()
    module, _, name = key.rpartition(".")
    layers = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
    return {
        f"{module}.{index}.{layer}.weight": part
        for index, matrix in enumerate(tensor.mT)
        for layer, part in zip(layers, matrix.chunk(len(layers)), strict=True)
    }


def split_stacks(model: Any) -> dict[str, int]:
    """The stacks of experts that are saved as linear layers, and their numbers of inputs."""
    found = {}
    for key, parameter in model.named_parameters():
        if parameter.dim() == 3 and "experts" in key:
            saved = as_saved(model, key, torch.empty(parameter.shape, device="meta"))
            if all(name.endswith(".weight") and part.dim() == 2 for name, part in saved.items()):
                found[key] = next(iter(saved.values())).shape[1]
    return found
