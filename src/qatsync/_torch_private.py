"""Every private torch API that qatsync uses. tests/test_torch_private.py checks each one."""

import torch


def in_backward() -> bool:
    """Whether autograd is running, in which case a forward is a checkpoint's recomputation."""
    return torch._C._current_graph_task_id() != -1
