"""cuDNN wants an RNN's weights in one block of memory, and a mirror keeps such a block whole."""

from functools import partial

from torch import nn


def flatten(module: nn.Module) -> None:
    """``flatten_parameters``, unless that would only move flat weights to new memory."""
    if isinstance(module, nn.RNNBase):
        storages = {weight.untyped_storage().data_ptr() for weight in module.parameters()}
        if len(storages) > 1:
            type(module).flatten_parameters(module)


def keep_flat(replica: nn.Module) -> None:
    """Code written for torch's wrapper flattens in every forward, which would undo the mirror."""
    if isinstance(replica, nn.RNNBase):
        vars(replica)["flatten_parameters"] = partial(flatten, replica)
