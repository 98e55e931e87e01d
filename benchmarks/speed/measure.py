"""Warming up and timing one case."""

import statistics
import time
import warnings

import torch
from torch.nn import functional as F

import qatsync
from benchmarks.speed.models import CNNS, build, logits
from benchmarks.speed.tools import OURS, PEERS, TOOLS


class Run:
    """A whole training step: forward, backward, the optimizer, and whatever hooks that."""

    def __init__(self, case, batch, size, depth, device):
        torch.manual_seed(0)
        model, self.x, self.labels = build(case.model, batch, size, depth, device)
        model = TOOLS[case.tool](model, self.x, case.frozen)
        trained = [p for p in model.parameters() if p.is_floating_point()]
        self.case, self.device = case, device
        if case.model == "llama":
            self.optimizer = torch.optim.AdamW(
                trained, 1e-7, fused=True, capturable=device == "cuda"
            )
            self.model = model
            for layer in model.model.layers if case.compiled else ():
                layer.compile()
        else:
            self.optimizer = torch.optim.SGD(trained, lr=1e-7, momentum=0.9)
            self.model = torch.compile(model) if case.compiled else model
        self.autocast = device == "cuda" and case.model != "llama"

    def step(self):
        self.optimizer.zero_grad()
        with torch.autocast(self.device, torch.bfloat16, self.autocast, cache_enabled=False):
            loss = F.cross_entropy(logits(self.model(self.x)), self.labels)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def warm_up(self):
        """Compile whatever needs it, in bf16 or else float32, and give the memory back."""
        try:
            self.step()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            if self.case.tool not in PEERS:
                raise
            self.autocast = False
            self.step()
        self.optimizer.zero_grad()
        torch.cuda.empty_cache()

    def measure(self, profile):
        result = {"bf16": self.autocast or self.case.model == "llama"}
        self.step()
        if self.device == "cpu":
            return {**result, "plain": milliseconds(self.step, time.process_time)}
        torch.cuda.reset_peak_memory_stats()
        result["finite"] = self.step().isfinite().item()
        result["peak_mb"] = torch.cuda.max_memory_allocated() / 1e6
        result["plain"] = milliseconds(self.step, gpu_clock)
        if profile:
            result["kernels"] = _kernel_times(self.step)
        return result

    def measure_graph(self):
        if self.case.model == "llama" and self.case.compiled:
            return {}  # transformers makes another mask while a graph is captured, and recompiles
        result = {}
        if self.case.model in CNNS and self.case.tool in OURS and not self.case.compiled:
            result["replayed"] = milliseconds(self.with_cuda_graphs(), gpu_clock)
            qatsync.use_cuda_graphs(self.model, max_graphs=0)
        return {**result, "graph": milliseconds(self.captured(), gpu_clock)}

    def with_cuda_graphs(self):
        """The same step, once ``use_cuda_graphs`` has captured the model."""
        qatsync.use_cuda_graphs(self.model)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*without CUDA graphs")
            for _ in range(5):
                self.step()
        return self.step

    def captured(self):
        """The whole step as one graph, which is captured by hand."""
        self.optimizer.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self.step()
        graph.replay()
        return lambda run=self: graph.replay()  # the graph reads the run's memory


def gpu_clock():
    torch.cuda.synchronize()
    return time.perf_counter()


def milliseconds(step, clock, rounds=5, steps=3):
    times = []
    for _ in range(rounds):
        start = clock()
        for _ in range(steps):
            step()
        times.append((clock() - start) / steps * 1e3)
    return statistics.median(times)


def _kernel_times(step):
    """Each kernel's name, launches and total microseconds in one step, slowest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    rows = [(e.key[:200], e.count, e.device_time_total) for e in profile.key_averages()]
    return sorted((row for row in rows if row[2]), key=lambda row: -row[2])
