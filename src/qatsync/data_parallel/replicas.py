"""The replicas of a model, kept between calls and brought up to date before each."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from qatsync._torch_private import module_tables
from qatsync.data_parallel.mirror import Mirror, can_mirror
from qatsync.data_parallel.observers import share_observer
from qatsync.data_parallel.rebind import CONTAINERS, Pair, Rebinder
from qatsync.data_parallel.rules import Rules, declared_rules
from qatsync.data_parallel.watch import Watch

# A change to more modules than this, such as train(), is unlikely to come again at every call.
_FEW = 8


class Replica:
    """A second tree of modules around the given tensors. Its attributes are its own."""

    def __init__(self, modules: Mapping[str, nn.Module], tensors: Iterable[tuple[Any, Any]]):
        self.modules = {name: object.__new__(type(module)) for name, module in modules.items()}
        self.root = self.modules[""]
        matched = [*tensors, *zip(modules.values(), self.modules.values(), strict=True)]
        self.known = {id(source): copy for source, copy in matched}
        self.origin = {id(copy): source for source, copy in matched}

    def fill(
        self, modules: Mapping[str, nn.Module], rebinder: Rebinder, sums: Rules | None = None
    ) -> Watch:
        """Give these modules the original's attributes, and watch them from now on."""
        namespaces: set[int] = set()
        for name, module in modules.items():
            replica = self.modules[name]
            rebinder.fill(module, replica, name)
            share_observer(replica)
            _keep_rnn_flat(replica)
            namespaces.update(map(id, (vars(replica), *module_tables(replica))))
        for pair, key in sums.summed_numbers(rebinder.pairs) if sums else ():
            pair.copy[key] = type(pair.copy[key])()
        return Watch([pair.copy for pair in rebinder.pairs], namespaces)


class Replicas:
    """The first replica uses the original's parameters and buffers, and the others use copies.

    Most modules are *settled*: they are copied once, and then only watched. A *restless* one is
    copied for every call, because it holds a tensor that is not mirrored or its attributes change.
    """

    def __init__(self, devices: Sequence[torch.device], merge: Mapping[str, Any]) -> None:
        self.devices, self._merge = devices, merge
        self.modules: dict[str, nn.Module] = {}
        self.restless: dict[str, nn.Module] = {}
        self.parameters = self.buffers = Mirror([], devices[1:])
        self._restless_names: set[str] = set()
        self._stale = True

    def update(self, root: nn.Module) -> bool:
        """Follow the original's structure. False if it has lazy layers that have not run yet."""
        if self._stale or not self._follows(root):
            self._stale = True
            if any(map(nn.parameter.is_lazy, [*root.parameters(), *root.buffers()])):
                return False
            self._build(root)
            self._stale = False
        return True

    def refresh(self) -> None:
        self.parameters.refresh()
        # Buffers are small, and comparing them would cost more than sending them.
        self.buffers.refresh(always=True)

    def unsettle(self, names: Iterable[str]) -> None:
        self._restless_names.update(names)
        self._stale = True

    def _follows(self, root: nn.Module) -> bool:
        changed = {self._owners[position] for position in self._watch.changed()}
        if len(changed) <= _FEW:
            self._restless_names |= changed
        return (
            not changed
            and root is self.modules[""]
            and list(map(type, self.modules.values())) == self._types
            and all(map(is_, map(declared_rules, self.restless.values()), self._declared))
            and self.parameters.fits()
            and self.buffers.fits()
        )

    def _build(self, root: nn.Module) -> None:
        self.modules = dict(root.named_modules())
        _require_replicable(root, self.devices[0])
        for module in self.modules.values():
            _flatten_rnn(module)  # a deep copy is not flat
        self.rules = Rules(self.modules, self._merge)
        parameters = dict(root.named_parameters())
        buffers = {k: v for k, v in root.named_buffers() if not self.rules.combines(k)}
        self.names = {id(v): k for k, v in (*root.named_buffers(), *parameters.items())}
        self.sizes = {n for t in (*parameters.values(), *root.buffers()) for n in t.shape}
        self.parameters = self._mirror(self.parameters, parameters.values())
        self.buffers = self._mirror(self.buffers, buffers.values())
        ruled = (self.rules.of(self.names[id(t)]) == "first" for t in self.buffers.tensors)
        self.quiet_buffers = {index for index, quiet in enumerate(ruled) if quiet}
        self.owned = {
            id(value): f"{name}.{key}".removeprefix(".")
            for name, module in self.modules.items()
            for key, value in vars(module).items()
            if isinstance(value, CONTAINERS)
        }
        # The ids above must not pass to other objects.
        self._alive = [list(vars(module).values()) for module in self.modules.values()]
        while not self._settle():
            pass
        self._watch_original()
        self._flatten_recurrent_weights()

    def _mirror(self, old: Mirror, tensors: Iterable[Tensor]) -> Mirror:
        wanted = list(filter(can_mirror, tensors))
        if len(wanted) == len(old.tensors) and all(map(is_, wanted, old.tensors)) and old.fits():
            return old
        # New memory, since a graph that has yet to run backward may have saved the old values.
        return Mirror(wanted, self.devices[1:])

    def _settle(self) -> bool:
        """Build the replicas, unless that shows more modules to be restless."""
        self.restless = {k: m for k, m in self.modules.items() if k in self._restless_names}
        settled = {k: m for k, m in self.modules.items() if k not in self.restless}
        sources = [*self.parameters.tensors, *self.buffers.tensors]
        copies = [p + b for p, b in zip(self.parameters.copies, self.buffers.copies, strict=True)]
        self.all: list[Replica] = []
        self.settled: list[tuple[list[Pair], Watch]] = []

        def note_tensor(tensor: Tensor, name: str) -> Tensor:
            self._restless_names.add(rebinder.owner)
            return tensor

        for tensors in (sources, *copies):
            replica = Replica(self.modules, zip(sources, tensors, strict=True))
            rebinder = Rebinder(replica.known, self.owned, note_tensor)
            watch = replica.fill(settled, rebinder)
            self._restless_names |= {p.owner for p, _ in self.rules.summed_numbers(rebinder.pairs)}
            if not self._restless_names.isdisjoint(settled):
                return False
            replica.known.update(rebinder.made)
            replica.origin.update(rebinder.origin)
            self.all.append(replica)
            self.settled.append((rebinder.pairs, watch))
        self.shared = rebinder.shared
        return True

    def _watch_original(self) -> None:
        watched = [(pair.source, pair.owner) for pair in self.settled[0][0]]
        for name, module in self.restless.items():
            parameters, _, submodules = module_tables(module)
            watched += [(parameters, name), (submodules, name)]
        tables = [(vars(module), *module_tables(module)) for module in self.modules.values()]
        self._watch = Watch([c for c, _ in watched], {id(t) for row in tables for t in row})
        self._owners = [owner for _, owner in watched]
        self._types = list(map(type, self.modules.values()))
        self._declared = list(map(declared_rules, self.restless.values()))

    def _flatten_recurrent_weights(self) -> None:
        """A model on the CPU has no cuDNN layout for its replicas to inherit."""
        for name, module in self.modules.items():
            settled = name not in self.restless
            if isinstance(module, nn.RNNBase) and settled and self.devices[0].type == "cpu":
                self.parameters.refresh()
                for replica in self.all[1:]:
                    _flatten_rnn(replica.modules[name])


def _require_replicable(root: nn.Module, home: torch.device) -> None:
    for name, module in root.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(
                f"{name or 'the model'} is a TorchScript module, whose state is out of Python's "
                "reach. Wrap the module that it was made from."
            )
        if isinstance(module, nn.DataParallel) or getattr(type(module), "splits_batches", False):
            raise TypeError(f"{name or 'the model'} is a DataParallel already. Wrap it only once.")
    for name, tensor in (*root.named_parameters(), *root.named_buffers()):
        if tensor.device != home:
            raise RuntimeError(
                f"{name} is on {tensor.device}, but the model must be on {home} (device_ids[0]). "
                f"Call model.to({str(home)!r})."
            )


def _flatten_rnn(module: nn.Module) -> None:
    """cuDNN wants an RNN's weights in one block. Weights that are flat already stay in place."""
    if isinstance(module, nn.RNNBase):
        storages = {weight.untyped_storage().data_ptr() for weight in module.parameters()}
        if len(storages) > 1:
            type(module).flatten_parameters(module)


def _keep_rnn_flat(replica: nn.Module) -> None:
    """Code written for torch's wrapper flattens in every forward, which would undo the mirror."""
    if isinstance(replica, nn.RNNBase):
        vars(replica)["flatten_parameters"] = partial(_flatten_rnn, replica)
