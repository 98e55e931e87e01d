"""Runs are broken off by real signals in real processes, and then resumed."""

import functools
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.train.helpers import Ranks, arguments, assert_same_run, load, records, results, train

FLAGS = """--float-epochs 2 --epochs 4 --num-batch-norm-update-epochs 2 --opt adamw --lr 0.01
    --lr-scheduler cosine --random-erase 0.5 --checkpoint-every 2 --resume auto"""


def after_steps(count, action):
    steps = iter(range(1, 10**6))
    register_optimizer_step_post_hook(lambda *_: action() if next(steps) == count else None)


def signal_group_at_step(count, number, rank=0):
    """As a terminal or a scheduler does, to the decoding processes too."""
    command = [sys.executable, "-Sc", f"import os; os.killpg({os.getpid()}, {number:d})"]
    if int(os.environ["RANK"]) == rank:
        after_steps(count, lambda: subprocess.run(command, process_group=0, check=True))


def kill_after(seconds):
    after_steps(1, threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL)).start)


def kill_in_save(count):
    """Dies with half of a checkpoint on the disk."""
    saves = iter(range(1, 10**6))

    def fsync(descriptor):
        if next(saves) == count:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    os.fsync = fsync


def fill_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))


@pytest.fixture(scope="module")
def uninterrupted(data, tmp_path_factory):
    output = tmp_path_factory.mktemp("uninterrupted")
    Ranks(arguments(data, output, FLAGS)).succeed()
    return output


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in range(1, 9))]
)
def test_kill_9_at_any_moment_changes_no_bit(data, uninterrupted, tmp_path, seed):
    chance, argv, codes = random.Random(seed), arguments(data, tmp_path, FLAGS), []
    for _ in range(5):
        codes += Ranks(argv, before=functools.partial(kill_in_save, chance.randint(1, 5))).wait()
        codes += Ranks(argv, before=functools.partial(kill_after, chance.uniform(0, 0.06))).wait()
    assert set(codes) <= {0, -signal.SIGKILL}
    assert codes.count(-signal.SIGKILL) >= 3
    Ranks(argv).succeed()
    for name in ("checkpoint.pth", "best.pth", "model_1.pth"):
        assert_same_run(uninterrupted, tmp_path, name=name)
    for row, score in results(uninterrupted).items():
        assert results(tmp_path)[row]["loss"] == score["loss"]
    assert not list(tmp_path.glob(".*"))


# Six steps make an epoch, and the twelfth is the last before calibration.
@pytest.mark.parametrize(("number", "step"), [("SIGTERM", 3), ("SIGINT", 12), ("SIGHUP", 27)])
def test_a_signal_saves_first(data, uninterrupted, tmp_path, number, step):
    number = signal.Signals[number]
    argv = arguments(data, tmp_path, f"{FLAGS} --checkpoint-every 0 -j 1")
    stopped = Ranks(argv, before=functools.partial(signal_group_at_step, step, number))
    assert stopped.wait() == [128 + number], stopped.output
    assert "Traceback" not in stopped.output
    assert load(tmp_path / "checkpoint.pth")["progress"]["step"] == step
    Ranks(
        ["train", "--resume", f"{tmp_path}/checkpoint.pth", "--no-export", "--device=cpu"]
    ).succeed()
    assert_same_run(uninterrupted, tmp_path)


def hang_up_under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal_group_at_step(3, signal.SIGHUP)


def test_under_nohup_a_hang_up_stops_nothing(data, uninterrupted, tmp_path):
    Ranks(arguments(data, tmp_path, f"{FLAGS} -j 1"), before=hang_up_under_nohup).succeed()
    assert_same_run(uninterrupted, tmp_path)


def stop_on_workers(argv, workers, step):
    """Only the last worker gets the signal."""
    before = functools.partial(signal_group_at_step, step, signal.SIGTERM, workers - 1)
    stopped = Ranks(argv, workers, before)
    assert stopped.wait() == [128 + signal.SIGTERM] * workers, stopped.output


def test_three_workers_resume_bit_for_bit(data, tmp_path):
    Ranks(arguments(data, tmp_path / "whole", f"{FLAGS} -b 5"), 3).succeed()
    argv = arguments(data, tmp_path / "parts", f"{FLAGS} -b 5")
    stop_on_workers(argv, 3, step=8)
    Ranks(argv, 3).succeed()
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_resuming_mid_epoch_on_another_number_of_workers(data, tmp_path):
    train(data, tmp_path / "whole", FLAGS, "exact")
    stop_on_workers(arguments(data, tmp_path / "parts", f"{FLAGS} -b 4", "exact"), 2, step=15)
    train(data, tmp_path / "parts", f"{FLAGS} -b 4", "exact")
    assert_same_run(tmp_path / "whole", tmp_path / "parts", 1e-9)
    assert [line["step"] for line in records(tmp_path / "parts", "start")] == [0, 15]


def test_a_full_disk_keeps_the_last_good_checkpoint(data, finished, tmp_path):
    shutil.copy(finished / "checkpoint.pth", tmp_path)
    argv = arguments(data, tmp_path, "--resume auto --epochs 3 --checkpoint-every 1")
    failed = Ranks(argv, 2, before=fill_disk)
    assert failed.wait() == [1, 1]
    assert "the previous one is intact" in failed.output
    assert "Traceback" not in failed.output
    assert (tmp_path / "checkpoint.pth").read_bytes() == (finished / "checkpoint.pth").read_bytes()
    assert not list(tmp_path.glob(".*"))
