"""Does qatsync take these architectures as they are written?

    python -m benchmarks.architectures [--export] [NAME ...]

Each model is built small, with random weights. It is prepared, calibrated, compared with float,
trained a step with live and a step with frozen batch norm, and run at another batch and input size.
A warning from qatsync counts as a failure. Prints the table of docs/models.md.

Random weights amplify rounding from layer to layer, which would hide a misplaced quantizer. So the
model is also compared with float, in both modes, with all of its grids widened to 16 bits.
"""

import argparse
import copy
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import timm
import torch
import transformers
from torch import nn
from torchvision import models
from torchvision.models import detection, segmentation
from torchvision.models.feature_extraction import create_feature_extractor

import qatsync
from qatsync._torch_private import tree_leaves
from qatsync.runtime.quantizer import Quantizer
from qatsync.runtime.state import computing_with
from tests.models import widened


class Architecture(NamedTuple):
    source: str
    task: str
    build: Callable[[], nn.Module]
    inputs: Callable[[int, int], dict | tuple]  # (batch, 0 or 1 for the size) -> an example


def images(*sizes, key=None):
    def make(batch, size):
        x = torch.randn(batch, 3, sizes[size], sizes[size])
        return {key: x} if key else (x,)

    return make


def annotated(batch, size):
    """torchvision's detectors need targets to train, and ignore them in eval mode."""
    side = (64, 96)[size]
    target = {
        "boxes": torch.tensor([[4.0, 8.0, 44.0, 56.0]]),
        "labels": torch.tensor([1]),
        "masks": torch.ones(1, side, side, dtype=torch.uint8),
    }
    return list(torch.rand(batch, 3, side, side)), [target] * batch


def tokens(batch, size):
    mask = torch.ones(batch, (12, 20)[size], dtype=torch.int64)
    mask[0, -3:] = 0
    return {"input_ids": torch.randint(3, 90, mask.shape), "attention_mask": mask}


def with_decoder(inputs):
    def make(batch, size):
        return {**inputs(batch, size), "decoder_input_ids": torch.randint(3, 90, (batch, 5 + size))}

    return make


def vision(name, task="classification", sizes=(64, 96), **options):
    return shallow(lambda: models.get_model(name, num_classes=10, **options), task, sizes)


def shallow(build, task="classification", sizes=(64, 96)):
    return Architecture("torchvision", task, build, images(*sizes))


def deeplab():
    resnet = models.ResNet(models.resnet.BasicBlock, [1] * 4)
    backbone = create_feature_extractor(resnet, {"layer2": "aux", "layer3": "out"})
    heads = segmentation.deeplabv3.DeepLabHead(256, 3), segmentation.fcn.FCNHead(128, 3)
    return segmentation.DeepLabV3(backbone, *heads)


def detector(kind, **options):
    def build():
        resnet = models.ResNet(models.resnet.BasicBlock, [1] * 4)
        levels = {"layer2": "0", "layer3": "1"}
        backbone = detection.backbone_utils.BackboneWithFPN(resnet, levels, [128, 256], 32)
        anchors = detection.anchor_utils.AnchorGenerator([(16,), (32,), (64,)], [(1.0,)] * 3)
        named = {
            "rpn_anchor_generator" if kind is detection.MaskRCNN else "anchor_generator": anchors
        }
        return kind(backbone, num_classes=3, min_size=64, max_size=96, **named, **options)

    return Architecture("torchvision", "detection", build, annotated)


def ssdlite():
    model = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3)
    model.transform.fixed_size = 96, 96
    return model


def from_timm(name, sizes=(64, 96), **options):
    def build():
        return timm.create_model(name, num_classes=10, **options)

    return Architecture("timm", "classification", build, images(*sizes))


def hugging_face(name, task, inputs, **options):
    def build():
        kind = getattr(transformers, name)
        return kind(kind.config_class(**options))

    return Architecture("transformers", task, build, inputs)


_ENCODER = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
_TEXT = {**_ENCODER, "vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {**_TEXT, "num_key_value_heads": 1, "use_cache": False}
_BOTH = {
    "d_model": 32,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 64 for side in ("encoder", "decoder")},
}
_SPEECH = {**_BOTH, "vocab_size": 100, "use_cache": False, "decoder_start_token_id": 1}
_SPEECH |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_PIXELS = images(64, 96, key="pixel_values")
_SMALL_RESNET = {"model_type": "resnet", "depths": [1] * 4, "hidden_sizes": [16, 32, 48, 64]}
_MBCONVS = [
    models.efficientnet.MBConvConfig(*stage)
    for stage in [(1, 3, 1, 32, 16, 1), (6, 3, 2, 16, 24, 2), (6, 5, 2, 24, 40, 1)]
]
_REGNET = models.regnet.BlockParams([1, 2], [16, 32], [8, 8], [1.0, 1.0], [2, 2], se_ratio=0.25)
_SWIN = models.swin_transformer.SwinTransformerBlockV2
_RCNN = {
    "rpn_post_nms_top_n_train": 8,
    "rpn_post_nms_top_n_test": 8,
    "box_detections_per_img": 2,
    "box_score_thresh": 0.0,
}

ARCHITECTURES = {
    "ResNet-18": vision("resnet18"),
    "MobileNetV2": vision("mobilenet_v2", width_mult=0.35),
    "MobileNetV3": vision("mobilenet_v3_small"),
    "EfficientNet": shallow(lambda: models.EfficientNet(_MBCONVS, dropout=0.2, num_classes=10)),
    "RegNetY": shallow(lambda: models.RegNet(_REGNET, num_classes=10)),
    "ShuffleNetV2": shallow(lambda: models.ShuffleNetV2([2, 2, 2], [24, 48, 96, 192, 256])),
    "SqueezeNet": vision("squeezenet1_1"),
    "GoogLeNet": vision("googlenet", init_weights=False),
    "DenseNet": shallow(lambda: models.DenseNet(8, (2, 2, 2), 16, memory_efficient=True)),
    "Swin V2": shallow(
        lambda: models.SwinTransformer([4, 4], 24, [2, 1], [2, 4], [4, 4], block=_SWIN)
    ),
    "ViT (torchvision)": shallow(
        lambda: models.VisionTransformer(32, 8, 2, 2, 32, 64), sizes=(32, 32)
    ),
    "R3D-18": vision("r3d_18", "video")._replace(
        inputs=lambda batch, size: (torch.randn(batch, 3, 4 + 2 * size, 24, 24),)
    ),
    "LR-ASPP": vision("lraspp_mobilenet_v3_large", "segmentation", weights_backbone=None),
    "DeepLabV3": shallow(deeplab, "segmentation"),
    "SSDlite": Architecture("torchvision", "detection", ssdlite, annotated),
    "RetinaNet": detector(detection.RetinaNet),
    "FCOS": detector(detection.FCOS),
    "Mask R-CNN": detector(detection.MaskRCNN, **_RCNN),
    "tf_efficientnet_lite0": from_timm("tf_efficientnet_lite0", (64, 77), drop_path_rate=0.2),
    "MobileNetV4": from_timm("mobilenetv4_conv_small_050"),
    "GhostNet": from_timm("ghostnet_050"),
    "RepVGG": from_timm("repvgg_a0"),
    "ResNeSt": from_timm("resnest14d"),
    "NFNet": from_timm("test_nfnet"),
    "ConvNeXt V2": from_timm("convnextv2_atto", depths=(1, 1, 1, 1), drop_path_rate=0.1),
    "ViT (timm)": from_timm("test_vit", depth=2, img_size=64, dynamic_img_size=True),
    "EVA-02": from_timm("eva02_tiny_patch14_224", (56, 84), depth=2, dynamic_img_size=True),
    "MobileViT": from_timm("mobilevit_xxs", (64, 128)),
    "EfficientViT": from_timm("efficientvit_b0"),
    "LeViT": from_timm("levit_128s", (64, 64), img_size=64, depth=(1, 1, 1)),
    "MLP-Mixer": from_timm("mixer_s32_224", (64, 64), img_size=64),
    "BERT": hugging_face("BertForMaskedLM", "text", tokens, **_TEXT),
    "ALBERT": hugging_face(
        "AlbertForSequenceClassification", "text", tokens, embedding_size=16, **_TEXT
    ),
    "DeBERTa V2": hugging_face(
        "DebertaV2ForTokenClassification",
        "text",
        tokens,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        **_TEXT,
    ),
    "GPT-2": hugging_face("GPT2LMHeadModel", "text", tokens, use_cache=False, **_TEXT),
    "Llama": hugging_face("LlamaForCausalLM", "text", tokens, **_DECODER),
    "Mixtral": hugging_face("MixtralForCausalLM", "text", tokens, num_local_experts=4, **_DECODER),
    "Mamba": hugging_face("MambaForCausalLM", "text", tokens, use_cache=False, **_TEXT),
    "T5": hugging_face(
        "T5ForConditionalGeneration",
        "text",
        with_decoder(tokens),
        **{"vocab_size": 100, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_heads": 2},
        **{"num_layers": 2, "use_cache": False},
    ),
    "Whisper": hugging_face(
        "WhisperForConditionalGeneration",
        "speech",
        with_decoder(lambda batch, size: {"input_features": torch.randn(batch, 80, 40)}),
        max_source_positions=20,
        **_SPEECH,
    ),
    "Wav2Vec2": hugging_face(
        "Wav2Vec2ForCTC",
        "speech",
        lambda batch, size: {"input_values": torch.randn(batch, 8000 + 1600 * size)},
        conv_dim=[16] * 7,
        **_ENCODER,
    ),
    "CLIP": hugging_face(
        "CLIPModel",
        "image and text",
        lambda batch, size: {**tokens(batch, size), **_PIXELS(batch, 0)},
        text_config=_TEXT,
        vision_config={**_ENCODER, "image_size": 64, "patch_size": 16},
    ),
    "SegFormer": hugging_face(
        "SegformerForSemanticSegmentation", "segmentation", _PIXELS, depths=[1] * 4
    ),
    "DETR": hugging_face(
        "DetrForObjectDetection",
        "detection",
        _PIXELS,
        backbone_config={**_SMALL_RESNET, "out_features": ["stage4"]},
        num_queries=5,
        **_BOTH,
    ),
}


def call(model, example):
    transformers.set_seed(0)
    return model(**example) if isinstance(example, dict) else model(*example)


def run(model, example):
    """All float outputs as one vector."""
    return as_vector(call(model, example))


def as_vector(output):
    tensors = [t for t in tree_leaves(output) if torch.is_tensor(t) and t.is_floating_point()]
    return torch.cat([tensor.flatten() for tensor in tensors])


def comparable(model, example):
    """A detector's boxes vary in number, so take the output of its dense head."""
    if model.training or not hasattr(model, "backbone") or not hasattr(model, "transform"):
        return run(model, example)
    outputs, head = [], getattr(model, "rpn", model).head
    with head.register_forward_hook(lambda module, args, output: outputs.append(output)):
        run(model, example)
    return as_vector(outputs)


def warmed(architecture):
    """Give batch norms statistics, and layers that start at zero something to quantize."""
    transformers.set_seed(0)
    model = architecture.build().train()
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = None
        elif isinstance(module, nn.Linear) and not module.weight.any():
            module.reset_parameters()
    with torch.no_grad():
        run(model, architecture.inputs(16, 0))
    return model


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


class SixteenBits(Quantizer):
    """The same sites, ranges and folding, with 256 times as many codes."""

    def activation(self, context, site, *args):
        return super().activation(context, widened(site, 256), *args)

    def weight(self, context, site, *args):
        return super().weight(context, widened(site, 256), *args)


@torch.no_grad()
def errors(model, original, example, training):
    """Against float: at 8 bits, and at 16."""
    model, original = copy.deepcopy(model), copy.deepcopy(original)
    with qatsync.calibrate(model):
        run(model.train(training), example)
    expected = comparable(original.train(training), example)
    model.train(training)
    with computing_with(model, SixteenBits()):
        fine = relative_error(comparable(model, example), expected)
    return relative_error(comparable(model, example), expected), fine


def train_step(model, example):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    optimizer.zero_grad()
    run(model.train(), example).square().mean().backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    assert 0 < norm < torch.inf, f"the gradient's norm is {norm}"
    return {name for name, parameter in model.named_parameters() if parameter.grad is not None}


def examine(architecture):
    """Returns the trained model, and its errors against float."""
    original, example = warmed(architecture), architecture.inputs(4, 0)
    model = qatsync.prepare(copy.deepcopy(original), architecture.inputs(2, 0))
    with qatsync.calibrate(model):
        run(model, example)
    at_8, at_16 = zip(
        *(errors(model, original, example, mode) for mode in (False, True)), strict=True
    )
    trained = train_step(original, example)
    assert train_step(model, example) == trained, "other parameters got gradients than in float"
    qatsync.freeze(model, ranges=False)
    train_step(model, architecture.inputs(3, 1))
    with torch.no_grad():
        assert run(model.eval(), architecture.inputs(1, 1)).isfinite().all()
    return model, at_8[0], max(at_16)


def shapes(example):
    return [tensor.shape for tensor in tree_leaves(example)]


def exports(model, architecture):
    """Whether the file is written, agrees with the model, and runs at another batch and size."""
    example = architecture.inputs(2, 0)
    if architecture.inputs is annotated:  # lists of images, whose length the file fixes
        example = example[:1]
    with tempfile.TemporaryDirectory() as folder:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("always", "qatsync: (the file takes only|.* only zeros)")
                path = qatsync.export(model, example, Path(folder) / "model.onnx")
            exported = qatsync.load(path)
        except Exception as error:
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
            return "no"
        others = {"any size": architecture.inputs(3, 1), "any batch": architecture.inputs(3, 0)}
        if shapes(others["any size"]) == shapes(others["any batch"]):
            del others["any size"]
        for verdict, candidate in others.items():
            try:
                call(exported, candidate)
            except Exception:
                continue
            return verdict
        call(exported, example)
        return "one shape"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default, all")
    parser.add_argument("--export", action="store_true", help="export too, which is slow")
    options = parser.parse_args()
    if unknown := set(options.names) - set(ARCHITECTURES):
        parser.error(f"unknown: {', '.join(unknown)}; the names are {', '.join(ARCHITECTURES)}")
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "qatsync")
    print("| Model | From | Task | Sites | Quantized MACs | Error | At 16 bits | Exports |")
    print("|---|---|---|--:|--:|--:|--:|---|")
    failures = 0
    for name in options.names or ARCHITECTURES:
        architecture = ARCHITECTURES[name]
        try:
            model, at_8, at_16 = examine(architecture)
            share = qatsync.summary(model).quantized_share
            cells = [len(qatsync.ranges(model)), f"{share:.1%}", f"{at_8:.0%}", f"{at_16:.2%}"]
            cells.append(exports(model, architecture) if options.export else "not run")
        except Exception:
            traceback.print_exc(limit=-3)
            cells, failures = ["failed", "", "", "", ""], failures + 1
        row = [name, architecture.source, architecture.task, *cells]
        print("|", " | ".join(map(str, row)), "|", flush=True)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
