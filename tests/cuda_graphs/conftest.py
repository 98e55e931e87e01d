import pytest
import torch

from tests.cuda_graphs import emulation


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    """Each test runs on emulated graphs, and on real ones where there is a GPU."""
    if request.param == "cpu":
        emulation.install(monkeypatch.setattr)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return request.param
