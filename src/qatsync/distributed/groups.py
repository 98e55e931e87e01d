"""Process groups of qatsync's own.

Collectives on one group are paired by their order alone. On the group that DDP uses, a worker that
skips one would pair a batch norm with a bucket of gradients, and in backward every batch norm
would wait for the buckets ahead of it.
"""

import atexit
import functools
import time
import weakref
from typing import Any

import torch.distributed as dist

from qatsync import _torch_private as private

_made: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[bool, dist.ProcessGroup]]" = (
    weakref.WeakKeyDictionary()
)


def sibling(parent: "dist.ProcessGroup", on_host: bool = False) -> "dist.ProcessGroup":
    """A group with the members and timeout of ``parent``, and with gloo if ``on_host``.

    All members must make their first call together.
    """
    made = _made.setdefault(parent, {})
    if on_host not in made:
        linger_at_exit()
        timeout = private.group_timeout(parent)
        backend = "gloo" if on_host else dist.get_backend(parent)
        if dist.get_process_group_ranks(parent) == list(range(dist.get_world_size())):
            group: Any = dist.new_group(timeout=timeout, backend=backend, group_desc="qatsync")
            made[on_host] = group
        elif on_host or is_gloo(parent):
            # new_group needs the other processes too, or it spoils the names of later groups.
            made[on_host] = private.unlisted_gloo_group(parent, f"qatsync {on_host}", timeout)
        else:
            return parent
    return made[on_host]


@functools.cache
def linger_at_exit() -> None:
    """Give gloo's threads time to drop the tensors of a last collective.

    They need the GIL for that, and one that asks while Python shuts down aborts the process.
    """
    atexit.register(time.sleep, 0.2)


def is_gloo(group: "dist.ProcessGroup") -> bool:
    return set(backends(group).values()) == {"gloo"}


def backends(group: "dist.ProcessGroup") -> dict[str, str]:
    """The backend for each type of device that ``group`` takes."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return {device: backend for device, _, backend in pairs}
