"""Run a function on real processes that share a process group on loopback."""

import datetime
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

# A fork server imports these once, where spawning would import them in every rank of every test.
multiprocessing.set_forkserver_preload(
    [
        "pytest",
        "torch",
        "torch._dynamo",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
        "torch.distributed.optim",
        "torch.distributed.tensor",
        "transformers.models.llama.modeling_llama",
        "transformers.trainer",
        "qatsync",
    ]
)

# No passing test waits for either, so they can be long enough for a crowded machine.
GROUP_TIMEOUT = datetime.timedelta(seconds=300)
_DEADLINE = 900


class Failure(NamedTuple):
    """How a rank ended, if it did not return."""

    message: str
    traceback: str = ""


def wait_for_all(folder, event):
    """A barrier on files. A rank that exits right after gloo's can break it for a slower one."""
    Path(folder, f"{event} {dist.get_rank()}").touch()
    while len(list(Path(folder).glob(f"{event} *"))) < dist.get_world_size():
        time.sleep(0.02)


def sharing_gpus(rank, world_size):
    """The environment in which real NCCL ranks run on fewer GPUs than there are ranks.

    NCCL refuses two ranks on one GPU of one host. So each claims a host of its own, and they talk
    over loopback.
    """
    if torch.cuda.device_count() >= world_size:
        return {}
    return {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def _rank_main(rank, world_size, folder, backend, fn, args):
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")

    def connect():
        store = f"file://{folder}/store"
        # With a device, as Lightning passes one, new groups are split off the first communicator.
        device = torch.device("cuda", torch.cuda.current_device()) if backend == "nccl" else None
        dist.init_process_group(
            backend or "gloo", store, GROUP_TIMEOUT, world_size, rank, device_id=device
        )
        wait_for_all(folder, "connected")

    try:
        if backend == "nccl":
            # After a fault, torch's watchdog would linger for a minute to write its logs.
            os.environ.update(
                sharing_gpus(rank, world_size), TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="1"
            )
            torch.cuda.set_device(rank % torch.cuda.device_count())
            torch.backends.cudnn.allow_tf32 = False
        if backend is not None:
            connect()
        result = fn(rank, *args) if backend is not None else fn(rank, connect, *args)
    except BaseException as error:
        result = Failure(f"{type(error).__name__}: {error}", traceback.format_exc())
    torch.save(result, Path(folder) / f"{rank}.pt")
    if isinstance(result, Failure):
        os._exit(1)  # shutting down could wait for collectives that never end
    if dist.is_initialized():
        dist.destroy_process_group()


def run_ranks(fn, world_size, *args, backend="gloo", faults=False):
    """Call the module-level function ``fn(rank, *args)`` on each rank, and list the results.

    Args:
        backend: With ``None``, the call is ``fn(rank, connect, *args)``, and ``connect()``
            initialises gloo.
        faults: Let the others go on when a rank fails, and list a ``Failure`` for it.
    """
    on_gpu = backend == "nccl" or any(_is_cuda(arg) for arg in args)
    context = multiprocessing.get_context("spawn") if on_gpu else _forking_without_gpus()
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_rank_main, args=(rank, world_size, folder, backend, fn, args))
            for rank in range(world_size)
        ]
        _run_all(processes, stop_at_failure=not faults)
        results = [_result(Path(folder) / f"{r}.pt", p.exitcode) for r, p in enumerate(processes)]
    failures = [(rank, r) for rank, r in enumerate(results) if isinstance(r, Failure)]
    assert faults or not failures, "\n".join(
        f"rank {rank}: {failure.traceback or failure.message}" for rank, failure in failures
    )
    return results


def _forking_without_gpus():
    """The server's imports touch the driver. A fork would then see GPUs that it cannot use."""
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        multiprocessing.forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def _is_cuda(arg):
    return isinstance(arg, str | torch.device) and str(arg).startswith("cuda")


def _run_all(processes, stop_at_failure):
    deadline = time.monotonic() + _DEADLINE
    try:
        for process in processes:
            process.start()
        while running := [p.sentinel for p in processes if p.exitcode is None]:
            if stop_at_failure and any(p.exitcode for p in processes):
                return
            ended = multiprocessing.connection.wait(running, deadline - time.monotonic())
            assert ended, f"the ranks are still running after {_DEADLINE} s"
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()


def _result(path, exit_code):
    # A rank that was stopped may have left half a file.
    if exit_code in (0, 1) and path.exists():
        return torch.load(path, weights_only=False)
    return Failure(f"exit code {exit_code}")
