import functools
import importlib
import pkgutil
import sys

import pytest
import torch

from qatsync.backends import cpu, dispatch
from qatsync.backends import triton as kernels

# Triton has wheels for Linux only.
collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture
def paths(monkeypatch):
    """The fast paths that ran: Triton kernels as ``module.function``, and ``cpu``."""
    paths, shortcut = [], cpu.fake_quantize

    def noted_shortcut(*args):
        if (y := shortcut(*args)) is not None:
            paths.append("cpu")
        return y

    monkeypatch.setattr(cpu, "fake_quantize", noted_shortcut)
    return paths


@pytest.fixture
def device(monkeypatch, paths):
    """Where the kernels run: a GPU, or else the CPU, in Triton's interpreter."""
    launching = importlib.import_module(f"{kernels.__name__}.launch")
    kind = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(dispatch, "_KERNEL_DEVICE", kind)

    def noted_launch(kernel, *args, **kwargs):
        paths.append(f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}")
        launching.launch(kernel, *args, **kwargs)

    for found in pkgutil.iter_modules(kernels.__path__):
        module = importlib.import_module(f"{kernels.__name__}.{found.name}")
        if module is not launching and hasattr(module, "launch"):
            monkeypatch.setattr(module, "launch", noted_launch)
    return kind


@pytest.fixture(autouse=True)
def _expect_paths(request, paths):
    """Fails a test that compared the reference with itself, though marked ``runs(path, ...)``."""
    expected = [name for mark in request.node.iter_markers("runs") for name in mark.args]
    test = request.node.obj

    @functools.wraps(test)
    def checked(*args, **kwargs):
        test(*args, **kwargs)
        assert [name for name in expected if name not in paths] == [], "these did not run"

    if "device" in request.fixturenames:
        assert request.node.get_closest_marker("runs"), "say which kernels this test runs"
    request.node.obj = checked


@pytest.fixture
def by_reference(monkeypatch, paths):
    """Calls a function with every shortcut turned off."""

    def call(function, *args):
        before = len(paths)
        with monkeypatch.context() as patch:
            patch.setattr(dispatch, "_KERNEL_DEVICE", None)
            patch.setattr(dispatch, "_host_takes", lambda *_: False)
            result = function(*args)
        assert paths[before:] == [], "the reference took a fast path"
        return result

    return call


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request, device):
    if request.param is torch.bfloat16 and device == "cpu":
        pytest.skip("Triton's interpreter truncates to bfloat16 where a GPU rounds")
    return request.param
