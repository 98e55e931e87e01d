"""Accuracy without training, on data that was not tuned on.

    python -m benchmarks.accuracy.tuned DATA resnet18 resnet50 --recipe int8 w4a8 --export
    python -m benchmarks.accuracy.tuned DATA distilbert --export
    python -m benchmarks.accuracy.tuned DATA smollm2 --recipe int8 int4-weight-only --export

`--tool` takes the baselines and the peers, which have to be installed. tasks.py describes DATA.
"""

import argparse
import copy
import itertools
import time
from pathlib import Path

import torch

import qatsync
from benchmarks.accuracy import diagnosis, tasks
from benchmarks.accuracy.common import DEVICE, combinations, exported, say
from benchmarks.accuracy.tuned_peer import autoround, brevitas, llm_compressor, nncf


def tuned(model, batches, recipe):
    print(qatsync.tune(qatsync.prepare(model, batches[0], recipe), batches), flush=True)
    return model


def calibrated(model, batches, recipe):
    diagnosis.calibrate(qatsync.prepare(model, batches[0], recipe), batches)
    return model


TOOLS = {
    "float": lambda model, *_: model,
    "calibrate": calibrated,
    "tune": tuned,
    "brevitas": brevitas,
    "nncf": nncf,
    "llm-compressor": llm_compressor,
    "autoround": autoround,
}


def measure(task, tool, recipe, export):
    """On a GPU the time is the clock's, and on a CPU the process's."""
    clock = time.perf_counter if DEVICE == "cuda" else time.process_time
    model, start = copy.deepcopy(task.model), clock()
    model = TOOLS[tool](model, task.batches, recipe)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    figures = {"seconds": clock() - start}
    if export and tool in ("calibrate", "tune"):
        model, figures["mb"] = exported(model, task.batches[0])
    return figures | task.score(model)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="+", choices=tasks.NAMES)
    parser.add_argument("--recipe", nargs="+", default=["int8"])
    parser.add_argument("--tool", nargs="+", default=["tune"], choices=TOOLS)
    parser.add_argument("--batches", type=int, help="to tune on")
    parser.add_argument("--tests", type=int, help="batches to score on")
    parser.add_argument("--sample", nargs="+", type=int, default=[0], help="of data to tune on")
    parser.add_argument("--export", action="store_true", help="score the file on ONNX Runtime")
    args = parser.parse_args()
    for name, sample in itertools.product(args.models, args.sample):
        task = tasks.load(name, args.data, args.batches, args.tests, sample)
        for case in combinations(args, "recipe", "tool"):
            say(model=name, sample=sample, **case, **measure(task, **case, export=args.export))


if __name__ == "__main__":
    main()
