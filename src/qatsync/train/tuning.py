"""Tuning before QAT, on the same batches of training images for any number of workers."""

import math
import sys
from collections.abc import Iterator

import numpy as np
from torch import Tensor

import qatsync
from qatsync.train.epoch import seed_of
from qatsync.train.job import Job

_MOST_IMAGES, _LARGEST_BATCH, _FEWEST_BATCHES = 1024, 32, 10
_BETTER_THAN_CHANCE = 0.1  # of the way from chance to all right


def is_trained(job: Job) -> bool:
    """Whether the float model is worth keeping close to. It has been scored by now."""
    chance = 1 / len(job.classifier.description.classes)
    return job.progress.scores["float"]["top1"] / 100 >= chance + _BETTER_THAN_CHANCE * (1 - chance)


def is_wanted(job: Job) -> bool:
    """Tuning pins scales and ranges, which a model that has yet to learn would outgrow."""
    settings = job.settings
    if settings.tune is not None or settings.calibration:
        return bool(settings.tune)
    if not (trained := is_trained(job)):
        job.log.say("The float model is hardly better than chance, so it is calibrated, not tuned")
    return trained


def tune(job: Job) -> None:
    images = list(_own_batches(job))
    if not job.world.sum([len(images)])[0]:
        raise ValueError("none of the calibration images can be read")
    job.log.say("Tuning")
    # Tuning may change the parameter of learned scales, which DDP would hold on to.
    with job.stepper.unwrapped():
        result = qatsync.tune(
            job.model,
            images,
            float_if_faster=job.settings.float_if_faster,
            max_batches=_MOST_IMAGES * job.world.size,
            progress=sys.stderr.isatty(),
        )
    job.log.say(*str(result).splitlines())


def _own_batches(job: Job) -> Iterator[Tensor]:
    settings, world, seed = job.settings, job.world, seed_of(job, "calibration", 0)
    wanted = settings.num_calibration_batches * job.progress.global_batch_size
    samples = np.random.default_rng(seed).permutation(job.train_size)[: min(wanted, _MOST_IMAGES)]
    size = min(_LARGEST_BATCH, settings.eval_batch_size, math.ceil(len(samples) / _FEWEST_BATCHES))
    batches = np.array_split(samples, math.ceil(len(samples) / size))
    for batch in job.feed.training(batches[world.rank :: world.size], seed):
        if len(batch.images):
            yield batch.images
