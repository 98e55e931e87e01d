"""One pass over the training images, from wherever the run stands."""

import itertools
import math
import time

import torch

from qatsync.train import checkpoint, optim
from qatsync.train.data.feed import Batch
from qatsync.train.data.order import StepPlan, stream
from qatsync.train.job import Job
from qatsync.train.signals import Interrupted

_PHASES = ("float", "qat", "calibration", "reestimation")


def seed_of(job: Job, phase: str, epoch: int) -> int:
    return stream(job.settings.seed, _PHASES.index(phase), epoch)


def train_epoch(job: Job, title: str) -> None:
    """Whenever this saves or raises ``Interrupted``, the progress matches the model."""
    settings, progress = job.settings, job.progress
    seed = seed_of(job, progress.phase, progress.epoch)
    steps = job.batching.plan(job.train_size, seed, progress.position)
    batches = job.feed.training([share for step in steps for share in step.shares], seed)
    meter = _Meter(job, title)
    job.model.train()
    for step in job.log.track(steps, title, len(steps)):
        passes = list(itertools.islice(batches, len(step.shares)))
        # All workers take the same route, or their collectives could come in different orders.
        stop, unusual = job.world.max([job.stop.number, not _is_full(job, step, passes)])
        if stop:
            meter.report()
            raise Interrupted(int(stop))
        # Dropout then follows from the progress, and no random state needs saving.
        _seed_draws(stream(seed, progress.position, job.world.rank), job.world.device)
        meter.rate = _rate(job, step)
        if passes := _usable(job, step, passes) if unusual else passes:
            job.stepper(passes, step.size, meter.rate, usual=not unusual)
        progress.position += step.size
        progress.step += 1
        progress.qat_steps += progress.phase == "qat"
        saves = settings.checkpoint_every and progress.step % settings.checkpoint_every == 0
        if saves or step is steps[-1] or progress.step % settings.print_freq == 0:
            meter.report()
        if saves:
            job.save(checkpoint.LATEST)
    if not progress.totals[2]:
        raise ValueError("none of the training images can be read")


def _seed_draws(seed: int, device: torch.device) -> None:
    """torch.manual_seed formats a stack trace for each idle backend, too slow for every step."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def _is_full(job: Job, step: StepPlan, passes: list[Batch]) -> bool:
    complete = all(len(b.labels) == len(s) for b, s in zip(passes, step.shares, strict=True))
    return complete and step.size == job.batching.global_size


def _usable(job: Job, step: StepPlan, passes: list[Batch]) -> list[Batch]:
    """Leave out a pass that unreadable files have cut to less than batch norm needs."""
    planned = job.world.sum([len(share) for share in step.shares])
    found = job.world.sum([len(batch.labels) for batch in passes])
    return [b for b, p, f in zip(passes, planned, found, strict=True) if f >= min(2, p)]


def _rate(job: Job, step: StepPlan) -> float:
    progress, length = job.progress, job.batching.epoch_length(job.train_size)
    start = progress.epoch + progress.position / length
    return optim.rate(job.settings, progress.phase, start, start + step.size / length)


class _Meter:
    def __init__(self, job: Job, title: str) -> None:
        self._job, self._title = job, title
        self._since = time.perf_counter()
        self.rate = 0.0

    def report(self) -> None:
        """Log the steps since the last report, and add them to the epoch's totals."""
        job, progress = self._job, self._job.progress
        loss, correct, images = totals = job.stepper.take_totals()
        if not images:
            return
        if not math.isfinite(loss):
            job.check_finite()
        progress.totals = [old + new for old, new in zip(progress.totals, totals, strict=True)]
        now = time.perf_counter()
        speed, self._since = images / (now - self._since), now
        loss, top1 = loss / images, 100 * correct / images
        values = {"loss": loss, "top1": top1, "lr": self.rate, "images_per_second": speed}
        job.log.record("train", progress.step, values, phase=progress.phase, epoch=progress.epoch)
        job.log.status(
            f"{self._title} [{progress.position}/{job.batching.epoch_length(job.train_size)}]",
            f"loss {loss:.4f}  top-1 {top1:.1f}%  lr {self.rate:.2e}  {speed:.0f} images/s",
        )
