"""Other tools' quantization without training. The 8-bit weights of each use all of their codes."""

import os
import tempfile
from pathlib import Path

import torch
from torch import nn

from benchmarks.accuracy.common import DEVICE, on_onnx_runtime
from benchmarks.language import peers
from qatsync._examples import as_call


def nncf(model, batches, recipe):
    """Static int8 in an ONNX file, with bias correction, and SmoothQuant for a transformer."""
    os.environ.setdefault("NNCF_CI", "1")  # or it sends usage reports
    import nncf
    import onnx

    if recipe != "int8":
        raise ValueError("NNCF quantizes an ONNX file's weights and activations only to int8")
    is_text = isinstance(batches[0], dict)
    feeds = batches if is_text else [{"x": x} for x in batches]
    axes = {0: torch.export.Dim.DYNAMIC} | ({1: torch.export.Dim.DYNAMIC} if is_text else {})
    example = {name: torch.cat([x, x]) for name, x in feeds[0].items()}
    with tempfile.TemporaryDirectory() as folder:
        path, shapes = Path(folder, "model.onnx"), dict.fromkeys(example, axes)
        torch.onnx.export(model, (), path, kwargs=example, dynamic_shapes=shapes, verbose=False)
        data = nncf.Dataset(feeds, lambda feed: {k: x.cpu().numpy() for k, x in feed.items()})
        quantized = nncf.quantize(
            onnx.load(path),
            data,
            subset_size=len(feeds),
            preset=nncf.QuantizationPreset.MIXED,
            model_type=nncf.ModelType.TRANSFORMER if is_text else None,
        )
        onnx.save(quantized, path)
        file = on_onnx_runtime(path)
    return (lambda **inputs: {"logits": file(**inputs)}) if is_text else file


def llm_compressor(model, batches, recipe):
    """GPTQ, after SmoothQuant for int8, simulated in PyTorch. The head stays in float."""
    import transformers
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

    if recipe == "int8":
        inputs = {"num_bits": 8, "strategy": "tensor", "symmetric": False, "observer": "minmax"}
        formats = {"weights": {"num_bits": 8, "strategy": "channel"}, "input_activations": inputs}
        steps = [SmoothQuantModifier(smoothing_strength=0.8)]
    else:
        formats, steps = {"weights": {"num_bits": 4, "strategy": "group", "group_size": 32}}, []
    groups = {"layers": {"targets": ["Linear"], **formats}}
    oneshot(
        model,
        processor=transformers.AutoTokenizer.from_pretrained(model.name_or_path),
        dataset=torch.utils.data.DataLoader(batches, batch_size=None),
        recipe=[*steps, GPTQModifier(config_groups=groups, ignore=["lm_head"])],
    )
    return model.eval()


def autoround(model, batches, recipe):
    """Its default of 200 iterations for each block, simulated. The head stays in float."""
    import transformers

    if recipe != "int4-weight-only":
        raise ValueError("AutoRound is run here only on 4-bit weights")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    tokens = [batch["input_ids"] for batch in batches]
    peers.quantize(model, tokenizer, "autoround", "w4a16", tokens, 200, group=32)
    return model.to(DEVICE).float().eval()


@torch.no_grad()
def brevitas(model, batches, recipe):
    """SmoothQuant, MSE scales, GPTQ and bias correction, simulated on weights and layer inputs."""
    from brevitas.graph.calibrate import bias_correction_mode, calibration_mode
    from brevitas.graph.equalize import activation_equalization_mode
    from brevitas.graph.gptq import gptq_mode

    def run(count=None):
        for args, kwargs in map(as_call, batches[:count]):
            model(*args, **kwargs)

    has_convolutions = any(isinstance(module, nn.Conv2d) for module in model.modules())
    for module in model.modules():  # a tied head gets a weight of its own, which it can then round
        if isinstance(module, nn.Linear):
            module.weight = nn.Parameter(module.weight.clone())
    if not has_convolutions and recipe != "int4-weight-only":
        with activation_equalization_mode(model, alpha=0.5):
            run()
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Conv2d | nn.Linear):
            model.set_submodule(name, _quantized(layer, recipe))
    with calibration_mode(model):
        run()
    run(1)  # which sets the weights' scales
    device, together = next(model.parameters()).device, _stages(model)
    with gptq_mode(
        model, together, act_order=True, use_quant_activations=False, device=device
    ) as gptq:
        for _ in range(gptq.num_layers):
            run()
            gptq.update()
    if has_convolutions:
        with bias_correction_mode(model):
            run()
    return model.eval()


def _stages(model):
    """Each layer takes a pass over the data, so in a deep CNN those of a stage share one."""
    if sum(isinstance(module, nn.Conv2d) for module in model.modules()) <= 32:
        return None
    stages = (
        [name for name, each in child.named_modules(prefix=path) if hasattr(each, "weight_quant")]
        for path, child in model.named_children()
    )
    return list(filter(None, stages))


def _quantized(old, recipe):
    from brevitas import nn as qnn
    from brevitas import quant
    from brevitas_examples.common.generative.quantizers import IntWeightSymmetricGroupQuantMSE

    formats = {"bias": old.bias is not None, "weight_bit_width": 8 if recipe == "int8" else 4}
    if recipe == "int4-weight-only":
        formats |= {"weight_quant": IntWeightSymmetricGroupQuantMSE, "weight_group_size": 32}
    else:
        formats["weight_quant"] = quant.Int8WeightPerChannelFloatMSE
        formats["input_quant"] = quant.ShiftedUint8ActPerTensorFloat
    if isinstance(old, nn.Linear):
        new = qnn.QuantLinear(old.in_features, old.out_features, **formats)
    else:
        sizes = old.in_channels, old.out_channels, old.kernel_size, old.stride, old.padding
        new = qnn.QuantConv2d(*sizes, groups=old.groups, **formats)
    new.to(old.weight.device).weight.copy_(old.weight)
    if old.bias is not None:
        new.bias.copy_(old.bias)
    return new.eval()
