"""CNNs in an ordinary loop, with and without use_cuda_graphs: python -m benchmarks.speed.loop

An eager step follows the host's speed, which drifts. So here all variants of a model share one
process, and take turns.
"""

import argparse
import statistics

import torch

from benchmarks.speed.cases import Case
from benchmarks.speed.measure import Run, gpu_clock, milliseconds
from benchmarks.speed.models import CNNS


def variants(model, target):
    """A name and a step for each."""
    for tool, frozen in ("float", False), ("folded", True), (target, True), (target, False):
        name = f"{target}, {'frozen' if frozen else 'live'}" if tool == target else tool
        eager, replayed = (
            Run(Case(model, tool, frozen, False), 64, 224, None, "cuda") for _ in "ab"
        )
        eager.warm_up()
        yield name, eager.step
        if tool == target:
            yield f"{name}, use_cuda_graphs", replayed.with_cuda_graphs()
        else:
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                replayed.warm_up()
                replay = replayed.captured()
            torch.cuda.synchronize()
            yield f"{name}, whole step in a graph", replay


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=CNNS)
    parser.add_argument("--target", default="onnxruntime")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    torch.set_num_threads(1)
    for model in args.models:
        steps = dict(variants(model, args.target))
        rounds = [
            [milliseconds(step, gpu_clock, rounds=1, steps=5) for step in steps.values()]
            for _ in range(args.rounds + 1)
        ]
        times = [statistics.median(each[1:]) for each in zip(*rounds, strict=True)]
        for name, each in zip(steps, times, strict=True):
            print(f"{model:16}{name:42}{each:7.1f} ms{each / times[0]:6.2f}x", flush=True)


if __name__ == "__main__":
    main()
