"""``--output-dir``: one run in it at a time, and an earlier run's files are kept."""

import filecmp
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from qatsync._files import check_writable
from qatsync.train.checkpoint import LATEST
from qatsync.train.log import Log
from qatsync.train.settings import Settings
from qatsync.train.world import World

FLOAT = "float.pth"
POST_TRAINING = "quantized_post_train_model.pth"
EXPORTED = ("model.onnx", "model.onnx.data", "model.pte", "model.json")
_METRICS = ("metrics.jsonl", "tensorboard")
_OF_QAT = re.compile(r"(best|model_\d+)\.pth")


class Output:
    """An earlier run's files stay as they are until this one has something to save.

    All workers call the methods together, and the main one acts.
    """

    def __init__(self, settings: Settings, world: World, log: Log, first_step: int) -> None:
        self._settings, self._world, self._log = settings, world, log
        self._folder, self._first_step = settings.output, first_step
        self.earlier: list[Path] = []  # still to be set aside

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with ExitStack() as stack:
            self.earlier = self._world.on_main(lambda: self._claim(stack))
            if self.earlier:
                hint = "" if self._settings.resume else "; --resume auto would continue it"
                self._log.say(f"{self._folder} holds an earlier run, which will be kept{hint}")
            else:
                self.take_over()
            yield

    def _claim(self, stack: ExitStack) -> list[Path]:
        if self._folder is None:
            return []
        stack.enter_context(_locked(self._folder))
        return _earlier_files(self._folder, self._settings)

    def take_over(self) -> None:
        """Call before a file is written."""
        if (folder := self._folder) is None:
            return
        if files := self.earlier:
            place = self._world.on_main(lambda: _set_aside(files, folder, self._settings))
            self._log.say(f"The earlier run's files are in {place}")
            self.earlier = []
        self._log.record_in(folder, self._first_step)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep other runs out. The system drops the lock when a process dies, so none goes stale."""
    path = folder / ".lock"
    lock = filelock.FileLock(path)
    try:
        check_writable(path)
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(
            f"another run is writing to {folder}; stop it, or give this one its own --output-dir"
        ) from None
    except OSError as error:
        reason = getattr(error.__cause__ or error, "strerror", None) or error
        raise OSError(f"cannot write to --output-dir {folder}: {reason}") from error
    try:
        for name in (LATEST, FLOAT, POST_TRAINING, "best.pth", *EXPORTED):
            check_writable(folder / name)
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()


def _earlier_files(folder: Path, settings: Settings) -> list[Path]:
    """What this run would overwrite, or what would be taken for its results, and the metrics."""
    latest = folder / LATEST
    if settings.resume and latest.is_file() and filecmp.cmp(settings.resume, latest, shallow=False):
        return []  # the run goes on
    names = list(EXPORTED)
    if settings.runs_float:
        names.append(FLOAT)
    if settings.post_training_quantize:
        names.append(POST_TRAINING)
    if settings.runs_qat or settings.runs_float:
        # The one to resume from goes last, so that a kill in between leaves it in place.
        names += [*sorted(filter(_OF_QAT.fullmatch, os.listdir(folder))), LATEST]
    if not any((folder / name).exists() for name in names):
        return []
    return [folder / name for name in (*_METRICS, *names) if (folder / name).exists()]


def _set_aside(files: list[Path], folder: Path, settings: Settings) -> Path:
    """Put them in a new folder under ``earlier``, and return that."""
    places = (folder / "earlier" / str(number) for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    inputs = [Path(name).resolve() for name in (settings.weights, settings.resume) if name]
    # A run that goes back to one of its own checkpoints still needs the past up to there.
    goes_back = bool(settings.resume) and Path(settings.resume).parent.samefile(folder)
    try:
        place.mkdir(parents=True)
        for file in files:
            keep = _copy if goes_back or file.resolve() in inputs else shutil.move
            keep(file, place / file.name)
    except OSError as error:
        raise OSError(f"cannot keep the earlier run's files in {place}: {error}") from error
    return place


def _copy(source: Path, target: Path) -> None:
    if source.suffix == ".pth":
        # These are replaced and never written to, so a link is as safe, and takes no room.
        with suppress(OSError):
            return os.link(source, target)
    (shutil.copytree if source.is_dir() else shutil.copy2)(source, target)
