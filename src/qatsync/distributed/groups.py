"""The process groups that a step's messages travel on.

With gloo they get a group of their own. Collectives on one group are paired by their order alone,
and gloo aborts the process when two of different sizes meet.

With NCCL they use the workers' own group. Two communicators on one device may deadlock unless all
ranks run their collectives in one order, one at a time, which is what a single communicator does.
"""

import atexit
import functools
import time
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from qatsync import _torch_private as private

_made: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, dist.ProcessGroup]]" = (
    weakref.WeakKeyDictionary()
)


def for_messages(parent: "dist.ProcessGroup") -> "dist.ProcessGroup":
    """All members must make their first call together."""
    return gloo_sibling(parent, "messages") if is_gloo(parent) else parent


def gloo_sibling(
    parent: "dist.ProcessGroup", purpose: str, timeout: timedelta | None = None
) -> "dist.ProcessGroup":
    """A gloo group with the members of ``parent``, and by default its timeout, for one ``purpose``.

    All members must make their first call together.
    """
    made = _made.setdefault(parent, {})
    if purpose not in made:
        linger_at_exit()
        timeout, name = timeout or private.group_timeout(parent), f"qatsync {purpose}"
        if dist.get_process_group_ranks(parent) == list(range(dist.get_world_size())):
            group: Any = dist.new_group(timeout=timeout, backend="gloo", group_desc=name)
            made[purpose] = group
        else:
            # new_group needs the other processes too, or it spoils the names of later groups.
            made[purpose] = private.unlisted_gloo_group(parent, name, timeout)
    return made[purpose]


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
