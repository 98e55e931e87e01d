"""Tiny models and folders, and ways to run the command in this process or in real ones."""

import json
import multiprocessing
import os
import sys
import tempfile

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision import datasets, transforms

from qatsync import cli

CLASSES = ("blue", "green", "red")
MODELS = "tests.train.helpers"
# Each epoch ends on a smaller batch, and each of QAT's freezes something more.
PHASES = """--cache-dataset --float-epochs 1 --epochs 3 --num-observer-update-epochs 2
    --num-batch-norm-update-epochs 1 --lr-scheduler cosine --global-batch-size 6 --lr 0.01"""


def tiny(num_classes, dropout=0.2):
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(8, num_classes),
    )


def steady(num_classes):
    return tiny(num_classes, dropout=0.0)


def exact(num_classes):
    """Without dropout and in float64, for comparing worker counts."""
    return steady(num_classes).double()


def seven_classes():
    return tiny(7)


def make_folder(root, train=15, val=7, classes=CLASSES, val_name="val"):
    """Noisy images of unlike sizes, each class strongest in its own colour channel."""
    random = np.random.default_rng(0)
    for split, count in (("train", train), (val_name, val)):
        for label, name in enumerate(classes):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = random.integers(0, 140, (*random.integers(10, 15, 2), 3))
                pixels[..., 2 - label % 3] += 110
                Image.fromarray(pixels.astype(np.uint8)).save(root / split / name / f"{index}.png")
    return root


def read_split(root, resize=8, crop=8, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    """Images and labels, loaded without qatsync's code."""
    steps = [transforms.Resize(resize), transforms.CenterCrop(crop), transforms.ToTensor()]
    found = datasets.ImageFolder(
        root, transforms.Compose([*steps, transforms.Normalize(mean, std)])
    )
    return torch.stack([image for image, _ in found]), torch.tensor(found.targets)


def arguments(data, output, extra="", model="tiny"):
    """A short run. Later flags override earlier ones."""
    batch = "" if "--global-batch-size" in extra else "-b 8"
    flags = f"""--model {MODELS}:{model} --image-size 8 --device cpu -j 0 {batch} --epochs 2
        --lr 0.05 --num-calibration-batches 2 --num-observer-update-epochs 1 --no-export
        --no-float-if-faster {extra}"""
    return ["train", "--data-path", str(data), "--output-dir", str(output), *flags.split()]


def train(data, output, extra="", model="tiny"):
    assert cli.main(arguments(data, output, extra, model)) == 0


def load(path):
    return torch.load(path, weights_only=True)


def records(output, event):
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["event"] == event]


def results(output):
    return {line["model"]: line for line in records(output, "result")}


def assert_same_run(first, second, tolerance=0.0, name="checkpoint.pth"):
    first, second = load(first / name), load(second / name)
    assert first["progress"]["step"] == second["progress"]["step"] > 0
    for entry in (lambda c: c["model"], lambda c: c["optimizer"]["state"]):
        torch.testing.assert_close(entry(first), entry(second), rtol=0, atol=tolerance)


def _child(argv, environment, log, before):
    os.setpgid(0, 0)
    os.environ.update(environment, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if before:
        before()
    sys.exit(cli.main(argv))


class Ranks:
    """The command on real processes, set up as torchrun would, but without its start-up time.

    ``before`` runs first in each process, and is how a test plants a fault.
    """

    def __init__(self, argv, count=1, before=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["qatsync.train.trainer", "torch._dynamo"])
        self._scratch = tempfile.TemporaryDirectory()
        self._log = os.path.join(self._scratch.name, "log")
        open(self._log, "w").close()
        argv = [*argv, "--dist-url", f"file://{self._scratch.name}/store"]
        self.processes = []
        for rank in range(count):
            names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count}
            environment = {name: str(value) for name, value in names.items()}
            process = context.Process(target=_child, args=(argv, environment, self._log, before))
            process.start()
            self.processes.append(process)

    def wait(self, timeout=120):
        try:
            for process in self.processes:
                process.join(timeout)
            return [process.exitcode for process in self.processes]
        finally:
            self.kill()

    def succeed(self, timeout=120):
        assert set(self.wait(timeout)) == {0}, self.output
        return self.output

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()

    @property
    def output(self):
        with open(self._log) as file:
            return file.read()
