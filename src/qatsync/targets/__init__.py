"""The runtimes that a model can be trained for, one file each."""

from qatsync.targets import executorch, llama_cpp, onnxruntime, tensorrt, vllm
from qatsync.targets.base import Target

_MODULES = onnxruntime, tensorrt, executorch, vllm, llama_cpp

TARGETS: dict[str, Target] = {
    target.name: target for module in _MODULES for target in module.TARGETS
}


def get_target(name: str) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ValueError(f"unknown target {name!r}; the targets are {', '.join(TARGETS)}")
    return TARGETS[name]
