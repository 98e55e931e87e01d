import math

import pytest
import torch

from qatsync.backends import dispatch


@pytest.mark.parametrize("channels", [3, 700])
@pytest.mark.runs("statistics._move")
def test_matches_the_reference(device, by_reference, channels):
    running, batch = torch.rand(2, 2, channels, device=device)
    batch[0, 0], batch[1, 1] = math.nan, math.inf

    def move():
        mean, var = running[0].clone(), running[1].clone()
        dispatch.move_statistics(mean, var, batch, 0.25)
        return torch.stack([mean, var])

    torch.testing.assert_close(move(), by_reference(move))
    assert torch.equal(move()[:, :2], running[:, :2])
