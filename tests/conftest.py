import gc
import os
import signal

import pytest
import torch

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined, so it must be set before any is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made

# The models are tiny and the tests run side by side, so more threads only contend.
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    # Some tests press Ctrl-C. A background job ignores it, and a library may have taken it over.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # which nohup ignores
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="module")
def _quick_garbage_collection(request):
    """A full collection, which every export makes, takes a second with all frameworks imported.

    Frozen objects are also hidden from ``gc.get_objects``, by which prepare finds shared modules.
    """
    if not getattr(request.module, "SHARES_MODULES", False):
        gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
