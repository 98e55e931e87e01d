"""A torchrun job whose nodes are two network namespaces, joined by a virtual cable."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.distributed.helpers import assert_matches, one_process
from tests.distributed.node import RUNS

pytestmark = pytest.mark.slow

_DEADLINE = 900


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def nodes():
    if shutil.which("ip") is None:
        pytest.skip("needs iproute2")
    names = [f"qatsync-{os.getpid()}-{node}" for node in (0, 1)]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            peer = "peer", "name", "cable", "netns", names[1]
            ip("-n", names[0], "link", "add", "cable", "type", "veth", *peer)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.decode().strip()}")
        for node, name in enumerate(names):
            ip("-n", name, "address", "add", f"192.0.2.{node + 1}/24", "dev", "cable")
            ip("-n", name, "link", "set", "cable", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


@contextlib.contextmanager
def job(nodes, ranks_per_node, folder, mode):
    launchers = []
    try:
        for node, name in enumerate(nodes):
            command = [
                *("ip", "netns", "exec", name, sys.executable, "-m", "torch.distributed.run"),
                *("--nnodes=2", f"--node-rank={node}", f"--nproc-per-node={ranks_per_node}"),
                *("--master-addr=192.0.2.1", "-m", "tests.distributed.node", folder, mode),
            ]
            env = {**os.environ, "GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}
            with open(folder / f"{node}.log", "w") as log:
                launchers.append(
                    subprocess.Popen(
                        command, cwd=Path(__file__).parents[2], env=env, stdout=log, stderr=log
                    )
                )
        yield launchers
    finally:
        for launcher in launchers:
            launcher.terminate()  # torchrun passes this on to its ranks
            launcher.wait()


def test_four_ranks_on_two_nodes_match_one_process(nodes, tmp_path):
    with job(nodes, 2, tmp_path, "compare") as launchers:
        for node, launcher in enumerate(launchers):
            assert launcher.wait(_DEADLINE) == 0, (tmp_path / f"{node}.log").read_text()
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(4)]
    for name, run in RUNS.items():
        assert_matches([rank[name] for rank in ranks], one_process(run))


def test_a_cut_cable_ends_both_nodes(nodes, tmp_path):
    deadline = time.monotonic() + _DEADLINE
    with job(nodes, 1, tmp_path, "until it fails") as launchers:
        while len(list(tmp_path.glob("* is training"))) < 2:
            assert launchers[0].poll() is None, (tmp_path / "0.log").read_text()
            assert time.monotonic() < deadline
            time.sleep(0.2)
        ip("-n", nodes[0], "link", "set", "cable", "down")
        assert all(launcher.wait(_DEADLINE) != 0 for launcher in launchers)
    for node in (0, 1):
        assert f"rank {node} lost the other workers" in (tmp_path / f"{node}.log").read_text()
