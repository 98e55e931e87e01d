"""One rank of the job that test_two_nodes.py starts with torchrun."""

import datetime
import itertools
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.distributed.helpers import Run, build, train_all, train_step

RUNS = {"ddp": Run(), "fsdp-w4a4": Run("fsdp", "w4a4", steps=5)}


def main(folder, mode):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=300))
    rank = dist.get_rank()
    if mode == "compare":
        torch.save(train_all(rank, RUNS), folder / f"{rank}.pt")
        dist.destroy_process_group()
        return
    run = Run("none")  # without DDP, so that the collective that fails is one of ours
    group = dist.new_group(timeout=datetime.timedelta(seconds=20))
    _, wrapped, optimizer = build(run, group)
    for step in itertools.count():
        train_step(wrapped, optimizer, run, step, group)
        (folder / f"{rank} is training").touch()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
