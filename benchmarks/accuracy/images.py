"""QAT of a CIFAR-10 classifier by qatsync or by Brevitas, on the same data and steps.

    python -m benchmarks.accuracy.images cifar10 resnet18/float.pth --recipe w4a4 --seed 0 1 2

Both tools distil from the float model. Batch norm is live for the first --live of the steps, is
then re-estimated, and is frozen for the rest. Brevitas quantizes only weights and the inputs of
layers. Flags with several values run every combination.
"""

import argparse
import copy
import itertools
import time
from pathlib import Path

import torch
from torch import nn

import qatsync
from benchmarks.accuracy import cifar
from benchmarks.accuracy.common import DEVICE, autocast, combinations, exported, say
from qatsync import Activations, Recipe, Weights
from qatsync.train.settings import Settings
from qatsync.train.world import Placement, joined

# What the named recipes were compared with.
RIVALS = {
    "int8-learned": Recipe(activations=Activations(learned=True)),
    "w4a8-fixed": Recipe(Weights(4)),
    "w4a4-fixed": Recipe(Weights(4), Activations(4), first_and_last=Recipe()),
}


def ours(model, recipe, calibration, batches):
    qatsync.prepare(model, batches[0][:2], RIVALS.get(recipe, recipe))
    with qatsync.calibrate(model, calibration):
        for images in batches:
            model(images)
    return model


class _ValuesOnly(nn.Module):
    """A Brevitas layer without the scale of its output, whose check would wait for the GPU."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        layer = self.layer
        x, weight = layer.input_quant(x).value, layer.quant_weight().value
        return layer.inner_forward_impl(x, weight, layer.bias)


def brevitas(model, recipe, calibration, batches):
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
        model.set_submodule(name, _ValuesOnly(new))
    with torch.no_grad():
        for images in [*batches, batches[0]]:
            in_training(model, frozen=True)(images[:64])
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


def in_training(model, frozen):
    """Without dropout and stochastic depth, which would add more noise than rounding does."""
    for module in model.train().modules():
        is_random = type(module).__name__ in ("Dropout", "StochasticDepth")
        if is_random or (frozen and isinstance(module, nn.BatchNorm2d)):
            module.eval()
    return model


def reestimate(model, images, tool):
    if tool == "brevitas":
        return torch.optim.swa_utils.update_bn(images, model)
    with qatsync.reestimate_batch_norm(model):
        for each in images:
            model(each)


def train(model, teacher, data, args, tool, recipe, lr, live, seed, **_):
    def step(images):
        with autocast():
            with torch.no_grad():
                taught = teacher(images)
            loss = cifar.distance(model(images), taught)
        loss.backward()

    steps = int(args.epochs * data.size / args.batch_size)
    batches = enumerate(data.batches(steps, args.batch_size, seed))
    optimizers = [cifar.adam(model.parameters(), lr)]
    if live:
        in_training(model, frozen=False)
        cifar.fit(step, optimizers, itertools.islice(batches, int(live * steps)), steps)
        reestimate(model, data.images(min(steps, 30), 101), tool)
    if tool == "qatsync":
        qatsync.freeze(model, ranges=recipe == "int8")
    in_training(model, frozen=True)
    cifar.fit(step, optimizers, batches, steps)


def run(args, world):
    teacher, description = cifar.load(args.weights)
    data = cifar.Data(args.data, description, world, args.held_out)
    exact, to_export = data.logits(teacher), []
    for case in combinations(args, "tool", "recipe", "calibration", "live", "lr", "seed"):
        start = time.perf_counter()
        torch.manual_seed(case["seed"])
        ready = ours if case["tool"] == "qatsync" else brevitas
        images = list(data.images(4, 200 + case["seed"]))
        model = ready(copy.deepcopy(teacher), case["recipe"], case["calibration"], images)
        result = {"float": data.accuracy(exact), "before": data.accuracy(data.logits(model.eval()))}
        train(model, teacher, data, args, **case)
        logits = data.logits(model.eval())
        result |= {"qat": data.accuracy(logits), "kl": cifar.distance(logits, exact).item()}
        say(model=description.model, **case, **result, seconds=time.perf_counter() - start)
        to_export += [(case, model)] * (args.export and ready is ours)
    torch.cuda.empty_cache()
    for case, model in to_export:
        onnx, size = exported(model, images[0][:2])
        say(model=description.model, **case, exported=data.accuracy(data.logits(onnx)), mb=size)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds train/ and test/")
    parser.add_argument("weights", type=Path, help="a float.pth")
    parser.add_argument("--tool", nargs="+", default=["qatsync"], choices=["qatsync", "brevitas"])
    parser.add_argument("--recipe", nargs="+", default=["int8"], help=f"also {', '.join(RIVALS)}")
    parser.add_argument("--calibration", nargs="+", default=["percentile"])
    parser.add_argument("--live", nargs="+", type=float, default=[0], help="a share of the steps")
    parser.add_argument("--lr", nargs="+", type=float, default=[1e-4])
    parser.add_argument("--seed", nargs="+", type=int, default=[0])
    parser.add_argument("--epochs", type=float, default=2)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--held-out", action="store_true", help="test on held-out training images")
    parser.add_argument("--export", action="store_true", help="also test qatsync's ONNX file")
    with joined(Settings(device=DEVICE), Placement()) as world:
        run(parser.parse_args(), world)


if __name__ == "__main__":
    main()
