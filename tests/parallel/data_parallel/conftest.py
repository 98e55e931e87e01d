import warnings

import pytest
import torch


@pytest.fixture(
    params=[
        pytest.param(["cpu", "cpu"], id="cpu-cpu"),
        pytest.param(["cuda:0", "cpu"], id="cuda-cpu", marks=pytest.mark.cuda),
        pytest.param(["cuda:0", "cuda:0"], id="cuda-cuda", marks=pytest.mark.cuda),
    ]
)
def devices(request):
    return request.param


@pytest.fixture(autouse=True)
def _exact_and_quiet():
    """float64 throughout, and a warning of the wrapper or of cuDNN that no test expects fails."""
    torch.set_default_dtype(torch.float64)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "qatsync.DataParallel|RNN module weights")
        yield
    torch.set_default_dtype(torch.float32)
