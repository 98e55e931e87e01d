"""QAT of a CIFAR-10 classifier by qatsync or by Brevitas, on the same data and steps.

    python -m benchmarks.accuracy.images cifar10 runs/resnet18/float.pth --recipe w4a4 --epochs 8

float.pth is what `qatsync train --float-epochs N` wrote. Both tools distil from that model and
re-estimate batch norm. Brevitas quantizes only weights and the inputs of layers.
"""

import argparse
import copy
from pathlib import Path

import torch
from torch import nn

import qatsync
from benchmarks.accuracy.common import DEVICE, autocast, exported, rate, say, shuffled
from qatsync.train import checkpoint, zoo
from qatsync.train.classifier import Description
from qatsync.train.data import folder
from qatsync.train.data.feed import Feed
from qatsync.train.data.holdout import hold_out
from qatsync.train.graph import GraphedStep
from qatsync.train.settings import Settings
from qatsync.train.world import Placement, joined


def ours(model, recipe, batches):
    qatsync.prepare(model, batches[0][:2], recipe)
    with qatsync.calibrate(model, "minmax" if recipe == "int8" else "mse"):
        for images in batches:
            model(images)
    return model


def brevitas(model, recipe, batches):
    from brevitas import nn as qnn
    from brevitas import quant

    layers = [(n, m) for n, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    signed = _signed_inputs(model, layers, batches[0])
    for index, (name, old) in enumerate(layers):
        bits = 8 if recipe == "int8" or index in (0, len(layers) - 1) else 4
        formats = {
            "bias": old.bias is not None,
            "weight_quant": quant.Int8WeightPerChannelFloat,
            "weight_bit_width": bits,
            "input_quant": quant.Int8ActPerTensorFloat
            if signed[name]
            else quant.Uint8ActPerTensorFloat,
            "input_bit_width": bits,
            "input_collect_stats_steps": len(batches),
            "input_high_percentile_q": 99.999 if bits == 8 else 99.9,
        }
        if isinstance(old, nn.Linear):
            new = qnn.QuantLinear(old.in_features, old.out_features, **formats)
        else:
            sizes = old.in_channels, old.out_channels, old.kernel_size, old.stride, old.padding
            new = qnn.QuantConv2d(*sizes, groups=old.groups, **formats)
        new.to(old.weight.device, memory_format=torch.channels_last)
        new.weight.data.copy_(old.weight)
        if old.bias is not None:
            new.bias.data.copy_(old.bias)
        model.set_submodule(name, new)
    with torch.no_grad():
        for images in [*batches, batches[0]]:
            model.train()(images[:64])
    return model


def _signed_inputs(model, layers, images):
    signed = {}
    hooks = [
        layer.register_forward_pre_hook(
            lambda _, x, n=name: signed.update({n: bool(x[0].min() < 0)})
        )
        for name, layer in layers
    ]
    with torch.no_grad():
        model.eval()(images)
    for hook in hooks:
        hook.remove()
    return signed


def fit(model, teacher, batches, steps, lr):
    now = torch.tensor(lr, device=DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), now, fused=True, capturable=DEVICE == "cuda")

    def step(given):
        optimizer.zero_grad()
        with autocast():
            with torch.no_grad():
                taught = teacher(given[0].images)
            loss = qatsync.distillation_loss(model(given[0].images), taught)
        loss.backward()
        optimizer.step()

    run = GraphedStep(step, print) if DEVICE == "cuda" else step
    model.train()
    for index, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"].fill_(lr * rate(index, steps))
        run([batch])


def reestimate(model, batches, tool):
    if tool == "brevitas":
        return torch.optim.swa_utils.update_bn(batches, model)
    with qatsync.reestimate_batch_norm(model):
        for images in batches:
            model(images)


@torch.no_grad()
def accuracy(model, feed):
    hits = sum((model(images).argmax(1) == labels).sum() for images, labels in feed.validation())
    return 100 * hits.item() / len(feed.val.labels)


def feed_of(args, description, world):
    train, val = (
        folder.Folder(args.data / n, description.classes, print) for n in ("train", "test")
    )
    if args.tune:
        train, val = hold_out(train, len(train.labels) // 10)
    settings = Settings(augment="pad-crop-flip", random_erase=0.25, workers=4, eval_batch_size=250)
    how, layout = description.preprocessing, torch.channels_last
    feed = Feed(train, val, how, settings, world, lambda _: None, layout=layout)
    feed.fill_cache(2**32)
    return feed


def run(args, world):
    saved = checkpoint.read(args.weights)
    description = Description.from_dict(saved["description"])
    teacher = zoo.create(description.model, len(description.classes), description.options)
    teacher.load_state_dict(saved["model"])
    teacher.to(DEVICE, memory_format=torch.channels_last).eval()
    feed = feed_of(args, description, world)
    count = len(feed.train.labels)

    def batches(steps, seed):
        order = shuffled(count, args.batch_size, steps, seed).cpu().numpy()
        for first in range(0, steps, 50):  # another seed for the augmentation every so often
            yield from feed.training(list(order[first : first + 50]), 1000 * seed + first)

    ready = ours if args.tool == "qatsync" else brevitas
    torch.manual_seed(args.seed)
    model = ready(copy.deepcopy(teacher), args.recipe, [b.images for b in batches(4, 100)])
    result = {"float": accuracy(teacher, feed), "untrained": accuracy(model.eval(), feed)}
    steps = int(args.epochs * count / args.batch_size)
    fit(model, teacher, batches(steps, args.seed), steps, args.lr)
    reestimate(model, (b.images for b in batches(min(steps, 30), 101)), args.tool)
    result["qat"] = accuracy(model.eval(), feed)
    settings = {key: vars(args)[key] for key in ("recipe", "tool", "seed", "lr")}
    say(model=description.model, **settings, **result)
    if args.export:
        onnx, size = exported(model, next(feed.validation()).images[:2])
        say(model=description.model, **settings, exported=accuracy(onnx, feed), megabytes=size)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds train/ and test/")
    parser.add_argument("weights", type=Path)
    parser.add_argument("--recipe", default="int8", choices=["int8", "w4a4"])
    parser.add_argument("--tool", default="qatsync", choices=["qatsync", "brevitas"])
    parser.add_argument("--epochs", type=float, default=2)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tune", action="store_true", help="test on a tenth of the training data")
    parser.add_argument("--export", action="store_true", help="also test qatsync's ONNX file")
    with joined(Settings(device=DEVICE), Placement()) as world:
        run(parser.parse_args(), world)


if __name__ == "__main__":
    main()
