"""Each format against an implementation by others."""

import gguf
import pytest
import torch
from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams

from qatsync import Activations, Weights
from qatsync.backends import dispatch
from qatsync.formats import reference
from qatsync.formats.numbers import round_mantissa
from qatsync.formats.scaled import StoredScales
from qatsync.runtime.weights import QuantizedWeight
from qatsync.targets import get_target

SPECS = {
    "W4A16": Weights(4, "group", 128),
    "W8A8": Weights(),
    "FP8_DYNAMIC": Weights(format="fp8_e4m3"),
    "NVFP4A16": Weights(4, "group", 16, format="nvfp4"),
    "MXFP4A16": Weights(4, "group", 32, format="mxfp4"),
}


def weights():
    return (torch.randn(64, 256) * torch.logspace(-2, 0, 64)[:, None]).bfloat16().float()


def quantized(weight, spec, target="vllm", stored=None):
    fmt = get_target(target).weight_format(spec, 0, weight.shape)
    return QuantizedWeight.of("", weight, fmt, stored)


@pytest.mark.parametrize("preset", SPECS)
def test_scales_and_codes_are_those_of_compressed_tensors(preset):
    weight, args = weights(), preset_name_to_scheme(preset, ["Linear"]).weights
    ours = quantized(weight, SPECS[preset])
    inverse = torch.tensor([64.0]) if preset == "NVFP4A16" else None
    groups = weight.view(64, -1, args.group_size or 256)
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), args, inverse)
    scales = scales.bfloat16().float()
    assert torch.equal(ours.scales, scales if inverse is None else scales / inverse)
    theirs = fake_quantize(weight, scales, zeros, args, global_scale=inverse)
    assert torch.equal(ours.dequantize(), theirs)


def test_fp4_is_that_of_torchao():
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    weight = weights()
    mx = MXTensor.to_mx(weight, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.EVEN)
    assert torch.equal(
        quantized(weight, SPECS["MXFP4A16"]).dequantize(), mx.dequantize(weight.dtype)
    )
    nv = NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=torch.tensor(2.0**-6))
    differ = quantized(weight, SPECS["NVFP4A16"]).dequantize() != nv.dequantize(weight.dtype)
    assert differ.float().mean() < 0.002  # it multiplies by reciprocals, which moves some ties


@pytest.mark.parametrize("bits", [4, 8])
def test_blocks_have_llama_cpps_own_scales_and_no_more_error(bits):
    weight, kind = torch.randn(64, 256), gguf.GGMLQuantizationType[f"Q{bits}_0"]
    blocks = gguf.quantize(weight.numpy(), kind)
    ours = quantized(weight, Weights(bits, "group"), "llama.cpp")
    scales = torch.from_numpy(blocks).view(64, 8, -1)[..., :2].contiguous().view(torch.float16)
    assert torch.equal(ours.scales, scales.squeeze(-1).float())
    # Its codes are the nearest for the scale before that was rounded to float16.
    stock = torch.from_numpy(gguf.dequantize(blocks, kind))
    assert ((ours.dequantize() - weight).abs() <= (stock - weight).abs() + 1e-6).all()


def test_rounding_a_mantissa_is_a_cast():
    x = torch.cat([torch.randn(20_000) * 10 ** torch.empty(20_000).uniform_(-9, 4), torch.zeros(1)])
    assert torch.equal(round_mantissa(x, 10, 2.0**-14, 65504.0), x.half().float())


@pytest.mark.parametrize("target", ["vllm", "llama.cpp"])
def test_pinned_and_learned_scales_are_rounded_as_the_file_will(target):
    pinned, ratio = torch.rand(64 * 8) + 0.01, torch.rand(64) + 0.1
    for stored in (
        StoredScales(pinned=pinned),
        StoredScales(ratio),
        StoredScales(ratio, None, pinned),
    ):
        scales = quantized(weights(), Weights(4, "group"), target, stored).scales
        assert torch.equal(scales.half().float(), scales)


@pytest.mark.parametrize("preset", SPECS)
def test_zeros_stay_and_every_weight_has_a_gradient(preset):
    weight = weights().index_fill(0, torch.tensor(0), 0).requires_grad_()
    fmt = quantized(weight, SPECS[preset]).format
    rounded = reference.fake_quantize_weight(weight, fmt)
    assert not rounded[0].any()
    assert torch.autograd.grad(rounded.sum(), weight)[0].eq(1).all()


def test_a_tokens_largest_value_keeps_its_gradient():
    x = torch.randn(64, 32, requires_grad=True)
    y = dispatch.dynamic_activation(
        x, get_target("vllm").activation_format(Activations(8, True), 1)
    )
    assert not torch.equal(x, y)
    assert torch.autograd.grad(y.sum(), x)[0].eq(1).all()
