"""Everything a run works with: put together, checked before any long work, and saved."""

import dataclasses
import hashlib
import itertools
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qatsync._torch_private import BatchNorm
from qatsync.train import checkpoint, classifier, low_bit, optim
from qatsync.train.checkpoint import Description, Progress
from qatsync.train.data import cache
from qatsync.train.data.feed import Feed
from qatsync.train.data.order import Batching
from qatsync.train.data.splits import find_images
from qatsync.train.log import Log
from qatsync.train.output import Output
from qatsync.train.scores import Score, evaluate
from qatsync.train.settings import AUGMENTATION, Settings
from qatsync.train.signals import Interrupted, StopRequest
from qatsync.train.step import Stepper
from qatsync.train.world import World


class Job:
    def __init__(self, settings: Settings, world: World) -> None:
        self.settings, self.world = settings, world
        self.log = Log(world.is_main)
        self.stop = StopRequest()
        saved = checkpoint.load(Path(settings.resume)) if settings.resume else None
        if saved and low_bit.are_missed(saved, settings):
            self.log.say(
                "Warning: that run had no QAT, so this one lacks the defaults that few bits need. "
                "For those, start from the float --weights."
            )
        self.progress = _progress(settings, world, saved)
        self._skipped = _still_there(self.progress.skipped, settings)
        classes, train, val = find_images(settings, saved, self.log.say)
        self.train_size = len(train.labels) if train else 0
        self.batching = Batching(
            self.progress.global_batch_size,
            settings.accumulation_steps,
            settings.drop_last,
            world.rank,
            world.size,
        )
        if train and not self.batching.epoch_length(self.train_size):
            raise ValueError(f"--drop-last leaves nothing of the {self.train_size} training images")
        if any(other != classes for other in world.gather(classes)) or (
            len(set(world.gather((self.train_size, len(val.labels))))) > 1
        ):
            raise ValueError(f"the workers see different files in {settings.data_path}")

        on_gpu = world.device.type == "cuda"
        channels_last = on_gpu if settings.channels_last is None else settings.channels_last
        layout = torch.channels_last if channels_last else torch.contiguous_format

        def place(model: nn.Module) -> nn.Module:
            return model.to(world.device, memory_format=layout)  # type: ignore[call-overload]

        self._place = place
        if saved:
            self.classifier = classifier.restore(saved, place, settings)
        else:
            self.classifier = classifier.start(settings, classes, place, self.log.say)
        self.model = self.classifier.model
        steps = (settings.float_epochs + settings.epochs) * self.train_size
        steps //= self.batching.global_size
        self.stepper = Stepper(self.model, settings, world, self.log.say, steps)
        if saved:
            optim.restore(self.stepper.optimizer, saved["optimizer"])
            if saved["scaler"]:
                self.stepper.scaler.load_state_dict(
                    self.stepper.scaler.state_dict() | saved["scaler"]
                )
        if saved and self.progress.phase == "qat":
            self.appoint_teacher(saved.get("teacher"))
        how, dtype = self.classifier.description.preprocessing, self.classifier.example().dtype
        self.feed = Feed(train, val, how, settings, world, self._skip, dtype, layout)
        self._check_reestimation()
        self._validation: str | None = saved.get("validation") if saved else None
        self.has_scored = False  # in this process, and so on the images that it was given
        self.output = Output(settings, world, self.log, self.progress.step)
        if saved and self._validation is None and not self._has_same_flags(saved):
            self._drop_scores()

    def _has_same_flags(self, saved: dict[str, Any]) -> bool:
        """All that a checkpoint without a fingerprint says about its validation images."""
        how = Description.from_dict(saved["description"]).preprocessing
        same_place = saved["args"].get("data_path") == self.settings.data_path
        return same_place and how == self.classifier.description.preprocessing

    def _check_reestimation(self) -> None:
        settings, size = self.settings, self.batching.global_size
        wanted = settings.reestimate_batches and not settings.test_only
        norms = (isinstance(module, BatchNorm) for module in self.model.modules())
        if wanted and size <= settings.accumulation_steps and any(norms):
            raise ValueError(
                "--reestimate-batches needs at least two images in a forward pass, on all workers "
                "together; use a larger batch"
            )

    def appoint_teacher(self, state: dict[str, torch.Tensor] | None = None) -> None:
        """For ``--distill``: the float model with these weights, or else the present ones."""
        if self.settings.distill and self.settings.runs_qat:
            self.stepper.teacher = self._place(self.classifier.float_copy(state))

    def fill_cache(self) -> None:
        self.log.say("Decoding the images into memory")
        if not self.feed.fill_cache(cache.memory_budget(self.world)):
            self.log.say("The training images do not fit in memory; reading them from disk")

    def evaluate(self, model: Callable[..., Any], title: str) -> Score:
        total = len(self.feed.val.labels) / self.world.size / self.settings.eval_batch_size
        batches = self.log.track(self.feed.validation(), title, math.ceil(total))
        # Shares differ in length, so workers agree on a stop only afterwards.
        score = evaluate(model, itertools.takewhile(self._may_go_on, batches), self.world)
        self.check_stop()
        if not score["images"]:
            raise ValueError("none of the validation images can be read")
        if not self.has_scored:
            # A resumed run's scores stand only if they are of the images that it has now.
            before, self._validation = self._validation, self.feed.fingerprint()
            counts = {each["images"] for each in self.progress.scores.values() if each}
            if before not in (None, self._validation) or counts - {score["images"]}:
                self._drop_scores()
            self.has_scored = True
        return score

    def _drop_scores(self) -> None:
        if any(self.progress.scores.values()) and not self.settings.test_only:
            self.log.say("The checkpoint's scores are of other images, and are dropped")
        self.forget_scores()

    def forget_scores(self) -> None:
        """The rows stay, empty, since they also say which phases have run."""
        for score in self.progress.scores.values():
            score.clear()
        self.progress.best_top1 = None

    def try_evaluating(self) -> None:
        """One batch, so that a fault of evaluation does not wait for the end of an epoch."""
        batch = next(self.feed.validation(), None)
        if not self.world.max([batch is not None])[0]:
            raise ValueError("none of the validation images can be read")
        try:
            with torch.no_grad():
                if batch is not None:
                    self.model.eval()(batch.images)
        except RuntimeError as error:
            raise ValueError(
                f"the model fails on --eval-batch-size {self.settings.eval_batch_size}: {error}"
            ) from error

    def _may_go_on(self, _batch: Any) -> bool:
        return not self.stop.number

    def check_stop(self) -> None:
        if number := int(self.world.max([self.stop.number])[0]):
            raise Interrupted(number)

    def _skip(self, faults: dict[str, str]) -> None:
        for name in sorted(faults.keys() - self._skipped):
            self.log.say_anyway(f"Skipping {name}: {faults[name]}")
        self._skipped.update(faults)

    def skipped(self) -> list[str]:
        """The files that any worker could not read."""
        self._skipped.update(*self.world.gather(self._skipped))
        return sorted(self._skipped)

    def check_finite(self) -> None:
        if not torch.stack([p.isfinite().all() for p in self.model.parameters()]).all():
            raise ValueError(
                f"the weights became NaN or infinite by step {self.progress.step}, and were not "
                "saved; try a lower learning rate or --clip-grad-norm"
            )

    def workers_agree(self) -> bool:
        digest = hashlib.sha256()
        for tensor in self.model.state_dict().values():
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return len(set(self.world.gather(digest.digest()))) == 1

    def save(self, *names: str) -> None:
        """Write a checkpoint under these names. All workers must call this."""
        self.check_finite()
        self.progress.skipped = self.skipped()
        content = {
            "model": self.model.state_dict(),
            "optimizer": self.stepper.optimizer.state_dict(),
            "scaler": self.stepper.scaler.state_dict(),
            "progress": dataclasses.asdict(self.progress),
            "args": dataclasses.asdict(self.settings),
            "validation": self._validation,
        }
        if self.stepper.teacher is not None:
            content["teacher"] = self.stepper.teacher.state_dict()
        self._write(content, names)

    def save_float(self, name: str) -> None:
        args = {flag: getattr(self.settings, flag) for flag in AUGMENTATION}
        self._write({"model": self.classifier.float_state(), "args": args}, [name])

    def _write(self, content: dict[str, Any], names: Iterable[str]) -> None:
        if folder := self.settings.output:
            self.output.take_over()
            content["description"] = self.classifier.description.to_dict()
            paths = [folder / name for name in names]
            self.world.on_main(lambda: checkpoint.save(content, paths))


def _still_there(skipped: list[str], settings: Settings) -> set[str]:
    """Of the files that could not be read earlier, those that are in this run's data."""
    root = os.path.join(settings.data_path or "", "")
    wanted = [] if settings.test_only else skipped
    return {name for name in wanted if name.startswith(root) and os.path.lexists(name)}


def _progress(settings: Settings, world: World, saved: dict[str, Any] | None) -> Progress:
    by_worker = settings.batch_size * world.size * settings.accumulation_steps
    progress = saved["progress"] if saved else {}
    return Progress(**{**progress, "global_batch_size": settings.global_batch_size or by_worker})
