"""The runtimes that a model can be trained for, one file each."""

from qatsync.targets import onnxruntime, tensorrt
from qatsync.targets.base import Target

TARGETS = {target.name: target for module in (onnxruntime, tensorrt) for target in module.TARGETS}


def get_target(name: str) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ValueError(f"unknown target {name!r}; the targets are {', '.join(TARGETS)}")
    return TARGETS[name]
