"""Finding the sites of a new plan that see the same tensors as sites of an old one.

A tensor is known by the ports that it passes. Fusing or merging layers keeps what their readers
see, so readers count first. Any other change alters all that is computed from its result: a module
that is new or different, a layer that was taken out, or an op that has come between two others.
"""

from collections import defaultdict
from collections.abc import Collection

from qatsync.capture.graph import Graph, Port, module_of
from qatsync.ops.sites import ActivationSite
from qatsync.planning.plan import Plan

Ports = frozenset[Port]


def matching_rows(
    old: Plan, new: Plan, replaced: Collection[str] = (), moved: Collection[str] = ()
) -> dict[int, int]:
    """For each row of ``new`` that can keep a range: the row of ``old`` that has it.

    Args:
        replaced: Modules that have kept their name and class, but have other weights.
        moved: Modules that now have another's name, as after a deletion from a ``Sequential``.
    """
    tensors = _Tensors(old.graph, new.graph, replaced, moved)
    rows_at: dict[tuple[Port, str], list[ActivationSite]] = defaultdict(list)
    for site, anchor in zip(old.sites, old.anchors, strict=True):
        rows_at[anchor].append(site)
    rows = {}
    for site, (port, inner) in zip(new.sites, new.anchors, strict=True):
        found = [each for p in tensors.same_as(port) for each in rows_at.get((p, inner), ())]
        found = [each for each in found if _covers(each, site)]
        if found:
            rows[site.row] = min(found, key=lambda each: (each.name != site.name, each.row)).row
    return rows


def _covers(old: ActivationSite, new: ActivationSite) -> bool:
    """A range that was cut at its limits does not say what lies beyond them."""
    return old.limits[0] <= new.limits[0] and old.limits[1] >= new.limits[1]


def changed_modules(old: Graph, new: Graph, replaced: Collection[str]) -> set[str]:
    """Those of ``new`` that are added, of another class, or have other weights."""
    changed = {name for name, info in new.modules.items() if old.modules.get(name) != info}
    resized = {
        module_of(key.path)
        for key, node in new.nodes.items()
        if key in old.nodes and old.nodes[key].weight_shape != node.weight_shape
    }
    return changed | resized | (new.modules.keys() & set(replaced))


class _Tensors:
    def __init__(
        self, old: Graph, new: Graph, replaced: Collection[str], moved: Collection[str]
    ) -> None:
        self._old, self._new = _by_port(old), _by_port(new)
        self._unreached = old.nodes.keys() & new.nodes.keys()
        self._layers = {key for key, node in old.nodes.items() if node.weight_shape}
        self._changed = changed_modules(old, new, {*replaced, *moved})
        gone = {name for name, info in old.modules.items() if new.modules.get(name) != info}
        self._removed = {name for name in gone if old.modules[name].has_state}
        harmless = _passing_through(new) & (_passing_through(old) | (self._changed - gone))
        altering = (self._changed - harmless - self._absorbing(new)) | (set(moved) - harmless)
        bits = sum(1 << i for i, name in enumerate(new.modules) if name in altering)
        self._altered: set[Ports] = set()
        for ports, upstream in new.tensors.items():
            follows = not self._altered.isdisjoint(new.parents[ports])
            if upstream & bits or follows or (ports not in old.tensors and self._is_rewired(ports)):
                self._altered.add(ports)

    def same_as(self, port: Port) -> Ports:
        """The ports that the tensor at this one passed in the old graph, if it is unchanged."""
        if port not in self._new:  # of a layer that no example reached
            is_same = port.key in self._unreached and module_of(port.key.path) not in self._changed
            return frozenset([port] if is_same else [])
        if not self._altered.isdisjoint(self._new[port]):
            return frozenset()
        return frozenset().union(*map(self._twin, self._new[port]))

    def _twin(self, ports: Ports) -> Ports:
        def likeness(other: Ports) -> tuple[object, ...]:
            sure = [port for port in ports & other if module_of(port.key.path) not in self._changed]
            readers = sum(not port.is_output for port in sure)
            return readers, len(sure), len(ports & other), sorted(other)

        candidates = (other for port in ports for other in self._old.get(port, ()))
        return max(candidates, key=likeness, default=frozenset())

    def _is_rewired(self, ports: Ports) -> bool:
        """Whether unchanged modules that met at this tensor did not before, or no longer do."""
        twin = self._twin(ports)
        unchanged = {
            port
            for port in ports ^ twin
            if port in self._old and port in self._new
            if module_of(port.key.path) not in self._changed
        }
        if any(port.is_output for port in unchanged & twin):
            return True
        joined = {other for port in unchanged & ports for other in self._old[port]}
        return not all(self._was_fused(other, twin) for other in joined)

    def _was_fused(self, before: Ports, after: Ports) -> bool:
        """Whether a layer made ``before``, and can have taken in what led from there to ``after``.

        That is a norm or the like, or the sum with a parallel branch, such as an adapter.
        """
        if not any(port.is_output and port.key in self._layers for port in before):
            return False
        readers = {port.key for port in before if not port.is_output}
        makers = {port.key for port in after if port.is_output}
        if all(key.kind == "add" for key in readers) and any(key.kind == "add" for key in makers):
            return True
        between = {key.path for key in readers} & {key.path for key in makers}
        return any(
            module_of(path) in self._removed
            and not any(key.path[: len(path)] == path for key in self._layers)
            for path in between
        )

    def _absorbing(self, new: Graph) -> set[str]:
        """The modules that take the input, or give the output, of one that was removed."""
        found = set()
        for ports in new.tensors:
            if own := [port for port in ports if module_of(port.key.path) in self._changed]:
                twin = self._twin(ports)
                sides = {p.is_output for p in twin if module_of(p.key.path) in self._removed}
                found |= {module_of(port.key.path) for port in own if port.is_output in sides}
        return found


def _by_port(graph: Graph) -> dict[Port, list[Ports]]:
    """Several tensors pass a port if the examples took different branches."""
    found = defaultdict(list)
    for ports in graph.tensors:
        for port in ports:
            found[port].append(ports)
    return dict(found)


def _passing_through(graph: Graph) -> set[str]:
    """The modules that return their input, as an identity or an idle dropout does."""
    return {
        module_of(port.key.path)
        for ports in graph.tensors
        for port in ports
        if port.is_output and not port.key.kind and port._replace(is_output=False) in ports
    }
