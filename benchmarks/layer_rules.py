"""Which convolutions does ONNX Runtime run slower as integers? The target's rules rest on this.

    python benchmarks/layer_rules.py

Each layer gets an input of its own, and `qatsync.benchmark` times its kernel in both files. The
time saved and the conversions around the layers are for each element, in float multiply-adds.
"""

import torch
from torch import nn

import qatsync
from qatsync.capture.graph import module_of

# The layer, and the size of its input.
LAYERS = {
    "dense": (nn.Conv2d(64, 64, 3, 1, 1), (20, 20)),
    "pointwise": (nn.Conv2d(64, 128, 1), (28, 28)),
    "thin": (nn.Conv2d(16, 16, 3, 1, 1), (56, 56)),
    "depthwise": (nn.Conv2d(96, 96, 3, 1, 1, groups=96), (56, 56)),
    "depthwise_16": (nn.Conv2d(16, 16, 3, 1, 1, groups=16), (56, 56)),
    "depthwise_36": (nn.Conv2d(36, 36, 3, 1, 1, groups=36), (56, 56)),
    "groups_of_4": (nn.Conv2d(128, 128, 3, 1, 1, groups=32), (20, 20)),
    "groups_of_16": (nn.Conv2d(128, 128, 3, 1, 1, groups=8), (20, 20)),
    "grey_stem": (nn.Conv2d(1, 32, 3, 1, 1), (64, 64)),
    "rgb_stem": (nn.Conv2d(3, 16, 3, 2, 1), (160, 160)),
    "rgb_stem_7x7": (nn.Conv2d(3, 64, 7, 2, 3), (80, 80)),
    "rgb_patches": (nn.Conv2d(3, 192, 16, 16), (128, 128)),
    "audio_stem": (nn.Conv1d(1, 64, 10, 5), (16000,)),
    "video_stem": (nn.Conv3d(3, 32, 3, 1, 1), (4, 24, 24)),
    "dense_3d": (nn.Conv3d(32, 32, 3, 1, 1), (4, 10, 10)),
    "depthwise_3d": (nn.Conv3d(32, 32, 3, 1, 1, groups=32), (4, 14, 14)),
    "groups_of_4_3d": (nn.Conv3d(64, 64, 3, 1, 1, groups=16), (4, 10, 10)),
    "groups_of_16_3d": (nn.Conv3d(64, 64, 3, 1, 1, groups=4), (4, 10, 10)),
}


class SideBySide(nn.ModuleDict):
    def forward(self, inputs):
        return [layer(x) for layer, x in zip(self.values(), inputs, strict=True)]


def main():
    model = SideBySide({name: layer for name, (layer, _) in LAYERS.items()}).eval()
    inputs = [torch.randn(1, layer.in_channels, *size) for layer, size in LAYERS.values()]
    qatsync.prepare(model, inputs)
    with qatsync.calibrate(model):
        outputs = model(inputs)
    result = qatsync.benchmark(model, inputs, seconds=0, dynamic_axes={})
    plan = model._qatsync.plan
    nodes = {module_of(key.path): node for key, node in plan.graph.nodes.items()}
    rows = {row.name.partition(":")[0]: row for row in result.rows}
    unit = rows["dense"].float_ms / nodes["dense"].macs
    print("| Layer | Speed-up | Saved for each output | By the rules |\n|---|--:|--:|--:|")
    for name in LAYERS:
        before, after, node = rows[name].float_ms, rows[name].quantized_ms, nodes[name]
        saved = (before - after) / unit, plan.target.time_saved(node, can_pad=False)
        measured, ruled = (time / node.outputs for time in saved)
        print(f"| {name} | {before / after:.2f} | {measured:.0f} | {ruled:.0f} |")
    entering, leaving = (sum(x.numel() for x in each) for each in (inputs, outputs))
    counts = {"QuantizeLinear": entering, "DequantizeLinear": leaving}
    for row in result.rest:
        count = counts.get(row.name, entering + leaving)
        print(f"{row.name}: {max(row.float_ms, row.quantized_ms) / count / unit:.0f}")


if __name__ == "__main__":
    main()
