"""The examples and the manual's code, on two processes. Most start the process group themselves."""

import os
import runpy
import socket
import subprocess
import sys
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchvision
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import qatsync
from tests.distributed.helpers import assert_identical, float_model, images, loss_of, state_of
from tests.processes import run_ranks
from tests.test_docs import PAGES, blocks

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = [
    pytest.param(name, marks=pytest.mark.skipif(not find_spec(needs), reason=f"needs {needs}"))
    for name, needs in [("accelerate",) * 2, ("lightning",) * 2, ("trainer", "accelerate")]
]
STEPS = 16


def as_under_torchrun(rank, port, folder):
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


def example(rank, _connect, name, port, folder):
    as_under_torchrun(rank, port, folder)
    names = runpy.run_path(str(EXAMPLES / f"with_{name}.py"), run_name="__main__")
    return names["accuracy"], state_of(names["model"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.parametrize("name", NAMES)
def test_both_ranks_end_with_one_trained_model(name, tmp_path):
    results = run_ranks(example, 2, name, free_port(), tmp_path, backend=None)
    accuracies, states = zip(*results, strict=True)
    assert_identical(states)
    assert (states[0]["qatsync_updates"] == 1 + STEPS).all()
    assert min(accuracies) > 0.85


def from_meta(rank, _connect, port, folder):
    as_under_torchrun(rank, port, folder)
    names = runpy.run_path(str(EXAMPLES / "fsdp_from_meta.py"), run_name="__main__")
    shipped = names["LlamaForCausalLM"].from_pretrained("w4a16")
    return shipped(input_ids=names["tokens"], labels=names["tokens"]).loss.item()


def test_the_model_from_meta_ships_what_it_has_learned(tmp_path):
    losses = run_ranks(from_meta, 2, free_port(), tmp_path, backend=None)
    assert max(losses) < 0.5  # from log(32) = 3.5


def page_of_the_manual(rank, connect, page, port, folder):
    """Runs a page's blocks, given the names that it leaves to the reader."""
    (folder / str(rank)).mkdir()
    as_under_torchrun(rank, port, folder / str(rank))
    x = images(rank, torch.float32)
    loader = [(x, torch.arange(len(x)) % 4)] * 2

    def train(wrapped):
        loss_of(wrapped(x)).backward()
        torch.optim.SGD(wrapped.parameters(), 0.01).step()

    names = {module.__name__: module for module in (os, qatsync, torch, torchvision)}
    names |= {"nn": nn, "dist": dist}
    names |= {"timedelta": timedelta, "DistributedDataParallel": DistributedDataParallel}
    names |= {"model": float_model(torch.float32), "device": "cpu", "train": train}
    names |= {"example": x, "some_real_data": x, "loader": loader, "some_batches": loader}
    names["some_inputs"] = [x] * 4
    names["loss_fn"] = nn.functional.cross_entropy
    # The README's other blocks are for one process, and test_readme.py runs them.
    code = blocks(page, "py")[-1] if page.name == "README.md" else "".join(blocks(page, "py"))
    if "init_process_group" not in code:
        connect()
    exec(compile(code, page.name, "exec"), names)
    return state_of(getattr(names["model"], "module", names["model"]))


COMMITS = {"README.md": 2, "distributed.md": 3, "five-cases.md": 0}


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "py")], ids=lambda p: p.name)
def test_the_manuals_blocks_for_several_processes(page, tmp_path):
    states = run_ranks(page_of_the_manual, 2, page, free_port(), tmp_path, backend=None)
    assert_identical(states)
    assert (states[0]["qatsync_updates"] == COMMITS[page.name]).all()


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
