"""Does the trainer's input pipeline keep up with its step?

    python benchmarks/trainer_input.py --data-path cifar10 --cache-dataset --model mobilenet_v2 \
        --image-size 64 --augment pad-crop-flip -b 256 --amp bf16 --no-compile

Takes the flags of ``qatsync train``. Times the trainer's own epoch loop on real data, and its bare
step on one batch that is already on the device, in turns. Batch norm is frozen, which makes the
step as short as it gets.
"""

import argparse
import dataclasses
import statistics
import time

import torch

import qatsync
from qatsync.train import flags
from qatsync.train.epoch import train_epoch
from qatsync.train.job import Job
from qatsync.train.resolve import resolve
from qatsync.train.world import Placement, joined


def seconds(action, device):
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    action()
    wait()
    return time.perf_counter() - start


def measure(job, steps, rounds):
    size = job.batching.global_size
    plan = job.batching.plan(job.train_size, 0)[-steps:]
    shares = [share for step in plan for share in step.shares]
    batch = list(job.feed.training(plan[0].shares, 0))

    def real():
        job.progress.position = job.batching.epoch_length(job.train_size) - len(plan) * size
        train_epoch(job, "real data")

    def synthetic():
        for _ in plan:
            job.stepper(batch, size, 1e-6, usual=True)

    def input_alone():
        for _ in job.feed.training(shares, 0):
            pass

    real()  # compiles and captures
    actions = {"real data": real, "synthetic data": synthetic, "input alone": input_alone}
    times = {name: [] for name in actions}
    for _ in range(rounds):
        for name, action in actions.items():
            times[name].append(seconds(action, job.world.device) / len(plan))
    return {name: statistics.median(seen) for name, seen in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    flags.add_arguments(parser)
    parser.add_argument("--steps", type=int, default=100, help="per round, at most an epoch")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    settings = dataclasses.replace(
        resolve(vars(args)), output_dir="", drop_last=True, checkpoint_every=0, lr=1e-6
    )
    with joined(settings, Placement()) as world:
        job = Job(settings, world)
        if settings.cache_dataset:
            print(f"filling the cache: {seconds(job.fill_cache, world.device):.1f} s")
        job.log.status = lambda *_: None
        job.progress.phase = "qat"
        qatsync.freeze(job.model, ranges=False)
        times = measure(job, args.steps, args.rounds)
    size = job.batching.global_size
    for name, step in times.items():
        print(f"{name:<16}{1000 * step:8.2f} ms a step{size / step:10.0f} images/s")
    print(f"real / synthetic rate: {times['synthetic data'] / times['real data']:.0%}")
    replays = bool(job.stepper.graphs and job.stepper.graphs.recordings())
    print(f"CUDA graph: {'the whole step' if job.stepper.captured else replays and 'the model'}")


if __name__ == "__main__":
    main()
