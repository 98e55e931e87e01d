"""What rules out a graph before any forward has run: for this call, or for this model."""

import sys

import torch
from torch import nn

from qatsync import _torch_private as private
from qatsync.distributed import relay
from qatsync.distributed.shards import is_zero3
from qatsync.runtime.quantizer import Quantizer
from qatsync.runtime.state import Root
from qatsync.runtime.weight_cache import cache_of
from qatsync.training.cuda_graphs import device
from qatsync.training.cuda_graphs.call import is_plain
from qatsync.training.cuda_graphs.refusal import NotReplayable
from qatsync.training.cuda_graphs.snapshot import Snapshot


def is_ordinary_training_call() -> bool:
    """Whether gradients are on, and nothing is tracing, transforming or watching the ops."""
    if torch.compiler.is_compiling():
        return False
    function_modes, dispatch_modes = private.active_modes()
    return torch.is_grad_enabled() and not (
        dispatch_modes
        or any(not isinstance(mode, private.DefaultDeviceMode) for mode in function_modes)
        or private.in_backward()
        or private.in_functorch_transform()
        or private.in_dual_level()
        or private.top_saved_tensors_hooks()
        or torch.is_anomaly_enabled()
        or torch.jit.is_tracing()
        or device.is_capturing()
    )


def is_training_as_usual(root: Root) -> bool:
    """False inside blocks such as ``calibrate`` and ``cached``, and inside torch's ``Join``."""
    state = root._qatsync
    is_plain_quantizer = state.quantizer is None or type(state.quantizer) is Quantizer
    return is_plain_quantizer and cache_of(root) is None and relay.current(state.workers) is None


def can_audit() -> bool:
    """A thread has one profile function, and a profiler may be using it."""
    return sys.getprofile() is None


def check_modules(model: nn.Module, snapshot: Snapshot) -> None:
    """The model's own hooks run outside its forward, so only those of its parts are a hindrance."""
    if private.has_global_hooks():
        raise NotReplayable("a hook is registered for all modules, and a replay would not call it")
    for module, name in snapshot.modules.items():
        if private.is_fsdp_managed(module):
            raise NotReplayable("FSDP moves its parameters in every step")
        if module is not model and private.has_hooks(module):
            raise NotReplayable(f"{name} has a hook, which a replay would not call")
    home = snapshot.device
    for name, parameter in model.named_parameters():
        if not is_plain(parameter):
            raise NotReplayable(f"{name} is a {type(parameter).__name__}, not a dense tensor")
        if is_zero3(parameter):
            raise NotReplayable("DeepSpeed moves its parameters in every step")
        if parameter.device != home:
            raise NotReplayable(f"{name} is on {parameter.device}, and other parts are on {home}")
