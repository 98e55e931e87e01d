"""Running the user's own model as a file would: on the CPU, in float32 and in eval mode.

A copy of the model will not do. Hooks and closures would still point at the original, and the
weights would take twice the memory. So the model is changed in place, and changed back.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qatsync import _torch_private as private
from qatsync.capture.preserve import modes_kept, parameters_kept, untouched
from qatsync.data_parallel.wrappers import unwrap
from qatsync.exporters.held_state import HeldState


def portable(tensor: Tensor) -> Tensor:
    """``tensor`` on the CPU and in float32. It shares its memory if it is so already."""
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    moved = tensor.data.to("cpu", dtype, copy=tensor.is_inference())
    return moved.contiguous() if moved.layout == torch.strided else moved


class PortableModel:
    """``module`` is the user's model, for as long as ``borrowed`` is open."""

    def __init__(self, module: nn.Module, stand_ins: "_StandIns") -> None:
        self.module, self._stand_ins = module, stand_ins
        self._held = HeldState(module, stand_ins.current)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._stand_ins if self._stand_ins.converts else nullcontext(), _uncompiled():
            return self.module(*args, **kwargs)

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """Undo what the calls in this block do to the model's state."""
        try:
            with untouched(self.module):
                yield
        finally:
            self._held.restore()


@contextmanager
def borrowed(model: nn.Module) -> Iterator[PortableModel]:
    model, stand_ins = _unwrapped(model), _StandIns()
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(_no_autocast())
        stack.enter_context(torch.device("cpu"))
        _check_parameters(model)
        stack.callback(stand_ins.free)
        stack.enter_context(untouched(model))
        _make_portable(model, stand_ins)
        stack.enter_context(parameters_kept(model))  # eval() may merge an adapter into its weight
        stack.enter_context(modes_kept(model))
        model.eval()
        yield PortableModel(model, stand_ins)


def _unwrapped(model: nn.Module) -> nn.Module:
    # Lightning Fabric's wrapper casts the inputs to half precision.
    is_fabric = type(model).__name__ == "_FabricModule"
    return unwrap(model.module if is_fabric else model)  # type: ignore[arg-type]


def _check_parameters(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"{name} is on the meta device. Load the model's weights first.")
        if parameter.is_floating_point() and parameter.numel() and parameter.max().isnan():
            raise ValueError(f"{name} holds NaN, so there is nothing sound to export")


def _make_portable(model: nn.Module, stand_ins: "_StandIns") -> None:
    """Put other tensors in the modules. Changing a parameter's own data would drop DDP's hooks."""
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    for module in list(model.modules()):
        for table in (*private.module_tables(module), vars(module)):
            for name, value in list(table.items()):
                if isinstance(value, Tensor):
                    _put(module, table, name, stand_ins.of(value))
                elif isinstance(value, nn.Module) and _unwrapped(value) is not value:
                    table[name] = _unwrapped(value)
                elif isinstance(value, torch.device):
                    table[name] = torch.device("cpu")
                elif isinstance(value, torch.dtype) and value in dtypes:
                    table[name] = torch.float32


def _put(module: nn.Module, table: Any, name: str, tensor: Tensor) -> None:
    # The tables of a TorchScript module are views of C++ state, which nothing would put back.
    if not isinstance(module, torch.jit.ScriptModule):
        table[name] = tensor


class _StandIns(TorchFunctionMode):
    """A portable tensor for each of the model's.

    As a mode, it swaps them in where the model still reaches an original, as from a closure.
    """

    def __init__(self) -> None:
        self._pairs: dict[int, tuple[Tensor, Tensor]] = {}  # the original keeps its id taken
        self.converts = False

    def of(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._pairs:
            stand_in = portable(tensor)
            if isinstance(tensor, nn.Parameter):
                stand_in = nn.Parameter(stand_in, requires_grad=False)
            vars(stand_in).update(vars(tensor))
            self.converts |= not _is_portable(tensor)
            self._pairs[id(tensor)] = tensor, stand_in
        return self._pairs[id(tensor)][1]

    def current(self, tensor: Tensor) -> Tensor:
        """The tensor that ops will get in the place of this one."""
        return tensor if _is_portable(tensor) else self.of(tensor)

    def free(self) -> None:
        """torch's tracers keep references to parameters in their caches."""
        for _, stand_in in self._pairs.values():
            if stand_in.layout == torch.strided:
                stand_in.data = stand_in.new_empty(0)
        self._pairs.clear()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        named = {name: self._swapped(value) for name, value in (kwargs or {}).items()}
        return func(*self._swapped(args), **named)

    def _swapped(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._swapped, value))
        return self._pairs[id(value)][1] if id(value) in self._pairs else value


def _is_portable(tensor: Tensor) -> bool:
    return tensor.is_cpu and (tensor.dtype == torch.float32 or not tensor.is_floating_point())


def _uncompiled() -> AbstractContextManager[Any]:
    """A compiled ``forward`` would be compiled again for each size that the check tries."""
    if torch.compiler.is_compiling():
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


@contextmanager
def _no_autocast() -> Iterator[None]:
    """Keep autocast off in this thread, also where the model turns it on.

    Accelerate and Trainer leave it wrapped around ``forward``, and torch has no switch for that.
    """
    thread = threading.get_ident()
    methods = {name: getattr(torch.autocast, name) for name in ("__enter__", "__exit__")}

    def in_other_threads(method: Any) -> Any:
        return lambda *args: None if threading.get_ident() == thread else method(*args)

    with torch.autocast("cpu", enabled=False):
        try:
            for name, method in methods.items():
                setattr(torch.autocast, name, in_other_threads(method))
            yield
        finally:
            for name, method in methods.items():
                setattr(torch.autocast, name, method)
