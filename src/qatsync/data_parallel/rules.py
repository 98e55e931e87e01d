"""Which rule merges each buffer and attribute that forward writes."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from qatsync import _torch_private as private
from qatsync.data_parallel.rebind import Pair
from qatsync.data_parallel.structure import AUTO

REDUCTIONS = ("mean", "sum", "min", "max", "first")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def validate(spec: Any, words: tuple[str | None, ...], argument: str) -> None:
    """Refuse anything but axes and these words, at any depth."""
    if isinstance(spec, (dict, list, tuple)):
        for part in spec.values() if isinstance(spec, dict) else spec:
            validate(part, words, argument)
    elif type(spec) is not int and not (isinstance(spec, str | None) and spec in words):
        choices = ", ".join(map(repr, words))
        raise ValueError(f"{argument} holds {spec!r}; expected an axis or one of {choices}")


def inherits(kind: type, class_name: str) -> bool:
    """By name, for the classes of torch.ao, which is deprecated and so never imported."""
    return any(
        base.__name__ == class_name and base.__module__.startswith("torch") for base in kind.__mro__
    )


def known_rules(module: nn.Module) -> Iterator[tuple[str, str]]:
    """Rules for the state of torch's own layers. "first" is for what every replica agrees on."""
    kind = type(module)
    if isinstance(module, private.BatchNorm):
        yield from ((name, "first") for name in _STATISTICS)
    elif isinstance(module, private.InstanceNorm):
        yield from ((name, "mean") for name in _STATISTICS[:2])
    elif isinstance(module, private.SpectralNorm):
        yield from ((name, "first") for name in private.SPECTRAL_VECTORS)
    elif inherits(kind, "MinMaxObserver") or inherits(kind, "PerChannelMinMaxObserver"):
        yield from (("min_val", "min"), ("max_val", "max"))
    elif inherits(kind, "FakeQuantizeBase"):
        yield from (("scale", "first"), ("zero_point", "first"))
    elif isinstance(module, nn.RNNBase):
        yield from ((name, "first") for name in private.RNN_WEIGHT_LISTS)
    for hook in private.forward_hook_tables(module)[0].values():
        if isinstance(hook, (WeightNorm, SpectralNorm)):
            yield from ((hook.name + suffix, "first") for suffix in ("", "_u", "_v"))


def declared_rules(module: nn.Module) -> Mapping[str, Any] | None:
    return vars(module).get("_merge_rules", getattr(type(module), "_merge_rules", None))


class Rules:
    """A module's own ``_merge_rules`` come first, then the user's globs, then the known layers."""

    def __init__(self, modules: Mapping[str, nn.Module], globs: Mapping[str, Any]) -> None:
        self.declared: dict[str, Any] = {}
        self._known: dict[str, Any] = {}
        self._globs = globs
        self._cache: dict[str, Any] = {}
        for name, module in modules.items():
            prefix = f"{name}." if name else ""
            own = dict(declared_rules(module) or {})
            validate(own, REDUCTIONS, f"{prefix}_merge_rules")
            self.declared.update({prefix + key: rule for key, rule in own.items()})
            self._known.update({prefix + key: rule for key, rule in known_rules(module)})
        self.buffers = {name for name, _ in modules[""].named_buffers(remove_duplicate=False)}
        self._sums = "sum" in globs.values()

    def of(self, name: str) -> Any:
        """The rule for this name, or else for the attribute that it is a part of."""
        if name not in self._cache:
            matches = (rule for glob, rule in self._globs.items() if fnmatchcase(name, glob))
            rule = self.declared.get(name, next(matches, self._known.get(name, AUTO)))
            if rule == AUTO and "." in name:
                rule = self.of(name.rpartition(".")[0])
            self._cache[name] = rule
        return self._cache[name]

    def starts_at_zero(self, name: str) -> bool:
        """Whether replicas but the first start this attribute from zero.

        Their sum is then right whether forward adds to the value or replaces it.
        """
        summed = self._sums and self.of(name) == "sum"
        return summed and name not in self.declared and name not in self.buffers

    def summed_numbers(self, pairs: Iterable[Pair]) -> Iterator[tuple[Pair, Any]]:
        """The containers and keys of the Python numbers that start at zero."""
        for pair in pairs if self._sums else ():
            items = pair.copy.items() if isinstance(pair.copy, dict) else enumerate(pair.copy)
            for key, value in [] if isinstance(pair.copy, set) else list(items):
                if type(value) in (int, float) and self.starts_at_zero(f"{pair.prefix}{key}"):
                    yield pair, key

    def combines(self, name: str) -> bool:
        """Whether the merged value needs every replica's."""
        return self.of(name) not in (AUTO, "first")
