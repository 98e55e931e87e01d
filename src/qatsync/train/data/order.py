"""Which images make up each step, and random numbers tied to an image rather than a worker."""

import math
from dataclasses import dataclass

import numpy as np


def stream(*keys: int) -> int:
    """One 63-bit seed from several numbers, such as the run's seed, the phase and the epoch."""
    return int(np.random.SeedSequence([len(keys), *keys]).generate_state(1, np.uint64)[0]) >> 1


def uniform(seed: int, samples: np.ndarray, count: int) -> np.ndarray:
    """``count`` numbers in [0, 1) for each sample, whatever other samples are asked for.

    They are SplitMix64's outputs, which can be computed at any offset and for a whole batch.
    """
    offsets = samples.astype(np.uint64)[:, None] * count + np.arange(1, count + 1, dtype=np.uint64)
    x: np.ndarray = np.uint64(seed) + offsets * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return ((x ^ (x >> 31)) >> 11) * 2.0**-53


@dataclass(frozen=True)
class StepPlan:
    size: int  # images on all workers
    shares: list[np.ndarray]  # this worker's samples, for each forward pass


@dataclass(frozen=True)
class Batching:
    global_size: int
    accumulation: int = 1
    drop_last: bool = False
    rank: int = 0
    workers: int = 1

    def epoch_length(self, images: int) -> int:
        return images - images % self.global_size if self.drop_last else images

    def plan(self, images: int, seed: int, position: int = 0) -> list[StepPlan]:
        """The steps of an epoch that remain after ``position`` images."""
        order = np.argsort(uniform(stream(seed), np.arange(images), 1)[:, 0], kind="stable")
        order = order[position : self.epoch_length(images)]
        starts = list(range(0, len(order), self.global_size))
        if len(starts) > 1 and len(order) % self.global_size == 1:
            starts.pop()  # Batch norm cannot train on one image, so it joins the step before.
        return [self._split(step) for step in np.split(order, starts[1:]) if len(step)]

    def _split(self, samples: np.ndarray) -> StepPlan:
        needed = math.ceil(len(samples) * self.accumulation / self.global_size)
        if self.global_size >= 2 * self.accumulation:
            needed = min(needed, max(len(samples) // 2, 1))  # no pass of one image here either
        passes = np.array_split(samples, min(needed, self.accumulation))
        return StepPlan(len(samples), [part[self.rank :: self.workers] for part in passes])
