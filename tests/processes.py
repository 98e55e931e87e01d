"""Run a function on real processes that share a gloo group on loopback."""

import datetime
import multiprocessing
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

# A fork server imports torch once, where spawning would import it in every rank of every test.
multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "qatsync"])


def _rank_main(rank, world_size, folder, backend, fn, args):
    torch.set_num_threads(1)
    dist.init_process_group(
        backend,
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=world_size,
        timeout=datetime.timedelta(seconds=120),
    )
    torch.save(fn(rank, *args), Path(folder) / f"{rank}.pt")
    dist.destroy_process_group()


def run_ranks(fn, world_size, *args, backend="gloo"):
    """Call the module-level function ``fn(rank, *args)`` on each rank, and list the results."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _rank_main,
            (world_size, folder, backend, fn, args),
            world_size,
            daemon=True,
            start_method="forkserver",
        )
        return [torch.load(f"{folder}/{rank}.pt", weights_only=False) for rank in range(world_size)]
