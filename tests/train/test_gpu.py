import subprocess
import sys

import pytest
import torch

from tests.train.helpers import PHASES, arguments, assert_same_run, load, results, train

pytestmark = pytest.mark.cuda

FLAGS = f"--device cuda {PHASES}"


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
