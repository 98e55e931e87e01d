"""Seeing what TorchScript and C++ code read, since their ops reach no torch function mode."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from qatsync import _torch_private as private
from qatsync._trees import tensors_in


class Bypassing(private.DispatchMode):
    """Reports the inputs of ATen ops. Whatever a torch function runs is ``accounted_for``."""

    supports_higher_order_operators = True

    def __init__(self, report: Callable[[list[Tensor]], None]) -> None:
        super().__init__()
        self.report = report

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        with private.no_torch_function():
            self.report(tensors_in((args, kwargs)))
            return func(*args, **(kwargs or {}))


@contextmanager
def accounted_for() -> Iterator[None]:
    _, active = private.active_modes()
    if active and isinstance(active[-1], Bypassing):
        with private.without_top_dispatch_mode():
            yield
    else:
        yield
