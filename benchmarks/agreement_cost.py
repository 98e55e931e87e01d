"""The collectives that qatsync adds to a step, counted on two ranks, and a model of their time.

    python -m benchmarks.agreement_cost

The time is computed, not measured: a tree all-reduce of b bytes over N ranks is taken to cost
2 * log2(N) * latency + 2 * b / bandwidth. Pass your own network's figures.
"""

import argparse
import math
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
import torchvision
import transformers

import qatsync

RANKS = (2, 8, 64, 256, 1024)


def models():
    images = torch.randn(2, 3, 32, 32)
    yield "ResNet-50", torchvision.models.resnet50(), images
    yield "MobileNetV2", torchvision.models.mobilenet_v2(), images
    bert = transformers.BertForSequenceClassification(transformers.BertConfig())
    yield "BERT-base", bert, torch.randint(1000, (2, 8))


def message_sizes(model, x):
    """The bytes of each all-reduce in one step. With no wrapper, all of them are ours."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        output = model(x)
        getattr(output, "logits", output).sum().backward()
        optimizer.step()
    return [call.args[0].nbytes for call in all_reduce.call_args_list]


def milliseconds(sizes, ranks, options):
    hops = 2 * math.log2(ranks) * options.latency * 1e-3
    return sum(hops + 2 * size / (options.bandwidth * 1e6) for size in sizes)


def rows(options):
    for name, model, x in models():
        gradients = [sum(parameter.nbytes for parameter in model.parameters())]
        qatsync.prepare(model, x)
        found = {"gradients, as one message": gradients}
        if any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules()):
            found["live batch norm and ranges"] = message_sizes(model, x)
        qatsync.freeze(model, ranges=False)
        found["ranges"] = message_sizes(model, x)
        for what, sizes in found.items():
            times = " | ".join(f"{milliseconds(sizes, n, options):.2f}" for n in RANKS)
            yield f"| {name} | {what} | {len(sizes)} | {sum(sizes):,} | {times} |"


def rank_main(rank, folder, options):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    header = ["Model", "Messages for", "Collectives", "Bytes", *(f"{n:,} ranks" for n in RANKS)]
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|", *rows(options)]
    if rank == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--latency", type=float, default=5.0, help="of one hop, in microseconds")
    parser.add_argument("--bandwidth", type=float, default=25.0, help="of one link, in GB/s")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank_main, (folder, parser.parse_args()), nprocs=2)


if __name__ == "__main__":
    main()
