"""Brevitas without training: SmoothQuant, MSE scales, GPTQ, and bias correction.

It rounds only weights and the inputs of layers, and its 8-bit weights use all of their codes.
"""

import torch
from torch import nn

from qatsync._examples import as_call


@torch.no_grad()
def brevitas(model, batches, recipe):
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
    device = next(model.parameters()).device
    with gptq_mode(model, act_order=True, use_quant_activations=False, device=device) as gptq:
        for _ in range(gptq.num_layers):
            run()
            gptq.update()
    if has_convolutions:
        with bias_correction_mode(model):
            run()
    return model.eval()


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
