"""The examples, on two processes, with each framework starting the process group itself."""

import os
import runpy
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.distributed.helpers import assert_identical, state_of
from tests.processes import run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = [
    pytest.param(name, marks=pytest.mark.skipif(not find_spec(needs), reason=f"needs {needs}"))
    for name, needs in [("accelerate",) * 2, ("lightning",) * 2, ("trainer", "accelerate")]
]
STEPS = 16


def as_under_torchrun(rank, _connect, name, port, folder):
    os.chdir(folder)
    os.environ.update(
        dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "2"),
        GROUP_RANK="0",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        TORCHELASTIC_RUN_ID="test",
        CUDA_VISIBLE_DEVICES="",
        HF_HUB_OFFLINE="1",
    )
    names = runpy.run_path(str(EXAMPLES / f"with_{name}.py"), run_name="__main__")
    return names["accuracy"], state_of(names["model"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.parametrize("name", NAMES)
def test_both_ranks_end_with_one_trained_model(name, tmp_path):
    results = run_ranks(as_under_torchrun, 2, name, free_port(), tmp_path, backend=None)
    accuracies, states = zip(*results, strict=True)
    assert_identical(states)
    assert (states[0]["qatsync_updates"] == 1 + STEPS).all()
    assert min(accuracies) > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_under_torchrun(name, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    done = subprocess.run(
        [*launch, "--master-port", str(free_port()), EXAMPLES / f"with_{name}.py"],
        cwd=tmp_path,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("quantized accuracy") == 1
