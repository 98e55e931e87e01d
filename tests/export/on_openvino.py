"""Run a file on OpenVINO, in a process of its own.

Its CPU plugin installs a stack for signal handlers, and can leave that in place after freeing it.
The next signal, such as a later test's Ctrl-C, would then crash the process.
"""

import pickle
import subprocess
import sys


def run(path, x):
    """The first output, and the kind and precision of each kernel."""
    given = pickle.dumps((str(path), x.numpy()))
    done = subprocess.run([sys.executable, "-P", __file__], input=given, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def _run_here(path, x):
    sys.modules["openvino.tools.ovc"] = None  # importing the converter would send a usage report
    import openvino

    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = openvino.Core().compile_model(path, "CPU", options)
    ops = [op.get_rt_info() for op in compiled.get_runtime_model().get_ordered_ops()]
    kernels = [(op["layerType"].astype(str), op["runtimePrecision"].astype(str)) for op in ops]
    return compiled(x)[0], kernels


if __name__ == "__main__":
    pickle.dump(_run_here(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
