"""Each tool's way of making a model ready for training."""

import copy
import itertools

import torch
from torch import nn

import qatsync
from benchmarks.speed.models import norms


def _norms_in_eval(model, frozen):
    for norm in norms(model):
        norm.train(not frozen)
    return model


def _folded(model, x, frozen):
    """The floor: each batch norm merged into the convolution before it, and gone."""
    model.eval()
    for parent in list(model.modules()):
        children = list(parent.named_children())
        for (name, conv), (norm_name, norm) in itertools.pairwise(children):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, name, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
    return model.train().to(memory_format=torch.channels_last)


def _ours(recipe="int8", target="onnxruntime"):
    def ready(model, x, frozen):
        qatsync.prepare(model, x[:2], recipe, target=target)
        with qatsync.calibrate(model):
            model(x[:2])
        qatsync.freeze(model, ranges=False, batch_norm=frozen)
        return model

    return ready


def _check_quantized(model, name, least=50):
    if sum(name in type(module).__name__ for module in model.modules()) < least:
        raise ValueError("the tool left the model in float")


def _fx(model, x, frozen):
    from torch.ao.nn.intrinsic.qat import freeze_bn_stats
    from torch.ao.quantization import get_default_qat_qconfig_mapping
    from torch.ao.quantization.quantize_fx import prepare_qat_fx

    model = prepare_qat_fx(model, get_default_qat_qconfig_mapping("x86"), (x[:2],)).to(x.device)
    _check_quantized(model, "FakeQuantize")
    return model.apply(freeze_bn_stats) if frozen else model


def _pt2e(model, x, frozen):
    from torchao.quantization.pt2e import move_exported_model_to_eval
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

    # The x86 quantizer finds no layer in a graph from torch.export's default, non-strict mode.
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_qat=True)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    frozen = frozen and bool(norms(model))
    model = prepare_qat_pt2e(torch.export.export(model, (x,)).module(), quantizer).to(x.device)
    _check_quantized(model, "FakeQuantize")
    return move_exported_model_to_eval(model) if frozen else model


def _modelopt(model, x, frozen):
    import modelopt.torch.quantization as mtq

    config = copy.deepcopy(mtq.INT8_DEFAULT_CFG)
    return _norms_in_eval(mtq.quantize(model, config, lambda m: m(x[:2])).train(), frozen)


def _nncf(model, x, frozen):
    import nncf

    model = nncf.quantize(model, nncf.Dataset([x[:2]]), subset_size=1)
    return _norms_in_eval(model.train(), frozen)


def _aimet(model, x, frozen):
    from aimet_torch import QuantizationSimModel

    sim = QuantizationSimModel(model, x[:2], in_place=True)
    sim.compute_encodings(lambda m: m(x[:2]))
    _check_quantized(sim.model, "QuantizeDequantize")
    return _norms_in_eval(sim.model.train(), frozen)


def _torchao(bits, group_size=None, dynamic=False):
    def ready(model, x, frozen):
        from torchao.quantization import quantize_
        from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

        dtype, per = getattr(torch, f"int{bits}"), None if group_size else "per_channel"
        weights = IntxFakeQuantizeConfig(dtype, per, group_size=group_size)
        tokens = IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
        config = QATConfig(activation_config=tokens if dynamic else None, weight_config=weights)
        quantize_(model, config)
        _check_quantized(model, "FakeQuantizedLinear", least=7)
        return model

    return ready


FOR_VLLM = "w4a16", "w8a8", "fp8", "nvfp4", "mxfp4"
TOOLS = {
    "float": lambda model, x, frozen: model,
    "folded": _folded,
    "tensorrt": _ours(target="tensorrt"),
    "onnxruntime": _ours(),
    "fx": _fx,
    "pt2e": _pt2e,
    "modelopt": _modelopt,
    "nncf": _nncf,
    "aimet": _aimet,
    "int4-weight-only": _ours("int4-weight-only"),
    "w4a8": _ours("w4a8"),
    "dynamic": _ours(qatsync.Recipe(activations=qatsync.Activations(dynamic=True))),
    **{name: _ours(name, "vllm") for name in FOR_VLLM},
    "Q4_0": _ours("w4a16", "llama.cpp"),
    "torchao-int4": _torchao(4, group_size=32),
    "torchao-dynamic": _torchao(8, dynamic=True),
}
# Our targets, and the peers that place quantizers as each does.
OURS = {"tensorrt": ("modelopt", "nncf"), "onnxruntime": ("fx", "pt2e", "aimet")}
PEERS = [peer for peers in OURS.values() for peer in peers]
FOR_LLAMA = (
    "float",
    "int4-weight-only",
    "torchao-int4",
    "onnxruntime",
    "w4a8",
    "dynamic",
    "torchao-dynamic",
    *FOR_VLLM,
    "Q4_0",
)
