"""Other tools, on the grids of the target vllm: the same groups, and the head in float."""

import torch

GROUP = 64  # the largest that divides SmolLM2's layers
BITS = {"w4a16": 4, "w3a16": 3}
SCHEMES = {
    **dict.fromkeys(BITS, "W4A16"),
    "w8a8": "W8A8",
    "fp8": "FP8_DYNAMIC",
    "nvfp4": "NVFP4A16",
    "mxfp4": "MXFP4A16",
}
TORCHAO_LR = 2e-4
POST_TRAINING = ("rtn", "gptq", "autoround")  # all as llm-compressor runs them


def quantize(model, tokenizer, tool, name, batches, iterations, group=GROUP):
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.autoround import AutoRoundModifier
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme = preset_name_to_scheme(SCHEMES[name], ["Linear"])
    if name in BITS:
        scheme.weights.num_bits, scheme.weights.group_size = BITS[name], group
    options = {"config_groups": {"all": scheme}, "ignore": ["lm_head"]}
    if tool == "rtn":
        oneshot(model, processor=tokenizer, recipe=QuantizationModifier(**options))
        return
    ids = torch.cat(batches).cpu()
    if tool == "gptq":
        modifier = GPTQModifier(**options)
    else:  # compiling would take longer than all of its iterations
        tuning = {
            "iters": iterations,
            "batch_size": min(len(ids), 8),
            "enable_torch_compile": False,
        }
        modifier = AutoRoundModifier(**options, **tuning)
    data = Dataset.from_dict({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    sizes = {"num_calibration_samples": len(ids), "max_seq_length": ids.shape[1]}
    oneshot(model, processor=tokenizer, recipe=modifier, dataset=data, **sizes)


def with_torchao(model, name):
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    weights = IntxFakeQuantizeConfig(getattr(torch, f"int{BITS[name]}"), group_size=GROUP)
    quantize_(model.model, QATConfig(weight_config=weights, step="prepare"))
    return model
