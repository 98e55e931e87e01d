"""What autocast is set to. A result that is kept or put off holds only under the same setting."""

import torch
from torch import Tensor


def dtype_on(kind: str) -> torch.dtype | None:
    """For this type of device, or None if autocast is off there."""
    casts = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if casts else None


def modes_for(x: Tensor) -> tuple[bool, torch.dtype | None]:
    """Whether gradients are on, and autocast's dtype if that is."""
    return torch.is_grad_enabled(), dtype_on("cuda" if x.is_cuda else x.device.type)
