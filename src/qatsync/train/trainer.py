"""The run, top to bottom: float epochs, tuning, QAT, export, and the table."""

import dataclasses
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor
from torch.optim.swa_utils import update_bn

import qatsync
from qatsync.exporters import suffix_of
from qatsync.exporters.timing import NOISE
from qatsync.train import checkpoint, classifier, output, tuning
from qatsync.train.epoch import seed_of, train_epoch
from qatsync.train.job import Job
from qatsync.train.scores import ROWS, Score, table
from qatsync.train.settings import Settings, recipe_name
from qatsync.train.signals import Interrupted
from qatsync.train.world import World

_EXPORT_TOLERANCE = 1.0  # points of top-1


def train(settings: Settings, world: World) -> int:
    job = Job(settings, world)
    with job.output.claimed():
        return _run(job)


def _run(job: Job) -> int:
    settings = job.settings
    _introduce(job)
    if settings.export and _epochs_left(job):
        _rehearse_export(job)
    if settings.cache_dataset:
        job.fill_cache()
    if settings.test_only:
        job.forget_scores()  # It shows only what it measures.
    try:
        with job.stop.listening():
            if job.progress.phase == "float":
                _train_float(job)
                _calibrate(job)
            if settings.runs_qat:
                _train_qat(job)
            if settings.reestimate_batches and not settings.test_only:
                _reestimate(job)
            job.check_stop()
    except Interrupted as interruption:
        _save_and_stop(job)
        return interruption.exit_status
    _finish(job)
    return 0


def _introduce(job: Job) -> None:
    settings, progress, about = job.settings, job.progress, job.classifier.description
    job.log.say(
        f"{settings.data_path or 'Digits from scikit-learn'}: {len(about.classes)} classes, "
        f"{job.train_size} training and {len(job.feed.val.labels)} validation images"
    )
    job.log.say(
        f"{about.model} at {about.preprocessing.val_crop_size} px, "
        f"recipe {recipe_name(about.recipe)} for {about.target}, "
        f"on {job.world.size} x {job.world.device.type}, "
        f"{progress.global_batch_size} images a step"
    )
    if settings.resume and not settings.test_only:
        job.log.say(
            f"Resuming {settings.resume} in {ROWS[progress.phase]} epoch {progress.epoch}, "
            f"after {progress.position} images"
        )


def _epochs_left(job: Job) -> bool:
    settings, progress = job.settings, job.progress
    if progress.phase == "qat":
        return settings.runs_qat and progress.epoch < settings.epochs
    qat = settings.runs_qat and settings.start_epoch < settings.epochs
    return qat or (settings.runs_float and progress.epoch < settings.float_epochs)


def _rehearse_export(job: Job) -> None:
    from qatsync.train import shipping

    job.log.say("Checking that the model exports")
    job.world.on_main(lambda: shipping.rehearse(job.classifier))


def _train_float(job: Job) -> None:
    # The model is prepared already, so its batch norm spans all workers here too.
    with qatsync.disabled(job.model):
        if job.settings.runs_float:
            job.try_evaluating()
        while job.settings.runs_float and job.progress.epoch < job.settings.float_epochs:
            _epoch(job, job.settings.float_epochs)
            job.save(checkpoint.LATEST)
        if job.progress.step:
            job.save_float(output.FLOAT)
        elif job.settings.runs_qat and classifier.is_untrained(job.settings):
            # Calibration runs in eval mode, where initial statistics would give useless ranges.
            update_bn(_calibration_images(job, live_norm=True), job.model)
        if not job.has_scored:
            _score(job, "float")


def _calibrate(job: Job) -> None:
    if job.settings.distills_by_default and not tuning.is_trained(job):
        job.settings = dataclasses.replace(job.settings, distill=0.0)
    job.appoint_teacher()
    if tuning.is_wanted(job):
        tuning.tune(job)
    else:
        with qatsync.calibrate(job.model, job.settings.calibration_method):
            for images in _calibration_images(job):
                job.model(images)
    # Before any stop, which would otherwise save the tuned weights as the float ones.
    progress = job.progress
    progress.phase, progress.epoch = "qat", job.settings.start_epoch
    progress.position, progress.totals = 0, [0.0] * 3
    job.stepper.new_optimizer()
    _score(job, "calibrated")
    # A model that has had no step yet is no reason to move an earlier run.
    if job.settings.runs_qat and not (job.output.earlier and _epochs_left(job)):
        job.save(checkpoint.LATEST)


def _calibration_images(job: Job, live_norm: bool = False) -> Iterator[Tensor]:
    return _some_images(job, "calibration", job.settings.num_calibration_batches, live_norm)


def _some_images(job: Job, purpose: str, count: int, live_norm: bool) -> Iterator[Tensor]:
    """This worker's share of ``count`` steps' worth of training images, at most an epoch."""
    seed = seed_of(job, purpose, 0)
    steps = job.batching.plan(job.train_size, seed)[:count]
    shares = [share for step in steps for share in step.shares]
    seen = 0.0
    for batch in job.log.track(job.feed.training(shares, seed), purpose, len(shares)):
        job.check_stop()
        (images,) = job.world.sum([len(batch.images)])
        seen += images
        # Live batch norm needs every worker, and two images among them.
        if images > 1 if live_norm else len(batch.images):
            yield batch.images
    if not seen:
        raise ValueError(f"none of the {purpose} images can be read")


def _train_qat(job: Job) -> None:
    settings, progress = job.settings, job.progress
    frozen = (False, False)
    while progress.epoch < settings.epochs:
        due = (
            progress.epoch >= settings.num_observer_update_epochs,
            progress.epoch >= settings.num_batch_norm_update_epochs,
        )
        if due != frozen:
            frozen = due
            qatsync.freeze(job.model, ranges=due[0], batch_norm=due[1])
            parts = [name for name, on in zip(("ranges", "batch norm"), due, strict=True) if on]
            job.log.say(f"Frozen: {' and '.join(parts)}")
        names = [f"model_{progress.epoch}.pth"]
        top1 = _epoch(job, settings.epochs)["top1"]
        if progress.best_top1 is None or top1 > progress.best_top1:
            progress.best_top1 = top1
            names.append("best.pth")
        # The one to resume from goes last, so that a kill in between loses none of the others.
        job.save(*names, checkpoint.LATEST)


def _reestimate(job: Job) -> None:
    """The result depends on the weights alone, so a resumed run can safely do this again."""
    with qatsync.reestimate_batch_norm(job.model):
        for images in _some_images(job, "reestimation", job.settings.reestimate_batches, True):
            job.model(images)
    # Until it is scored, the row only says that the model is no longer the last epoch's.
    job.progress.scores["reestimated"] = {}
    _score(job, "reestimated")
    if job.settings.runs_qat:
        job.save(checkpoint.LATEST)


def _epoch(job: Job, epochs: int) -> Score:
    progress, start = job.progress, time.perf_counter()
    title = f"{ROWS[progress.phase]} epoch {progress.epoch}"
    for row in (progress.phase, "reestimated"):
        progress.scores.pop(row, None)
    train_epoch(job, title)
    score = _score(job, progress.phase, announce=False)
    loss, correct, images = progress.totals
    job.log.say(
        f"{title} ({progress.epoch + 1} of {epochs}): train loss {loss / images:.4f}, "
        f"top-1 {100 * correct / images:.2f}%; validation loss {score['loss']:.4f}, "
        f"top-1 {score['top1']:.2f}%; {time.perf_counter() - start:.1f} s"
    )
    progress.epoch, progress.position, progress.totals = progress.epoch + 1, 0, [0.0] * 3
    return score


def _score(job: Job, row: str, announce: bool = True) -> Score:
    with qatsync.cached(job.model):
        score = job.progress.scores[row] = job.evaluate(job.model.eval(), "evaluating")
    job.log.record("val", job.progress.step, score, model=row, epoch=job.progress.epoch)
    if announce:
        job.log.say(f"{ROWS[row]}: validation top-1 {score['top1']:.2f}%")
    return score


def _save_and_stop(job: Job) -> None:
    # Before the first step there is nothing to save, and an older checkpoint to lose.
    if job.settings.output and job.progress.step:
        job.save(checkpoint.LATEST)
        path = job.settings.output / checkpoint.LATEST
        job.log.say(f"Stopped and saved. To continue, add --resume {path}")
    else:
        job.log.say("Stopped, with nothing to save")


def _finish(job: Job) -> None:
    settings, scores = job.settings, job.progress.scores
    final = "qat" if job.progress.qat_steps else "calibrated"
    final = "reestimated" if "reestimated" in scores else final
    if not (job.has_scored and scores.get(final)):
        _score(job, final)
    job.output.take_over()
    if settings.post_training_quantize:
        job.save(output.POST_TRAINING)
    if job.world.size > 1:
        if job.workers_agree():
            job.log.say(f"All {job.world.size} workers hold bit-identical models")
        else:
            job.log.say("Warning: the workers' models differ; worker 0's is the one kept")
    if settings.export:
        _ship(job)
    skipped = job.skipped()
    for row in filter(scores.get, scores):
        values = {**scores[row], "skipped": len(skipped)}
        job.log.record("result", job.progress.step, values, model=row)
    job.log.say("", *table(scores, _runtime(job)))
    if skipped:
        job.log.say(f"Unreadable images skipped: {len(skipped)}")
    gap = scores[final]["top1"] - scores.get("exported", scores[final])["top1"]
    if gap > _EXPORT_TOLERANCE:
        job.log.say(f"Warning: the exported file is {gap:.2f} points behind the trained model")
    if job.classifier.description.target != "tensorrt":  # which the CPU only emulates
        _warn_if_slower(job)
    if settings.output and settings.export:
        job.log.say(f"The model is {settings.output / _file_name(job)}")


def _runtime(job: Job) -> str:
    return "ExecuTorch" if _file_name(job).endswith(".pte") else "ONNX Runtime"


def _file_name(job: Job, stem: str = "model") -> str:
    return stem + suffix_of(job.classifier.description.target)


def _warn_if_slower(job: Job) -> None:
    scores = job.progress.scores
    before, after = (scores.get(row, {}).get("latency_ms") for row in ("float", "exported"))
    if job.settings.export and before and after and after > NOISE * before:
        job.log.say(
            f"Warning: on this CPU the exported file takes {after / before:.2f} times as long as "
            "the float one. `qatsync benchmark CHECKPOINT` shows which layers are slow."
        )


def _ship(job: Job) -> None:
    from qatsync.train import shipping

    job.log.say("Exporting")
    with tempfile.TemporaryDirectory(prefix="qatsync-") as name:
        scratch = Path(name)
        path = (job.settings.output or scratch) / _file_name(job)

        def export() -> bytes:
            shipping.export(job.classifier, path)
            return path.read_bytes()

        # Other machines may not see worker 0's disk.
        local = scratch / _file_name(job, "received")
        local.write_bytes(job.world.on_main(export))
        score = job.evaluate(shipping.runner(local, job.world.cores), _runtime(job))
        job.progress.scores["exported"] = score

        def compare() -> None:
            files = {"float": scratch / _file_name(job, "float"), "exported": path}
            try:
                shipping.export_float(job.classifier, files["float"])
            except RuntimeError as error:  # It only serves the comparison.
                job.log.say(f"torch cannot export the float model ({type(error).__name__})")
                del files["float"]
            times = shipping.latencies(list(files.values()), job.classifier.example()[:1])
            for (row, file), latency in zip(files.items(), times, strict=True):
                figures = {"megabytes": shipping.megabytes(file), "latency_ms": latency}
                job.progress.scores.setdefault(row, {}).update(figures)

        job.world.on_main(compare)
