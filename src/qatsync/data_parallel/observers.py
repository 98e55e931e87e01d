"""torch.ao's per-tensor observers quantize with the range they have just seen: show them all."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qatsync.data_parallel.rules import inherits
from qatsync.data_parallel.seat import Seat, current_seat


def _extremes(seat: Seat, x: Tensor, minimum: Tensor) -> Tensor:
    """Every replica's least and greatest value."""
    own = torch.stack(torch.aminmax(x.detach())) if x.numel() else x.new_empty(0)
    offers = seat.exchange(seat.place("the observer", minimum), lambda: own)
    return torch.cat([offer.to(own) for offer in offers])


def fused_observer(seat: Seat, *args: Any, **kwargs: Any) -> Tensor:
    observe_and_quantize = torch.fused_moving_avg_obs_fake_quant
    # Per-channel observers watch weights, which are the same in every replica.
    if len(args) < 12 or args[11] or not seat.can_meet():
        return observe_and_quantize(*args, **kwargs)
    x, observing, *rest = args
    observe_and_quantize(_extremes(seat, x, minimum=args[3]), observing, *rest, **kwargs)
    return observe_and_quantize(x, torch.zeros_like(observing), *rest, **kwargs)


def share_observer(replica: nn.Module) -> None:
    if inherits(type(replica), "MinMaxObserver"):
        vars(replica)["forward"] = partial(_observe, replica.forward, replica)


def _observe(forward: Any, observer: Any, x: Tensor) -> Tensor:
    seat = current_seat()
    forward(_extremes(seat, x, observer.min_val) if seat and seat.can_meet() else x)
    return x
