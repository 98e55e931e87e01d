"""What `qatsync train` loses when it is given only data, weights, a recipe and the epochs.

    python -m benchmarks.accuracy.trainer_defaults cifar10 efficientnet_b0.pth --recipe int8 w4a4
    python -m benchmarks.accuracy.trainer_defaults cifar10 resnet18/float.pth mobilenet_v2.pth

Weights that end in :RECIPE get only that recipe. Each case is a process of its own, and prints its
line when it ends. docs/accuracy.md says how to make the float weights. Any other flag goes to the
trainer.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from benchmarks.accuracy.common import say


def cases(args):
    for each in args.weights:
        weights, colon, own = each.rpartition(":")
        is_own = colon and Path(weights).is_file()
        for recipe in [own] if is_own else args.recipe:
            for seed in args.seed:
                yield {"weights": weights if is_own else each, "recipe": recipe, "seed": seed}


def top1_of_each_row(case, flags, log):
    typed = [f"--{name}={value}" for name, value in case.items()]
    with tempfile.TemporaryDirectory() as folder, log.open("w") as file:
        command = [sys.executable, "-um", "qatsync", "train", *typed, *flags]
        start = time.perf_counter()
        if subprocess.call([*command, f"--output-dir={folder}"], stdout=file, stderr=file):
            return case | {"failed": log.read_text()[-500:]}
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        rows = {line["model"]: line["top1"] for line in lines if line["event"] == "result"}
    return case | rows | {"seconds": time.perf_counter() - start}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("data", help="holds train/ and test/")
    parser.add_argument("weights", nargs="+")
    parser.add_argument("--recipe", nargs="+", default=["w4a4"])
    parser.add_argument("--seed", nargs="+", type=int, default=[0])
    parser.add_argument("--jobs", type=int, default=1, help="cases to run side by side")
    parser.add_argument("--logs", type=Path, help="a folder in which to keep each case's output")
    args, others = parser.parse_known_args()
    flags, has_failed = [f"--data-path={args.data}", "--epochs=5", *others], False
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as pool:
        (logs := args.logs or Path(scratch)).mkdir(parents=True, exist_ok=True)
        runs = [
            pool.submit(top1_of_each_row, case, flags, logs / f"case-{number}.log")
            for number, case in enumerate(cases(args))
        ]
        for run in as_completed(runs):
            say(**run.result())
            has_failed |= "failed" in run.result()
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
