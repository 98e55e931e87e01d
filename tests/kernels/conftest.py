import pytest
import torch

from qatsync.backends import dispatch


@pytest.fixture
def device(monkeypatch):
    """Where the kernels run: a GPU, or else the CPU, in Triton's interpreter."""
    pytest.importorskip("triton")
    kind = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(dispatch, "_KERNEL_DEVICE", kind)
    return kind


@pytest.fixture
def by_reference(monkeypatch):
    """Calls a function with every shortcut turned off."""

    def call(function, *args):
        with monkeypatch.context() as patch:
            patch.setattr(dispatch, "_KERNEL_DEVICE", None)
            patch.setattr(dispatch, "_host_takes", lambda *_: False)
            return function(*args)

    return call


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request, device):
    if request.param is torch.bfloat16 and device == "cpu":
        pytest.skip("Triton's interpreter truncates to bfloat16 where a GPU rounds")
    return request.param
