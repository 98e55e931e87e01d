"""Time a QAT step beside float and the peers: python -m benchmarks.speed -o speed.jsonl

Each case has a process of its own. They compile side by side, and are then timed one at a time.
The peers come from `pip install torchao nvidia-modelopt nncf aimet-torch`.
One that fails is listed as failed.
"""

import argparse
import json
import multiprocessing
import os
import time
import warnings
from fnmatch import fnmatchcase

os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("NNCF_CI", "1")  # turns its telemetry off
os.environ.setdefault("NNCF_EXTENSION_LOAD_TIMEOUT", "600")

import torch

from benchmarks.speed import table
from benchmarks.speed.cases import all_cases
from benchmarks.speed.measure import Run


def work(case, args, pipe, cores, memory):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("high")
    try:
        if args.device == "cuda":
            # A graph cannot be captured from gradients that were made on the default stream.
            torch.cuda.set_stream(torch.cuda.Stream())
        run = Run(case, args.batch, args.size, args.depth, args.device)
        start = time.process_time()
        _warm_up(run, memory)
        cores.release()
        pipe.send({"warm_up_s": time.process_time() - start})
        pipe.recv()
        pipe.send(run.measure(args.profile and case.tool in args.profile))
        if args.device == "cuda":
            pipe.send(run.measure_graph())
    except Exception as error:
        cores.release()
        pipe.send({"error": f"{type(error).__name__}: {str(error).strip()[:300]}"})
    os._exit(0)


def _warm_up(run, memory):
    """Eager cases take turns at the GPU's memory. One that compiles waits if it finds none."""
    while True:
        try:
            if run.case.compiled:
                return run.warm_up()
            with memory:
                return run.warm_up()
        except torch.OutOfMemoryError:
            pass
        torch.cuda.empty_cache()
        time.sleep(2)


def receive(pipe, deadline):
    try:
        return pipe.recv() if pipe.poll(max(deadline - time.time(), 0)) else {"error": "too slow"}
    except EOFError:
        return {}


def run_together(cases, args):
    context = multiprocessing.get_context("fork")
    cores, memory = context.Semaphore(os.cpu_count()), context.Semaphore(2)
    deadline, started = time.time() + args.patience, []
    for case in cases:
        cores.acquire(timeout=max(deadline - time.time(), 0))
        ours, theirs = context.Pipe()
        process = context.Process(target=work, args=(case, args, theirs, cores, memory))
        process.start()
        theirs.close()
        started.append((case, process, ours))
    results = [receive(pipe, deadline) for _, _, pipe in started]
    for (_, process, _), result in zip(started, results, strict=True):
        if "warm_up_s" not in result:
            process.kill()
    for (case, process, pipe), result in zip(started, results, strict=True):
        if "warm_up_s" in result:
            pipe.send("go")
            while "error" not in result and (more := receive(pipe, time.time() + 120)):
                result |= more
        process.kill()
        yield {"case": str(case), **result}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["*"], help="globs over MODEL/TOOL/NORM/MODE")
    parser.add_argument("-o", "--output", default="speed.jsonl", help="results are added to this")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--depth", type=int, help="layers of a transformer, for a quick look")
    parser.add_argument("--together", type=int, default=40, help="processes alive at one time")
    parser.add_argument("--patience", type=float, default=900, help="seconds for warming up")
    parser.add_argument("--profile", nargs="*", help="tools whose kernel times are kept")
    args = parser.parse_args()
    cases = [c for c in all_cases() if any(fnmatchcase(str(c), glob) for glob in args.cases)]
    # Whatever takes longest to warm up starts first.
    cases.sort(
        key=lambda c: (
            not c.compiled,
            c.model != "efficientnet_b0" or not c.compiled,
            c.tool != "nncf",
        )
    )
    for first in range(0, len(cases), args.together):
        for result in run_together(cases[first : first + args.together], args):
            print(table.line(result), flush=True)
            with open(args.output, "a") as file:
                print(json.dumps(result), file=file)


if __name__ == "__main__":
    main()
