"""A Hugging Face folder in the compressed-tensors format, which vLLM and transformers load."""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.dynamic_module_utils import custom_object_save

from qatsync.capture.graph import module_of
from qatsync.distributed import shards
from qatsync.exporters.named_tensors import (
    check_tokenizer,
    language_model,
    layout_of,
    named_tensors,
    notes_on,
)
from qatsync.exporters.saving import draft_of_folder
from qatsync.formats.integer import Integer
from qatsync.formats.rounded_scales import MXFP4, NVFP4
from qatsync.formats.scaled import WeightFormat
from qatsync.runtime.weights import QuantizedWeight
from qatsync.targets.rebuilding import loaded_class
from qatsync.targets.saved_names import as_saved

SHARD_BYTES = 500_000_000  # what is held in memory at once, unless one tensor is larger
_INDEX = "model.safetensors.index.json"
_EXPERTS = r".*\.experts\.\d+\..*"
_FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

Scheme = tuple[WeightFormat, bool]  # and whether the layer's input is quantized too


def write(model: nn.Module, example: Any, path: Path, *, tokenizer: Any = None) -> list[str]:
    root = language_model(model)
    if tokenizer is not None:
        check_tokenizer(tokenizer)
    _check_replaceable(path)
    with draft_of_folder(path, outdated=("model*.safetensors", _INDEX)) as draft:
        contents = _Contents(root)
        _save_shards(contents.tensors(), draft)
        config = contents.config()
        if getattr(root, "_auto_class", None):  # a model with code of its own
            custom_object_save(object.__new__(loaded_class(root)), draft, config)
        config.save_pretrained(draft)
        if root.can_generate():
            root.generation_config.save_pretrained(draft)
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
    plan = root._qatsync.plan
    notes = [] if root._qatsync.quantizer is None else list(plan.target.loader_caveats(plan.ops))
    if tokenizer is None:
        notes.append(f"{path} has no tokenizer, which vLLM needs; pass tokenizer=")
    return [*notes_on(root), *notes]


def _check_replaceable(path: Path) -> None:
    """A folder with other weights may be the only copy of the float model."""
    config = path / "config.json"
    has_model = config.exists() or any(path.glob("*.safetensors")) or any(path.glob("*.bin"))
    if has_model and not (config.is_file() and b'"compressed-tensors"' in config.read_bytes()):
        raise FileExistsError(f"{path} holds a model that is no earlier export; name another")


class _Contents:
    """``config`` describes what ``tensors`` has yielded."""

    def __init__(self, root: Any) -> None:
        self._root, self._target = root, root._qatsync.plan.target
        ops = root._qatsync.plan.ops
        self._quantized_inputs = {module_of(key.path) for key, op in ops.items() if op.inputs}
        self._schemes: dict[Scheme, list[str]] = defaultdict(list)
        self._in_float: list[str] = []
        self._keys: set[str] = set()
        self._experts: Scheme | None = None

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        tables = {name for name, m in self._root.named_modules() if isinstance(m, nn.Embedding)}
        for key, tensor in named_tensors(self._root):
            self._keys.add(key)
            module = key.rpartition(".")[0]
            if isinstance(tensor, QuantizedWeight):
                yield from self._compressed(tensor, module in self._quantized_inputs)
                continue
            parts = self._as_saved(key, tensor)
            if tensor.dim() > 1 and module not in tables:
                self._in_float += [module, *(name.rpartition(".")[0] for name in parts)]
            yield from parts.items()

    def _as_saved(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        quantized = self._root._qatsync.quantizer is not None
        return as_saved(self._root, key, tensor, quantized=quantized)

    def _compressed(self, weight: QuantizedWeight, inputs: bool) -> Iterator[tuple[str, Tensor]]:
        fmt, scales = weight.format, self._as_saved(weight.name, weight.scales)
        scheme = replace(fmt, learned=False), inputs
        if weight.codes.dim() == 2:
            self._schemes[scheme].append(weight.name.rpartition(".")[0])
        else:
            self._experts = scheme
        for key, codes in self._as_saved(weight.name, weight.codes).items():
            module = key.removesuffix(".weight")
            self._schemes[scheme].append(module)
            for name, tensor in _layer(codes, scales[key].to(weight.dtype), scheme).items():
                yield f"{module}.{name}", tensor

    def config(self) -> Any:
        root, layout = self._root, layout_of(self._root)
        config = copy.deepcopy(root.config)
        config.architectures = [loaded_class(root).__name__]
        config.dtype = shards.compute_dtype(root, "") or root.dtype
        if any(isinstance(fmt, NVFP4 | MXFP4) for fmt, _ in self._schemes):
            config.dtype = torch.bfloat16  # compressed-tensors decodes FP4 to nothing else
        head = f"{layout.head}.weight"
        if (layout.tied or head in layout.ties) and head in self._keys:
            config.tie_word_embeddings = False  # PEFT has given the head a weight of its own
        if self._schemes:
            config.quantization_config = self._quantization_config(layout.linear)
        return config

    def _targets(self, scheme: Scheme) -> list[str]:
        if len(self._schemes) == 1:
            return ["Linear"]
        if scheme != self._experts:
            return sorted(set(self._schemes[scheme]))
        # transformers finds the experts' scheme only by such a pattern.
        others = {name for name in self._schemes[scheme] if not re.match(_EXPERTS, name)}
        return [*sorted(others), f"re:{_EXPERTS}"]

    def _is_decoded_on_load(self) -> bool:
        """Otherwise transformers decodes at the first call of the whole model."""
        # ``generate`` calls an encoder before that.
        if self._target.has_encoder and not self._target.split and len(self._schemes) == 1:
            return not any(inputs for _, inputs in self._schemes)
        return any(
            self._target.unpacks_on_load(name, "pack" in _storage(scheme))
            for scheme, names in self._schemes.items()
            for name in names
        )

    def _quantization_config(self, linear: Iterable[str]) -> dict[str, Any]:
        quantized = {name for names in self._schemes.values() for name in names}
        groups = [_group(scheme, self._targets(scheme)) for scheme in self._schemes]
        formats = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": sorted({*linear, *self._in_float} - quantized),
        } | ({"dequantize": True} if self._is_decoded_on_load() else {})


def _group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    fmt, inputs = scheme
    kind = "int" if isinstance(fmt.number, Integer) else "float"
    number = {"num_bits": fmt.number.bits, "type": kind, "symmetric": True}
    strategy = "group" if fmt.group_size else "channel"
    weights = number | {"strategy": strategy, "group_size": fmt.group_size, "dynamic": False}
    if fmt.axis and fmt.group_size:  # only blocks can lie along a column
        weights |= {"strategy": "block", "group_size": None, "block_structure": [fmt.group_size, 1]}
    elif isinstance(fmt, NVFP4):
        weights |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    elif isinstance(fmt, MXFP4):
        weights |= {"scale_dtype": "torch.uint8"}
    return {
        "targets": targets,
        "format": _storage(scheme),
        "weights": weights,
        "input_activations": number | {"strategy": "token", "dynamic": True} if inputs else None,
    }


def _storage(scheme: Scheme) -> str:
    fmt, inputs = scheme
    if isinstance(fmt, NVFP4 | MXFP4):
        return f"{type(fmt).__name__.lower()}-pack-quantized"
    if isinstance(fmt.number, Integer):
        return "int-quantized" if inputs else "pack-quantized"
    return "float-quantized" if inputs else "naive-quantized"


def _layer(codes: Tensor, scales: Tensor, scheme: Scheme) -> dict[str, Tensor]:
    """The tensors that stand for one matrix."""
    fmt = scheme[0]
    if isinstance(fmt, NVFP4):
        return {
            "weight_packed": _packed_fp4(codes),
            "weight_scale": (scales.float() / fmt.tensor_scale).to(torch.float8_e4m3fn),
            "weight_global_scale": torch.tensor([1 / fmt.tensor_scale], dtype=torch.float32),
        }
    if isinstance(fmt, MXFP4):
        exponents = scales.float().log2().round() + 127
        return {"weight_packed": _packed_fp4(codes), "weight_scale": exponents.to(torch.uint8)}
    if _storage(scheme) != "pack-quantized":
        return {"weight": codes, "weight_scale": scales}
    return {
        "weight_packed": _packed_integers(codes, fmt.number.bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(codes.shape),
    }


def _packed_integers(codes: Tensor, bits: int) -> Tensor:
    """Each row as one stream of bits in int32 words, lowest first, with codes counted from 0."""
    width = codes.shape[1]
    # Eight codes fill so many bytes as one has bits.
    eights = F.pad(codes.short() + 2 ** (bits - 1), (0, -width % 32)).unflatten(1, (-1, 8))
    words = torch.zeros(eights.shape[:2], dtype=torch.int64, device=codes.device)
    for place in range(8):
        words |= eights[..., place].long() << place * bits
    stream = words.unsqueeze(-1).view(torch.uint8)[..., :bits].flatten(1).contiguous()
    return stream.view(torch.int32)[:, : (width * bits + 31) // 32]


def _packed_fp4(codes: Tensor) -> Tensor:
    """A sign bit above the index of the size, two to a byte, the first in the low half."""
    values = codes.float().contiguous()
    sizes = torch.bucketize(values.abs(), values.new_tensor(_FP4_SIZES), out_int32=True)
    halves = sizes.to(torch.uint8) | (values < 0).to(torch.uint8) << 3
    return halves[:, 0::2] | halves[:, 1::2] << 4


def _save_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    keys, total = [], 0
    for index, shard in enumerate(_shards(tensors)):
        save_file(shard, part := folder / f"{index}.part", {"format": "pt"})
        # safetensors lets only the owner read, and a server often runs as another user.
        part.chmod(folder.stat().st_mode & 0o666)
        keys.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(keys) == 1:
        (folder / "0.part").rename(folder / "model.safetensors")
        return
    files: dict[str, str] = {}
    for index, held in enumerate(keys):
        name = f"model-{index + 1:05}-of-{len(keys):05}.safetensors"
        (folder / f"{index}.part").rename(folder / name)
        files |= dict.fromkeys(held, name)
    content = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / _INDEX).write_text(json.dumps(content, indent=2) + "\n")


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for key, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        # A copy, since safetensors refuses parts of one tensor.
        shard[key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        size += tensor.nbytes
    yield shard
