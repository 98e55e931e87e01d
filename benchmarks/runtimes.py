"""Does each architecture of the sweep reach TensorRT and ExecuTorch?

    python -m benchmarks.runtimes [--target tensorrt|executorch] [NAME ...]

Each model of benchmarks/architectures.py is prepared for the target, calibrated and exported.
A file that disagrees with the model counts as a failure. Prints a column for each target.
"""

import argparse
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch

import qatsync
from benchmarks.architectures import ARCHITECTURES, annotated, run, warmed
from qatsync._examples import as_call
from qatsync._torch_private import tree_leaves
from qatsync.exporters.executorch.timing import kernels
from tests.export.engines import build


def for_tensorrt(model, example, folder):
    path = qatsync.export(model, example, folder / "model.onnx", dynamic_axes={}, float16=True)
    inputs = [x for x in tree_leaves(example) if torch.is_tensor(x)]
    if isinstance(example, dict):
        inputs = [example[each.name] for each in qatsync.load(path).session.get_inputs()]
    build(path, inputs)
    return "builds"


def for_executorch(model, example, folder):
    path = qatsync.export(model, example, folder / "model.pte")
    layers = [k for k in kernels(path, qatsync.load(path).inputs(*as_call(example))) if k.layer]
    assert layers, "the profile does not match the file's layers"
    return f"{sum(each.on_integers for each in layers)} of {len(layers)}"


TARGETS = {"tensorrt": for_tensorrt, "executorch": for_executorch}


def verdict(architecture, target):
    """A refusal is an answer. A wrong file is a failure."""
    model, example = warmed(architecture).eval(), architecture.inputs(2, 0)
    example = example[:1] if architecture.inputs is annotated else example
    qatsync.prepare(model, architecture.inputs(2, 0), qatsync.Recipe(placement=2), target=target)
    with qatsync.calibrate(model):
        run(model, architecture.inputs(4, 0))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "qatsync.*disagrees")
        try:
            return TARGETS[target](model, example, Path(folder))
        except ValueError as error:
            print(error, file=sys.stderr)
            return "no"
        except Exception:
            traceback.print_exc(limit=-3)
            return "failed"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default, all")
    parser.add_argument("--target", choices=TARGETS, help="by default, both")
    options = parser.parse_args()
    if unknown := set(options.names) - set(ARCHITECTURES):
        parser.error(f"unknown: {', '.join(unknown)}; the names are {', '.join(ARCHITECTURES)}")
    targets = [options.target] if options.target else list(TARGETS)
    print("| Model |", " | ".join(targets), "|\n|---|" + "---|" * len(targets))
    failed = False
    for name in options.names or ARCHITECTURES:
        cells = [verdict(ARCHITECTURES[name], target) for target in targets]
        failed |= "failed" in cells
        print("|", " | ".join([name, *cells]), "|", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
