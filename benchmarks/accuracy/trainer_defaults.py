"""What `qatsync train` loses when it is given only data, weights, a recipe and the epochs.

    python -m benchmarks.accuracy.trainer_defaults cifar10 efficientnet_b0.pth --recipe int8 w4a4
    python -m benchmarks.accuracy.trainer_defaults cifar10 resnet18/float.pth mobilenet_v2.pth

docs/accuracy.md says how to make those float weights. Any other flag goes to the trainer.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.accuracy.common import combinations, say
from qatsync import cli


def top1_of_each_row(data, weights, recipe, seed, flags):
    with tempfile.TemporaryDirectory() as folder:
        given = {"data-path": data, "weights": weights, "recipe": recipe, "seed": seed}
        typed = [f"--{name}={value}" for name, value in given.items()]
        if status := cli.main(["train", *typed, "--epochs=5", *flags, f"--output-dir={folder}"]):
            raise SystemExit(status)
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return {line["model"]: line["top1"] for line in lines if line["event"] == "result"}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("data", help="holds train/ and test/")
    parser.add_argument("weights", nargs="+")
    parser.add_argument("--recipe", nargs="+", default=["w4a4"])
    parser.add_argument("--seed", nargs="+", type=int, default=[0])
    args, flags = parser.parse_known_args()
    for case in combinations(args, "weights", "recipe", "seed"):
        say(**case, **top1_of_each_row(args.data, **case, flags=flags))


if __name__ == "__main__":
    main()
