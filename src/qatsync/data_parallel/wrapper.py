"""The wrapper itself: its arguments, and its checkpoints."""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from qatsync._torch_private import prefix_state_dict
from qatsync.data_parallel.rules import REDUCTIONS, validate
from qatsync.data_parallel.runner import Runner
from qatsync.data_parallel.split import SAMPLES
from qatsync.data_parallel.structure import AUTO

Device = int | str | torch.device
T = TypeVar("T", bound=nn.Module)


class DataParallel(nn.Module, Generic[T]):
    """Splits each batch over several devices, and gives what the unwrapped model would.

    Where that cannot be known, it warns or raises. docs/data-parallel.md has the details.

    Args:
        module: Any model. It must be on ``device_ids[0]`` by the first call.
        device_ids: Indices, names or devices. They may repeat and may name ``"cpu"``.
            The default is every accelerator; with none, the model runs as it is.
        output_device: Where outputs go. The default is ``device_ids[0]``.
        dim: The batch axis of the first tensor argument.
        in_dims: For each argument (a tuple by position, or a dict by name): an axis, ``None``
            for not split, ``"samples"`` for a list with one item per sample, or ``"auto"``.
        out_dims: Mirrors the output: an axis, ``None``, ``"auto"``, or a word as in ``merge``.
        merge: Maps globs over the names of buffers and attributes that forward writes to an
            axis, ``"mean"``, ``"sum"``, ``"min"``, ``"max"`` or ``"first"``.
        sync: Whether batch norm, torch.ao's observers and ``pad_packed_sequence`` see the whole
            batch. If not, they see one chunk each, as under ``torch.nn.DataParallel``.
    """

    splits_batches = True

    def __init__(
        self,
        module: T,
        device_ids: Sequence[Device] | None = None,
        output_device: Device | None = None,
        dim: int = 0,
        *,
        in_dims: Any = None,
        out_dims: Any = None,
        merge: Mapping[str, int | str] | None = None,
        sync: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"DataParallel wraps an nn.Module, not a {type(module).__name__}")
        if type(dim) is not int:
            raise TypeError(f"dim is an axis, not {dim!r}")
        validate(in_dims, (None, AUTO, SAMPLES), "in_dims")
        validate(out_dims, (None, AUTO, *REDUCTIONS), "out_dims")
        if merge is not None and not isinstance(merge, Mapping):
            raise TypeError(f"merge maps names to rules, such as {{'*.count': 'sum'}}: {merge!r}")
        for rule in (merge or {}).values():
            validate(
                str(rule) if isinstance(rule, (dict, list, tuple)) else rule, REDUCTIONS, "merge"
            )
        self.module = module
        self.device_ids = _device_ids(device_ids)
        self.output_device = next(iter(self.device_ids), None)
        if output_device is not None:
            self.output_device = _device_id(output_device)
        self.dim, self.in_dims, self.out_dims = dim, in_dims, out_dims
        self.merge, self.sync = dict(merge or {}), sync
        self._runner: tuple[Any, Runner] | None = None
        if len({*self.device_ids}) == 1:
            module.to(self.src_device_obj)

    @property
    def src_device_obj(self) -> torch.device:
        return torch.device(self.device_ids[0] if self.device_ids else "cpu")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.device_ids:
            return self.module(*args, **kwargs)
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        return run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # These are public, and may have been changed since the last call.
        places = list(self.device_ids), self.output_device
        settings = places, self.dim, self.in_dims, self.out_dims, dict(self.merge), self.sync
        if self._runner is None or self._runner[0] != settings:
            devices = [torch.device(_device_id(device)) for device in self.device_ids]
            output = devices[0] if places[1] is None else torch.device(_device_id(places[1]))
            self._runner = settings, Runner(devices, output, *settings[1:])
        return self._runner[1](self.module, args, kwargs)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load a checkpoint of the wrapper, or one of the bare model."""
        bare = self.module.state_dict().keys()
        as_bare = sum(key in bare for key in state_dict)
        as_wrapped = sum(key[7:] in bare for key in state_dict if key.startswith("module."))
        if as_bare > as_wrapped:
            state_dict = prefix_state_dict(state_dict, "module")
        return super().load_state_dict(state_dict, strict, assign)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_runner": None}

    def extra_repr(self) -> str:
        return f"device_ids={self.device_ids}"


def _device_ids(given: Sequence[Device] | None) -> list[int | torch.device]:
    if given is None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        usable = accelerator is not None and accelerator.type != "mps"
        return list(range(torch.accelerator.device_count())) if usable else []
    if isinstance(given, (str, int, torch.device)) or not (ids := list(given)):
        raise ValueError(f"device_ids is a list of one or more devices, not {given!r}")
    return [_device_id(device) for device in ids]


def _device_id(device: Device) -> int | torch.device:
    """An accelerator goes by its index, as in torch.nn.DataParallel, where -1 is the CPU."""
    if device == -1 or (not isinstance(device, int) and torch.device(device).type == "cpu"):
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator else 0
    index = device if isinstance(device, int) else torch.device(device).index
    if accelerator and (isinstance(device, int) or torch.device(device).type == accelerator.type):
        index = torch.accelerator.current_device_index() if index is None else index
        if 0 <= index < count:
            return index
    raise ValueError(f"there is no device {device!r}: this machine has {count} accelerators")
