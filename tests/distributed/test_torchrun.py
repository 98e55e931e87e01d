"""`qatsync train` under torchrun, with a worker that is killed and a job that is started again."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.distributed.helpers import Setup
from tests.distributed.test_examples import free_port
from tests.processes import sharing_gpus
from tests.train import helpers

ROOT = Path(__file__).parents[2]
FLAGS = "--global-batch-size 12 --float-epochs 1 --num-batch-norm-update-epochs 1"


def mortal(num_classes):
    """The model. Building it also arranges for the last worker's death, if that is asked for."""
    last = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
    if last and "DIE_AT_STEP" in os.environ:
        steps = iter(range(int(os.environ["DIE_AT_STEP"]), -100, -1))
        register_optimizer_step_post_hook(
            lambda *_: os.kill(os.getpid(), signal.SIGKILL) if next(steps) == 1 else None
        )
    return helpers.exact(num_classes)


def torchrun(argv, setup, **environment):
    """Each worker is a node, so that it can take NCCL although it shares its GPU."""
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={setup.size}"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "VERSION", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, [ROOT, *sys.path]))
    with tempfile.TemporaryFile("w+") as log:
        nodes = [
            subprocess.Popen(
                [*launch, f"--node-rank={rank}", "-m", "qatsync", *argv],
                env={**os.environ, **environment, **sharing_gpus(rank, float("inf"))},
                stdout=log,
                stderr=log,
            )
            for rank in range(setup.size)
        ]
        try:
            if nodes[-1].wait(300) == 0:
                assert not any(node.wait(300) for node in nodes)
        finally:
            for node in nodes:  # as a scheduler does when a node fails
                node.terminate()
            for node in nodes:
                node.wait()
        log.seek(0)
        return nodes[-1].returncode, log.read()


@pytest.mark.parametrize(
    "setup",
    [
        pytest.param(Setup("gloo", 2), marks=pytest.mark.slow, id="gloo-2"),
        *(pytest.param(Setup("nccl", n), marks=pytest.mark.cuda, id=f"nccl-{n}") for n in (2, 4)),
    ],
)
def test_a_killed_job_resumes_to_the_result_of_one_process(setup, tmp_path):
    data, flags = helpers.make_folder(tmp_path / "data"), f"{FLAGS} --device {setup.device}"
    helpers.train(data, tmp_path / "one", f"{flags} --no-cuda-graph", "exact")
    flags += f" --checkpoint-every 1 --resume auto --model {__name__}:mortal"
    argv = helpers.arguments(data, tmp_path / "many", flags)
    code, output = torchrun(argv, setup, DIE_AT_STEP="7")
    assert code != 0
    assert "SIGKILL" in output, output
    code, output = torchrun(argv, setup)
    assert code == 0, output
    assert ("NCCL version" in output) == (setup.backend == "nccl")
    assert f"All {setup.size} workers hold bit-identical models" in output
    starts = [line["step"] for line in helpers.records(tmp_path / "many", "start")]
    assert starts[0] == 0 < starts[1] < 7
    helpers.assert_same_run(tmp_path / "one", tmp_path / "many", 1e-9)
