"""A model and its example, as a function from a list of tensors to a list of tensors."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qatsync import _trees as trees
from qatsync._examples import as_call
from qatsync._random_state import random_state_kept
from qatsync.exporters import caches
from qatsync.exporters.interface import Interface, by_name
from qatsync.exporters.output_layout import Number, Plain, describe
from qatsync.exporters.portable import PortableModel, portable

_REMEMBERS = (
    "the model's output depends on its earlier calls, and the file's cannot: it has the present "
    "state built in. Have forward take that state as an argument, and return the new one."
)
_PASS_A_CACHE = ". For a file that takes and returns it, put a filled one in the example."


class Call:
    def __init__(self, model: PortableModel, example: Any) -> None:
        self.model, self._portable = model.module, model
        self.untouched = model.untouched
        args, kwargs = caches.opened(as_call(example))
        self._has_cache = _has_cache([*args, *kwargs.values()])
        parameters = inspect.signature(self.model.forward).parameters
        # In the order of forward, so that names given by the user do not depend on a dict's.
        kwargs = {**{name: kwargs[name] for name in parameters if name in kwargs}, **kwargs}
        self._call = args, kwargs
        self._parameters = parameters
        self._positional = [
            name
            for name, parameter in parameters.items()
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        ]
        self._named = by_name(self._positional, args, kwargs)
        self._leaves = dict(trees.leaves(self._named))
        _check_arguments(self._leaves)
        trees.map_tensors(Tensor.detach, self._call)  # a container's refusal is not the model's
        self._choose_inputs({p: leaf for p, leaf in self._leaves.items() if torch.is_tensor(leaf)})
        _check_output(self._output)
        self.layout = describe(self._output)
        self.expected = flat(self._output)
        self.cache_inputs = caches.growing(self.example, self.expected)

    def _choose_inputs(self, given: dict[str, Tensor]) -> None:
        """A tensor that is passed twice becomes two inputs, unless the model can tell.

        nn.MultiheadAttention can: it runs other layers if its query is its key.
        """
        first: dict[int, str] = {}
        shared = {path: first.setdefault(id(tensor), path) for path, tensor in given.items()}
        self._take(given, shared)
        try:
            with self.untouched():
                self._output = self.structured([tensor.clone() for tensor in self.example])
        except Exception as error:
            raise ValueError(
                "the model does not run on the example, in eval mode, in float32 and on the CPU: "
                f"{type(error).__name__}: {error}"
            ) from error
        if len(first) < len(given):
            self._take(given, {path: path for path in given})
            with warnings.catch_warnings(action="ignore"):
                apart = self.run(self.example)
            if not all(map(torch.equal, apart, flat(self._output))):
                self._take(given, shared)

    def _take(self, given: dict[str, Tensor], sources: dict[str, str]) -> None:
        self._sources = sources
        self.paths = list(dict.fromkeys(sources.values()))
        self.example = [portable(given[path]) for path in self.paths]

    def structured(self, inputs: Sequence[Tensor]) -> Any:
        by_path = dict(zip(self.paths, inputs, strict=True))
        values = (by_path[source] for source in self._sources.values())
        args, kwargs = trees.map_tensors(lambda _: next(values), self._call)
        named = {name: caches.closed(value) for name, value in kwargs.items()}
        output = self._portable(*map(caches.closed, args), **named)
        return caches.opened(output) if self._has_cache else output

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The outputs in PyTorch. Neither the inputs nor the model keep a trace of it."""
        with self.untouched():
            return flat(self.structured([tensor.clone() for tensor in inputs]))

    def attempt(self, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        """The same for inputs that were made up, and that the model is free to reject."""
        try:
            with warnings.catch_warnings(action="ignore"):
                outputs = self.run(inputs)
        except Exception:
            return None
        return outputs if len(outputs) == len(self.expected) else None

    def left_out(self) -> list[str]:
        """What the model has, and a file cannot."""
        outputs = [
            f"the output {path} is a {type(leaf).__name__}, which the file leaves out"
            + (_PASS_A_CACHE if type(leaf).__name__ == "DynamicCache" else "")
            for path, leaf in trees.leaves(self._output)
            if not isinstance(leaf, Tensor | Plain)
        ]
        return [*outputs, _REMEMBERS] if self._remembers() else outputs

    def _remembers(self) -> bool:
        """Whether an earlier call changes the output. The example itself may be the last one."""
        other = [x.flip(list(range(x.dim()))) for x in self.example]
        other = [x / 2 if x.is_floating_point() else x for x in other]
        return any(map(self._differs_after, (self.example, other)))

    def _differs_after(self, earlier: Sequence[Tensor]) -> bool:
        with self.untouched(), warnings.catch_warnings(action="ignore"):
            try:
                with random_state_kept([], self.model.modules()):
                    self.structured([tensor.clone() for tensor in earlier])
                later = flat(self.structured([tensor.clone() for tensor in self.example]))
            except Exception:  # the model is free to reject what was made up
                return False
            return len(later) != len(self.expected) or not all(map(_same, later, self.expected))

    def output_paths(self) -> list[str]:
        found = [p for p, leaf in trees.leaves(self._output) if isinstance(leaf, Tensor | Number)]
        return [f"output.{p}" if p[:1].isdigit() else p or "output" for p in found]

    def names(
        self, inputs: Sequence[str] | None, outputs: Sequence[str] | None
    ) -> tuple[list[str], list[str]]:
        """Those of the file's inputs and outputs: the user's, or else the model's own."""
        inputs = _names("input", inputs, self.paths)
        own = [f"output.{name}" if name in inputs else name for name in self.output_paths()]
        outputs = _names("output", outputs, own)
        if both := set(inputs) & set(outputs):
            raise ValueError(f"{', '.join(sorted(both))} cannot name both an input and an output")
        return inputs, outputs

    def interface(self, input_names: Sequence[str], target: str) -> Interface:
        names = dict(zip(self.paths, input_names, strict=True))
        inputs = {path: names[source] for path, source in self._sources.items()}
        fixed = {path: repr(leaf) for path, leaf in self._leaves.items() if path not in inputs}
        required = [path for path in fixed if not self._can_be_left_out(path)]
        for name, parameter in self._parameters.items():
            if name not in self._named and isinstance(parameter.default, Number | str):
                fixed[name] = repr(parameter.default)
        cache = [input_names[place] for place in self.cache_inputs]
        return Interface(
            self._positional, inputs, fixed, self.layout, target, required=required, cache=cache
        )

    def _can_be_left_out(self, path: str) -> bool:
        """Whether a call without this fixed value cannot mean another value."""
        name, value = path.partition(".")[0], self._leaves[path]
        default = self._parameters[name].default if name in self._parameters else None
        if default is inspect.Parameter.empty:
            return path == name or value is None
        defaults = dict(trees.leaves({name: default}))
        if repr(defaults.get(path)) == repr(value):
            return True
        # transformers reads a switch such as use_cache=None from its config.
        is_switch = path in self._call[1] and default is None and isinstance(value, bool)
        return is_switch and self._is_same_without(path)

    def _is_same_without(self, keyword: str) -> bool:
        args, kwargs = call = self._call
        self._call = args, {name: value for name, value in kwargs.items() if name != keyword}
        try:
            outputs = self.attempt(self.example)
        finally:
            self._call = call
        return outputs is not None and all(map(_same, outputs, self.expected))


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and torch.allclose(a, b, equal_nan=True)


def flat(output: Any) -> list[Tensor]:
    """The tensors in an output. Numbers count too, since they may depend on the input."""
    found = [leaf for _, leaf in trees.leaves(output) if isinstance(leaf, Tensor | Number)]
    return [leaf if isinstance(leaf, Tensor) else _as_tensor(leaf) for leaf in found]


def _as_tensor(number: Any) -> Tensor:
    whole = torch.bool if isinstance(number, bool | torch.SymBool) else torch.int64
    is_float = isinstance(number, float | torch.SymFloat)
    return torch.scalar_tensor(number, dtype=torch.float32 if is_float else whole)


def _has_cache(arguments: list[Any]) -> bool:
    found = [each for each in arguments if isinstance(each, caches.Pairs)]
    if not all(each and each[0][0].numel() for each in found):
        raise ValueError(
            "the example's cache is empty, so its shapes are unknown. Run the model on a few "
            "tokens, and pass the cache that it returns. An ONNX file still takes an empty one."
        )
    return bool(found)


def _check_arguments(leaves: dict[str, Any]) -> None:
    if not any(isinstance(leaf, Tensor) for leaf in leaves.values()):
        raise ValueError("the example holds no tensor, so the file would have no input")
    for path, leaf in leaves.items():
        if not isinstance(leaf, Tensor) and trees.holds_data(leaf):
            raise TypeError(
                f"{path} is a {type(leaf).__name__}, whose data would be fixed in the file. Pass "
                "tensors, in tuples, lists, dicts or dataclasses."
            )


def _check_output(output: Any) -> None:
    if not trees.tensors(output):
        raise TypeError(
            f"the model returns a {type(output).__name__}, in which export finds no tensor. "
            "Return tensors, in tuples, lists, dicts or dataclasses."
        )


def _names(kind: str, given: Sequence[str] | None, own: list[str]) -> list[str]:
    if given is None:
        return own
    if isinstance(given, str) or not all(isinstance(name, str) and name for name in given):
        raise TypeError(f"{kind}_names must be a list of names, not {given!r}")
    if len(given) != len(own) or len(set(given)) != len(own):
        raise ValueError(
            f"{kind}_names needs {len(own)} different names, for {', '.join(own)}; got {given!r}"
        )
    return list(given)
