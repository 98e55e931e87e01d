import math

import pytest
import torch

from qatsync.backends.commit import commit_observed


@pytest.mark.runs("commit._commit")
@pytest.mark.parametrize("overflowed", [None, 0.0, 1.0])
def test_the_commit_matches_the_reference(device, by_reference, overflowed):
    rows = 150
    ranges, pending = torch.randn(rows, 2).sort().values, 3 * torch.randn(rows, 2)
    ranges[::7], pending[::5] = 0, -math.inf
    limits = torch.tensor([[-math.inf, math.inf], [-1, math.inf], [-2, 2]]).repeat(rows // 3, 1)
    momenta = torch.tensor([[0], [0.01], [0.7], [1]])[torch.randint(4, (rows,))]
    flag = None if overflowed is None else torch.tensor(overflowed)

    def committed():
        state = [t.to(device, copy=True) for t in (ranges, torch.arange(rows) % 4, pending)]
        commit_observed(*state, state[2], limits.to(device), momenta.to(device), flag)
        return state

    torch.testing.assert_close(committed(), by_reference(committed), rtol=1e-6, atol=1e-6)
