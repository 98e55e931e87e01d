"""The models, and each tool's way of making one ready for training."""

import copy
import itertools
from typing import NamedTuple

import timm
import torch
import torchvision
import transformers
from torch import nn

import qatsync

CNNS = ("resnet50", "mobilenet_v2", "efficientnet_b0")
MODELS = (*CNNS, "vit_b", "bert_base")


class Case(NamedTuple):
    model: str
    tool: str
    frozen: bool  # batch norm
    compiled: bool

    def __str__(self):
        norm, mode = ("live", "frozen")[self.frozen], ("eager", "compiled")[self.compiled]
        return f"{self.model}/{self.tool}/{norm}/{mode}"


def all_cases():
    for model in MODELS:
        for compiled in (True, False):
            yield Case(model, "float", False, compiled)
            if model in CNNS and compiled:
                yield Case(model, "folded", True, compiled)
            for tool in list(TOOLS)[2:]:
                # Compiling is slow, and peers mostly fail at it, so they try it on one model.
                if compiled and tool not in OURS and model != "mobilenet_v2":
                    continue
                # Without batch norm, and so without residual convolutions, the targets are alike.
                if model in CNNS or tool != "tensorrt":
                    yield Case(model, tool, True, compiled)
                if model in CNNS and tool != "nncf" and (not compiled or tool in OURS):
                    yield Case(model, tool, False, compiled)


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = transformers.BertForSequenceClassification(transformers.BertConfig())

    def forward(self, tokens):
        return self.bert(input_ids=tokens).logits


def build(name, batch, size, device):
    """A model with random weights, a batch, and its labels."""
    labels = torch.randint(2, (batch,), device=device)
    with torch.device(device):
        if name == "bert_base":
            return Bert(), torch.randint(30000, (batch, 128)), labels
        if name == "vit_b":
            model = timm.create_model("vit_base_patch16_224", img_size=size)
        else:
            model = torchvision.models.get_model(name)
        x = torch.randn(batch, 3, size, size).contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        for norm in _norms(model):
            norm.momentum = 1.0
        model(x[:8])  # statistics that fit, so that a frozen model's values stay ordinary
        for norm in _norms(model):
            norm.momentum = 0.1
    return model.to(memory_format=torch.channels_last), x, labels


def _norms(model):
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]


def _norms_in_eval(model, frozen):
    for norm in _norms(model):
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


def _ours(target):
    def ready(model, x, frozen):
        qatsync.prepare(model, x[:2], target=target)
        with qatsync.calibrate(model):
            model(x[:2])
        qatsync.freeze(model, ranges=False, batch_norm=frozen)
        return model

    return ready


def _check_quantized(model, name):
    if sum(name in type(module).__name__ for module in model.modules()) < 50:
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
    frozen = frozen and bool(_norms(model))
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


TOOLS = {
    "float": lambda model, x, frozen: model,
    "folded": _folded,
    "tensorrt": _ours("tensorrt"),
    "onnxruntime": _ours("onnxruntime"),
    "fx": _fx,
    "pt2e": _pt2e,
    "modelopt": _modelopt,
    "nncf": _nncf,
}
# Our targets, and the peers that place quantizers as each does.
OURS = {"tensorrt": ("modelopt", "nncf"), "onnxruntime": ("fx", "pt2e")}
