"""An exported file as a callable."""

import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from qatsync.exporters import caches, output_layout
from qatsync.exporters.interface import METADATA_KEY, Interface, as_input
from qatsync.exporters.verify import FLOAT_NOISE

_DTYPES = {"float": "float32", "double": "float64"}  # the others have torch's names
_TENSORRT = frozenset({"TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider"})


class Exported:
    """Takes the model's arguments and returns its outputs. ``session`` is ONNX Runtime's own."""

    noise = FLOAT_NOISE

    def __init__(
        self, path: Path, providers: Sequence[Any] | None = None, threads: int | None = None
    ) -> None:
        if not path.is_file():
            raise FileNotFoundError(f"there is no file at {path}")
        providers = providers or ["CPUExecutionProvider"]
        asked = {each if isinstance(each, str) else each[0] for each in providers}
        try:
            interface = _stored_interface(path)
            options = session_options(
                interface.target if interface else "onnxruntime", asked, threads
            )
            self.session = onnxruntime.InferenceSession(path, options, providers)
        except Exception as error:  # these errors have no common class
            raise ValueError(f"cannot load {path.name}: {error}") from error
        if asked & _TENSORRT and _TENSORRT.isdisjoint(self.session.get_providers()):
            warnings.warn(
                f"qatsync: TensorRT did not start, so {path.name} runs on "
                f"{self.session.get_providers()[0]}. It needs the onnxruntime-gpu package, which "
                "the 'export-gpu' extra installs, and TensorRT's libraries. To emulate it on the "
                "CPU, leave out providers=.",
                stacklevel=3,
            )
        self._inputs = {each.name: each for each in self.session.get_inputs()}
        self.output_names = [each.name for each in self.session.get_outputs()]
        self._interface = interface or self._plain_interface()

    def _plain_interface(self) -> Interface:
        """For a file that something else wrote."""
        outputs = tuple(torch.empty(0) for _ in self.session.get_outputs())
        layout = output_layout.describe(outputs[0] if len(outputs) == 1 else outputs)
        return Interface(list(self._inputs), {name: name for name in self._inputs}, {}, layout)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        feed = self._feed(args, kwargs)
        device = next((v.device for v in feed.values() if isinstance(v, Tensor)), "cpu")
        outputs = self.run([feed[name] for name in self._inputs])
        return output_layout.rebuild(self._interface.output, (each.to(device) for each in outputs))

    def arrays(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, np.ndarray]:
        """What the session takes for this call of the model."""
        return {
            name: _as_array(x, self._inputs[name]) for name, x in self._feed(args, kwargs).items()
        }

    def _feed(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        feed = self._interface.feed(args, kwargs)
        for name in self._interface.cache:
            if feed.get(name) is None:
                batch = len(next(x for x in feed.values() if x is not None and x.ndim))
                shape = [n if isinstance(n, int) else batch for n in self._inputs[name].shape]
                shape[caches.LENGTH_AXIS] = 0
                feed[name] = torch.empty(shape)
        return feed

    def run(self, inputs: Sequence[Any]) -> list[Tensor]:
        """The file's own outputs for its own inputs, both in the file's order."""
        feed = {
            name: _as_array(value, wanted)
            for (name, wanted), value in zip(self._inputs.items(), inputs, strict=True)
        }
        try:
            outputs = self.session.run(None, feed)
        except Exception as error:  # these errors have no common class, and name only a node
            shapes = ", ".join(f"{name} {list(value.shape)}" for name, value in feed.items())
            raise RuntimeError(f"ONNX Runtime fails on {shapes}: {str(error).strip()}") from error
        return [torch.from_numpy(output) for output in outputs]


def _stored_interface(path: Path) -> Interface | None:
    model = onnx.load(path, format="protobuf", load_external_data=False)
    stored = {entry.key: entry.value for entry in model.metadata_props}.get(METADATA_KEY)
    return Interface.from_json(stored) if stored else None


def target_of(path: Path) -> str:
    interface = _stored_interface(path)
    return interface.target if interface else "onnxruntime"


def session_options(
    target: str, providers: Collection[str] = (), threads: int | None = None
) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or torch.get_num_threads()
    options.log_severity_level = 4  # errors are raised in any case
    # By default, the float inputs of a layer with integer weights are rounded to 8 bits.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    if target == "onnxruntime-vnni":  # slower kernels on x86 without VNNI, which would saturate
        options.add_session_config_entry("session.x64quantprecision", "1")
    # ONNX Runtime's fusions break some graphs that are made for TensorRT. Turning them off also
    # folds the weights to float, so TensorRT itself must not get this option.
    if target == "tensorrt" and _TENSORRT.isdisjoint(providers):
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    return options


def _as_array(value: Any, wanted: onnxruntime.NodeArg) -> np.ndarray:
    name = wanted.type.removeprefix("tensor(").removesuffix(")")
    tensor = as_input(value, wanted.name, getattr(torch, _DTYPES.get(name, name)))
    if tensor.dim() != len(wanted.shape) or any(
        isinstance(size, int) and size != given
        for size, given in zip(wanted.shape, tensor.shape, strict=True)
    ):
        raise ValueError(
            f"{wanted.name} must have shape {wanted.shape}, not {list(tensor.shape)}; "
            "export's dynamic_axes= says which axes may vary"
        )
    return tensor.numpy()
