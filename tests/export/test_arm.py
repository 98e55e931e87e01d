"""The files on ONNX Runtime's Arm build, under qemu.

Needs qemu-aarch64-static (Debian's qemu-user-static) and micromamba. An Arm Python is installed
into pytest's cache on the first run.
"""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from qatsync import Activations, Recipe, Weights
from tests.export.helpers import Net, calibrated, with_live_statistics

pytestmark = pytest.mark.slow

# ONNX Runtime crashes on the host's own /proc/cpuinfo.
CPUINFO = """processor\t: 0
Features\t: fp asimd
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd08
CPU revision\t: 3

"""
RUN = """
import platform, sys, numpy, onnxruntime
assert platform.machine() == "aarch64"
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession("model.onnx", options)
numpy.savez("outputs.npz", *session.run(None, {"input_0": numpy.load("input.npy")}))
"""


@pytest.fixture(scope="module")
def arm_python(request):
    """The command that starts it, after qemu's own options."""
    prefix = request.config.cache.mkdir(f"arm-{onnxruntime.__version__}") / "python"
    sysroot = prefix / "aarch64-conda-linux-gnu/sysroot"
    if not (sysroot / "proc/cpuinfo").exists():
        conda = "micromamba create -q -y --no-pyc -c conda-forge --platform linux-aarch64"
        packages = ["python=3.11", "libstdcxx", "sysroot_linux-aarch64>=2.28"]
        subprocess.run([*conda.split(), "-p", prefix, *packages], check=True)
        pip = "-m pip install -q --no-compile --python-version 3.11 --only-binary :all:"
        platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in (17, 27, 28)]
        target = ["--target", prefix / "lib/python3.11/site-packages"]
        wheel = f"onnxruntime=={onnxruntime.__version__}"
        subprocess.run([sys.executable, *pip.split(), *platforms, *target, wheel], check=True)
        (sysroot / "proc").mkdir(exist_ok=True)
        (sysroot / "proc/cpuinfo").write_text(CPUINFO)
    return ["-L", sysroot, prefix / "bin/python3.11", "-I"]


def _block(net, x):
    x = net.stem(x)
    y = net.depthwise(x)
    y = y * net.excite(nn.functional.adaptive_avg_pool2d(y, 1)).sigmoid()
    y = torch.cat([x + net.project(y), x], dim=1)
    return y, net.head(nn.functional.adaptive_avg_pool2d(y, 1).flatten(1))


def _network():
    return Net(
        _block,
        stem=nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Hardswish()),
        depthwise=nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.SiLU()),
        excite=nn.Conv2d(16, 16, 1),
        project=nn.Sequential(nn.Conv2d(16, 16, 3, 1, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, 1, 1)),
        head=nn.Linear(32, 10),
    )


@pytest.mark.parametrize("target", ["onnxruntime", "onnxruntime-vnni"])
def test_arm_computes_what_x86_does(target, arm_python, ship, path):
    """In a plain session, on a CPU with dot products and on one without."""
    overrides = {"b": Recipe(Weights(4)), "c": Recipe(Weights(4), Activations(4))}
    networks = {name: _network() for name in "abc"}
    model = Net(lambda net, x: [*net.a(x), *net.b(x), *net.c(x)], **networks)
    x = torch.randn(2, 3, 12, 12)
    recipe = Recipe(overrides=overrides, placement=2)
    calibrated(with_live_statistics(model, x), x, recipe, target=target)
    expected = ship(model, x, dynamic_axes={})(x)
    np.save(path.with_name("input.npy"), x.numpy())
    for cpu in "cortex-a72", "neoverse-n1":
        command = ["qemu-aarch64-static", "-cpu", cpu, *arm_python, "-c", RUN]
        subprocess.run(command, cwd=path.parent, check=True)
        with np.load(path.with_name("outputs.npz")) as outputs:
            for actual, own in zip(outputs.values(), expected, strict=True):
                error = (torch.from_numpy(actual) - own).norm() / own.norm()
                assert error < 2e-3, f"{cpu}: {error:.2%}"  # a tie may be rounded the other way
