import subprocess
import sys

import pytest
import torch

from qatsync.training.cuda_graphs.recording import Recording
from tests.train.helpers import arguments, assert_same_run, load, results, train

pytestmark = pytest.mark.cuda

# Each epoch ends on a smaller batch, and each of QAT's freezes something more.
FLAGS = """--device cuda --cache-dataset --float-epochs 1 --epochs 3 --num-observer-update-epochs 2
    --num-batch-norm-update-epochs 1 --lr-scheduler cosine --global-batch-size 6 --lr 0.01"""


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda *args: (seen.append(1), replay(*args))[1])
    return seen


@pytest.mark.parametrize("extra", ["", "--opt adamw --accumulation-steps 2 --clip-grad-norm 0.5"])
def test_a_graphed_run_is_the_eager_run(data, tmp_path, replays, extra):
    """In float64, where kernels that add in another order flip no rounding."""
    train(data, tmp_path / "eager", f"{FLAGS} {extra} --no-compile --no-cuda-graph", "exact")
    assert not replays
    train(data, tmp_path / "graph", f"{FLAGS} {extra} --no-compile", "exact")
    # All full steps of four epochs, but for the warm-ups.
    assert len(replays) == 4 * (7 * (2 if extra else 1) - 3)
    assert_same_run(tmp_path / "eager", tmp_path / "graph", 1e-7)
    eager, graph = (results(tmp_path / name)["qat"]["loss"] for name in ("eager", "graph"))
    assert graph == pytest.approx(eager, rel=1e-5)


@pytest.mark.parametrize(
    "extra", ["--amp bf16 --compile", "--amp bf16 --no-compile", "--amp fp16 --no-compile"]
)
def test_the_fast_paths_learn_and_export(data, tmp_path, replays, extra):
    train(data, tmp_path, f"{FLAGS} {extra} --float-epochs 8 --float-lr 0.05 --no-tune --export")
    assert replays
    assert [row["top1"] > 90 for row in results(tmp_path).values()] == [True] * 4
    first, second = (load(tmp_path / f"model_{epoch}.pth")["model"] for epoch in (0, 1))
    assert not torch.equal(first["qatsync_ranges"], second["qatsync_ranges"])


def test_two_graphed_workers_train_as_one_eager_worker(data, tmp_path):
    train(data, tmp_path / "one", f"{FLAGS} --distill 0.5 --no-cuda-graph", "exact")
    argv = arguments(data, tmp_path / "two", f"{FLAGS} --distill 0.5 --nproc 2", "exact")
    command = [sys.executable, "-m", "qatsync", *argv]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    said = done.stdout + done.stderr
    assert "bit-identical" in said, said
    assert "No CUDA graph" not in said
    assert_same_run(tmp_path / "one", tmp_path / "two", 1e-7)


def test_a_cpu_run_resumes_on_a_gpu(data, finished, tmp_path, replays):
    flags = f"--resume {finished}/checkpoint.pth --device cuda --no-compile --epochs 3 --lr 0.01"
    train(data, tmp_path, flags)
    assert replays
    assert results(tmp_path)["qat"]["top1"] > 90
