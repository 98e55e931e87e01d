"""What does a call of qatsync.DataParallel cost beyond the model, next to torch's wrapper?

    python benchmarks/data_parallel.py            # one GPU, named twice
    python benchmarks/data_parallel.py --smoke    # tiny, on the CPU, where torch's cannot run

For the overhead, each model is put behind a forward that does nothing. "No threads" is torch's
replicate, scatter and gather, and a call of ours whose replicas all run on the calling thread.
The second table has whole training steps. Times are medians in milliseconds.
"""

import argparse
import functools
import statistics
import time
import warnings

import torch
import torchvision
from torch import nn
from torch.nn.parallel import gather, replicate, scatter

import qatsync
from qatsync.data_parallel.threads import Threads


class Encoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed = nn.Embedding(20 * width, width)
        self.lstm = nn.LSTM(width, width, 2)
        self.project = nn.Linear(64, width)

    def forward(self, tokens, features):
        return self.lstm(self.embed(tokens.t()))[0], self.project(features)


class Hollow(nn.Module):
    """Holds a model that it never runs, and returns outputs that were made beforehand."""

    def __init__(self, model, shapes):
        super().__init__()
        device = next(model.parameters()).device

        @functools.cache
        def outputs(rows):
            made = [torch.zeros(shape, device=device, requires_grad=True) for shape in shapes(rows)]
            return tuple(made) if len(made) > 1 else made[0]

        self.model, self.outputs = model, outputs

    def forward(self, x, features=None):
        return self.outputs(x.shape[0])


def workloads(smoke):
    rows, pixels, width = (4, 32, 8) if smoke else (64, 224, 512)
    images = torch.randn(rows, 3, pixels, pixels)
    yield "ResNet-50", torchvision.models.resnet50(), (images,), lambda n: [(n, 1000)]
    inputs = torch.randint(20 * width, (256, 30)), torch.randn(256, 64)
    yield "LSTM", Encoder(width), inputs, lambda n: [(30, n, width), (n, width)]


def medians(calls, repeats, before=lambda: None):
    """The calls take turns, so that a change in the machine's speed hits all alike."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    times = {name: [] for name in calls}
    for _ in range(repeats + 2):
        for name, call in calls.items():
            before()
            wait()
            start = time.perf_counter()
            call()
            wait()
            times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(each[2:]) for name, each in times.items()}


def overheads(model, inputs, shapes, devices, repeats):
    hollow = Hollow(model, shapes)
    ours = qatsync.DataParallel(hollow, devices)

    def unthreaded():
        threaded, Threads.run = Threads.run, lambda self, jobs, *_: [job() for job in jobs]
        ours(*inputs)
        Threads.run = threaded

    calls = {"qatsync, no threads": unthreaded, "qatsync": lambda: ours(*inputs)}
    if devices[0] != "cpu":
        theirs = nn.DataParallel(hollow, devices)
        outputs = [hollow(*part) for part in scatter(inputs, devices)]
        calls["torch, no threads"] = lambda: (
            scatter(inputs, devices),
            replicate(hollow, devices, not torch.is_grad_enabled()),
            gather(outputs, devices[0]),
        )
        calls["torch"] = lambda: theirs(*inputs)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for weights, before in (("stepped", optimizer.step), ("unchanged", lambda: None)):
        row = medians(calls, repeats, before)
        if "torch" in row:
            row["ratio, no threads"] = row["qatsync, no threads"] / row["torch, no threads"]
            row["ratio"] = row["qatsync"] / row["torch"]
            row["qatsync / torch, no threads"] = row["qatsync"] / row["torch, no threads"]
        yield weights, row


def steps(model, inputs, devices, repeats):
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def step_of(wrapper):
        def step():
            optimizer.zero_grad()
            outputs = wrapper(*inputs)
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            sum(output.square().mean() for output in outputs).backward()
            optimizer.step()

        return step

    wrappers = {
        "unwrapped": model,
        "qatsync": qatsync.DataParallel(model, devices),
        "qatsync, sync=False": qatsync.DataParallel(model, devices, sync=False),
    }
    if devices[0] != "cpu":
        wrappers["torch"] = nn.DataParallel(model, devices)
    # One at a time: torch's wrapper may move an LSTM's weights, which ours would then follow.
    return {
        name: medians({name: step_of(wrapper)}, repeats)[name] for name, wrapper in wrappers.items()
    }


def show(title, rows):
    columns = list(next(iter(rows.values())))
    print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(f'{row[column]:.2f}' for column in columns)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--smoke", action="store_true", help="tiny inputs on the CPU")
    smoke = parser.parse_args().smoke
    if not smoke and not torch.cuda.is_available():
        parser.error("found no GPU; --smoke runs on the CPU")
    devices = ["cpu", "cpu"] if smoke else [0, 0]
    warnings.filterwarnings("ignore", "RNN module weights")
    print("CPU" if smoke else torch.cuda.get_device_name(), "with torch", torch.__version__)
    ready = [
        (name, model.to(devices[0]), tuple(x.to(devices[0]) for x in inputs), shapes)
        for name, model, inputs, shapes in workloads(smoke)
    ]
    rows = {
        f"{name}, weights {weights}": row
        for name, model, inputs, shapes in ready
        for weights, row in overheads(model, inputs, shapes, devices, 1 if smoke else 50)
    }
    show("Overhead per call", rows)
    repeats = 1 if smoke else 7
    show("Training step", {n: steps(model, x, devices, repeats) for n, model, x, _ in ready})


if __name__ == "__main__":
    main()
