"""Float CIFAR-10 models from scratch, distilled from a fine-tuned one, with mixup and Muon.

    python -m benchmarks.accuracy.pretrain cifar10 resnet50/float.pth mobilenet_v2 efficientnet_b0

Each is saved as NAME.pth, in the form of the trainer's float.pth.
"""

import argparse
import dataclasses
from collections import defaultdict
from pathlib import Path

import torch

from benchmarks.accuracy import cifar
from benchmarks.accuracy.common import DEVICE, autocast, say
from qatsync.train import checkpoint
from qatsync.train.settings import Settings
from qatsync.train.world import Placement, joined


class Muon(torch.optim.Optimizer):
    """torch's own takes no convolutions, and no rate that changes under a CUDA graph."""

    def __init__(self, weights, lr, decay=0.1, momentum=0.9):
        by_shape = defaultdict(list)
        for weight in weights:
            by_shape[weight.shape].append(weight)
        groups = [{"params": each} for each in by_shape.values()]
        super().__init__(groups, {"lr": torch.tensor(lr, device=DEVICE)})
        self.decay, self.momentum = decay, momentum

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            weights, lr = group["params"], group["lr"]
            grads = torch.stack([weight.grad.flatten(1) for weight in weights])
            if "average" not in group:
                group["average"] = torch.zeros_like(grads)
            average = group["average"].lerp_(grads, 1 - self.momentum)
            # The factor gives an update the size that Adam's typically has.
            updates = _orthogonal(grads.lerp_(average, self.momentum)).float()
            updates *= 0.2 * max(updates.shape[1:]) ** 0.5 * lr
            kept = 1 - lr * self.decay
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(kept).sub_(update.view_as(weight))


def _orthogonal(x):
    """Five Newton-Schulz steps, with Keller Jordan's coefficients."""
    if x.shape[1] > x.shape[2]:
        return _orthogonal(x.mT).mT
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    return x


def optimizers_for(model, lr):
    pointwise = [p for p in model.parameters() if p.shape[2:] == (1, 1)]
    others = [p for p in model.parameters() if p.shape[2:] != (1, 1)]
    return Muon(pointwise, lr), cifar.adam(others, lr / 2)


def run(args, world):
    torch.manual_seed(0)
    teacher, about = cifar.load(args.teacher)
    data = cifar.Data(args.data, about, world, tune=True)
    descriptions = [dataclasses.replace(about, model=name) for name in args.models]
    models = [cifar.create(description).train() for description in descriptions]

    def step(images):
        share = torch.rand(len(images), 1, 1, 1, device=DEVICE).square() / 2
        images = images.lerp(images.roll(1, 0), share)
        with autocast(), torch.no_grad():
            taught = teacher(images)
        for model in models:
            with autocast():
                loss = cifar.distance(model(images), taught)
            loss.backward()

    steps = int(args.epochs * data.size / args.batch_size)
    optimizers = [each for model in models for each in optimizers_for(model, args.lr)]
    cifar.fit(step, optimizers, enumerate(data.batches(steps, args.batch_size, 0)), steps)
    for model, description in zip(models, descriptions, strict=True):
        torch.optim.swa_utils.update_bn(data.images(min(steps, 30), 1), model)  # without mixup
        content = {"model": model.state_dict(), "description": description.to_dict()}
        checkpoint.save(content, [Path(f"{description.model}.pth")])
        say(model=description.model, holdout=data.accuracy(data.logits(model.eval())))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds train/ and test/")
    parser.add_argument("teacher", type=Path, help="a float.pth, whose image size is used")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--epochs", type=float, default=50)
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--batch-size", type=int, default=512)
    with joined(Settings(device=DEVICE), Placement()) as world:
        run(parser.parse_args(), world)


if __name__ == "__main__":
    main()
