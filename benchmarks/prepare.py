"""Is ``prepare`` quick, and linear in the number of layers?

    python -m benchmarks.prepare

Times are CPU seconds on one thread, the best of two runs, after imports.
"""

import time
from functools import partial

import torch
import torchvision
from torch import nn

import qatsync


class Block(nn.Module):
    def __init__(self, relu=None):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), relu or nn.ReLU()

    def forward(self, x):
        return self.relu(self.norm(self.conv(x)) + x)


class Flat(nn.Module):
    """All ops in one forward, where blocks would have a few each."""

    def __init__(self, layers):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(layers))

    def forward(self, x):
        for conv in self.convs:
            x = torch.relu(conv(x) + conv(x))
        return x


def sharing_one_relu(layers):
    relu = nn.ReLU()
    return nn.Sequential(*(Block(relu) for _ in range(layers)))


STACKS = [
    ("residual blocks", lambda n: nn.Sequential(*(Block() for _ in range(n))), "onnxruntime"),
    ("one shared ReLU", sharing_one_relu, "onnxruntime"),
    ("one long forward", Flat, "tensorrt"),
]


def seconds(build, example, target="onnxruntime"):
    times = []
    for _ in range(2):
        model, start = build(), time.process_time()
        qatsync.prepare(model, example, target=target)
        times.append(time.process_time() - start)
    return min(times)


def main():
    torch.set_num_threads(1)
    for batch in 1, 2:
        took = seconds(torchvision.models.resnet50, torch.randn(batch, 3, 224, 224))
        print(f"ResNet-50, batch {batch} at 224 px: {took:.2f} s")
    sizes, x = (50, 200, 800), torch.randn(2, 4, 4, 4)
    print("\n| ms per layer | target |", " | ".join(f"{size} layers" for size in sizes), "|")
    print("|---|---|--:|--:|--:|")
    for name, build, target in STACKS:
        costs = [seconds(partial(build, size), x, target) / size for size in sizes]
        print(f"| {name} | {target} |", " | ".join(f"{1e3 * c:.1f}" for c in costs), "|")


if __name__ == "__main__":
    main()
