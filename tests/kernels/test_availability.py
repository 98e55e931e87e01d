"""Machines on which Triton is installed and cannot run, and the launch cache's key."""

import itertools
import sys

import pytest
import torch

import qatsync
from qatsync.backends import availability, dispatch
from qatsync.backends.triton import activation, launch
from tests.models import Residual, step

pytestmark = pytest.mark.runs()


@pytest.fixture(autouse=True)
def _untried(monkeypatch):
    monkeypatch.setattr(availability, "_obstacles", {})


def train(device):
    torch.manual_seed(0)
    x = torch.randn(2, 3, 8, 8, device=device)
    model = qatsync.prepare(Residual().to(device), x)
    return [step(model, x) for _ in range(2)]


def raising(error):
    def fail(*_):
        raise error

    return fail


def test_without_a_c_compiler_one_warning_and_the_same_steps(
    device, paths, by_reference, monkeypatch, tmp_path
):
    from triton.runtime import build

    # A GPU's driver begins by building its launcher, which the interpreter has no need of.
    monkeypatch.setattr(
        launch, "launch", lambda *_, **__: build.compile_module_from_src("", "launcher")
    )
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    getattr(getattr(build, "_find_compiler", None), "cache_clear", lambda: None)()
    with pytest.warns(UserWarning, match="Triton cannot run.*C compiler") as caught:
        losses = train(device)
    assert len(caught) == 1
    assert set(paths) <= {"cpu"}
    assert losses == by_reference(train, device)


def test_a_broken_installation_warns(device, monkeypatch):
    monkeypatch.setitem(sys.modules, launch.__name__, None)
    with pytest.warns(UserWarning, match="Triton cannot run.*ModuleNotFoundError"):
        train(device)


def test_old_gpus_warn_once_and_newer_ones_keep_their_kernels(monkeypatch):
    capabilities = [(6, 1), (7, 0), (5, 2)]
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    monkeypatch.setattr(launch, "launch_empty_kernel", lambda _: None)
    with pytest.warns(UserWarning, match="GPU 0 has compute capability 6.1") as caught:
        answers = [availability.triton_runs_on(index) for index in (0, 1, 2, 0)]
    assert answers == [False, True, False, False]
    assert len(caught) == 1


@pytest.mark.runs("activation._forward")
def test_running_out_of_memory_is_raised_and_triton_is_tried_again(device, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(launch, "launch_empty_kernel", raising(torch.OutOfMemoryError("full")))
        with pytest.raises(torch.OutOfMemoryError):
            train(device)
    train(device)


def test_an_error_in_a_real_kernel_is_raised(device, monkeypatch):
    monkeypatch.setattr(activation, "launch", raising(RuntimeError("a fault")))
    with pytest.raises(RuntimeError, match="a fault"):
        train(device)


def test_a_model_on_the_cpu_never_tries_triton(monkeypatch):
    monkeypatch.setattr(dispatch, "triton_runs_on", raising(AssertionError()))
    assert len(train("cpu")) == 2


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_arguments_that_triton_builds_apart_have_different_keys(monkeypatch, vendor):
    from triton._C.libtriton import native_specialize_impl
    from triton.backends import backends

    monkeypatch.setattr(launch, "_ROCM", vendor == "amd")
    small = torch.zeros(64)
    large = [torch.empty(n, dtype=torch.uint8, device="meta")[:16] for n in (2**31 - 1, 2**31)]
    numbers = [0, 1, 2, 16, 17, 2**31 - 1, 2**31, 2**31 + 1, -16, -(2**31) - 16, 1.0, None]
    arguments = [small, small[1:], small[4:], small.half(), *large, *numbers]
    builds = [
        native_specialize_impl(backends[vendor].compiler, arg, False, True, True)
        for arg in arguments
    ]
    assert (builds[4] != builds[5]) == (vendor == "amd")
    keys = [launch.traits_and_values((arg,))[0] for arg in arguments]
    for one, other in itertools.combinations(range(len(arguments)), 2):
        assert builds[one] == builds[other] or keys[one] != keys[other]
