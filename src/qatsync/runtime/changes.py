"""How a model has come to differ from its plan: layers that left, joined or are bypassed."""

import itertools
import math
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from qatsync._torch_private import run_while_tracing
from qatsync.capture.graph import Layer, module_of
from qatsync.capture.survey import module_info
from qatsync.distributed.shards import local
from qatsync.ops.sites import WeightSite
from qatsync.planning.plan import Plan
from qatsync.runtime.block_window import Window
from qatsync.runtime.method import Method
from qatsync.runtime.notices import CALL_REFRESH, some, warn_once
from qatsync.runtime.state import MARK, Root, is_prepared

# By a plan's token, since neither a compiled forward nor a replica can write to the model: when
# training last ran each weight site, and the sites whose weights it has used in some other way.
_last_run: defaultdict[str, dict[str, float]] = defaultdict(dict)
_clock = itertools.count()
_counts_from: weakref.WeakKeyDictionary[Root, int] = weakref.WeakKeyDictionary()
_bypassed: defaultdict[str, set[str]] = defaultdict(set)
# A graph that blocks share has an entry of its own in _last_run. These are, by a plan's token, each
# such graph that a block has run, and the names that the block's weight sites have in it.
_shared_runs: defaultdict[str, list[tuple[str, dict[str, str]]]] = defaultdict(list)
_suspected: set[str] = set()
# The models that a module has joined since they were last compared to their plans.
edited: weakref.WeakSet[Root] = weakref.WeakSet()
# The hidden copies of a model that came with a copied layer. They share its parameters until freed.
abandoned: weakref.WeakSet[Root] = weakref.WeakSet()


def note_trained(root: Root | Window, token: str, site: str) -> None:
    if type(root) is Window:
        _note(root.graph, site, True)
    else:
        _note(token, site, torch.compiler.is_compiling())


@run_while_tracing
def _note(token: str, site: str, is_traced: bool) -> None:
    runs = _last_run[token]
    if runs.get(site) != math.inf:
        runs[site] = math.inf if is_traced else next(_clock)  # a compiled forward tells only once


def note_shared_run(token: str, graph: str, names: dict[str, str]) -> None:
    _shared_runs[token].append((graph, names))


def forget_trained(root: Root) -> None:
    """What ran before the first step may have been a trial forward, and not the training loop."""
    _counts_from[root] = next(_clock)


@contextmanager
def replayed_later(roots: Sequence[Root]) -> Iterator[None]:
    """Around the capture of a CUDA graph, which like a compiled forward tells only once."""
    start = next(_clock)
    yield
    for root in roots:
        runs = _last_run[root._qatsync.plan.token]
        runs.update({site: math.inf for site, when in runs.items() if when > start})


def _trained(root: Root) -> set[str]:
    token, start = root._qatsync.plan.token, _counts_from.get(root, 0)
    trained = {site for site, when in _last_run[token].items() if when >= start}
    for graph, names in _shared_runs[token]:
        trained.update(site for site, name in names.items() if name in _last_run[graph])
    return trained


def check_for_bypasses(root: Root, held: set[int]) -> None:
    """After a step of the optimizer that holds the parameters with these ids."""
    plan = root._qatsync.plan
    if (found := _read_in_float(root, held)) and not _missing_modules(root):
        _bypassed[plan.token].update(found)
        warn_once(
            f"{plan.token} bypassed",
            f"training never calls {some(found)}. A loss that reads a layer's weight itself, as "
            "fused losses do, trains with it in float, and it then ships rounded. Have the loss "
            "call the layer, or keep the layer in float with Recipe(overrides=...).",
        )


def _read_in_float(root: Root, held: set[int]) -> list[str]:
    """Layers that never ran, though their weights have gradients, or though they are the head."""
    plan = root._qatsync.plan
    trained = _trained(root)
    idle = [site for site in plan.weights if site.name not in trained]
    if not idle:
        return []
    parameters = dict(root.named_parameters())
    # A weight may be shared with a layer that did run. An embedding does not excuse its tied head.
    layers = (op.weight for key, op in plan.ops.items() if plan.graph.nodes[key].op.is_layer)
    excused = set().union(*(_made_of(site) for site in layers if site and site.name in trained))
    suspects = set().union(*map(_made_of, idle)) - excused
    stepped = {n for n, p in parameters.items() if n in suspects and id(p) in held and _moves(p)}
    # Beside adapters the head is frozen, so no gradient tells of it.
    frozen = {name for name, p in parameters.items() if not p.requires_grad}
    in_training = [op.weight for key, op in plan.ops.items() if key.path in plan.graph.train_calls]
    head = next(filter(None, reversed(in_training)), None)
    return [
        s.name
        for s in idle
        if _made_of(s) & (stepped | frozen if s is head and trained else stepped)
    ]


def _moves(parameter: nn.Parameter) -> bool:
    """``zero_grad(set_to_none=False)`` leaves a gradient on a layer that has not run since."""
    return parameter.grad is not None and bool(local(parameter.grad).count_nonzero())


def _made_of(site: WeightSite) -> set[str]:
    return {name for source in site.sources for name in source.parameters}


def check_layers(root: Root) -> None:
    """Warn once if modules that the plan relies on are gone."""
    edited.discard(root)
    if missing := _missing_modules(root):
        warn_once(
            changed_key(root._qatsync.plan),
            f"modules have been removed or replaced since prepare, as fusing or merging layers "
            f"does: {some(missing)}. What they quantized is in float now, which can cost the "
            f"integer kernels. {CALL_REFRESH}",
        )


def check_once(root: Root) -> None:
    """``check_layers`` at most once for each plan, so that a forward can afford it."""
    if (token := root._qatsync.plan.token) not in _suspected:
        _suspected.add(token)
        check_layers(root)


def changed_key(plan: Plan) -> str:
    return f"{plan.token} changed"


def _missing_modules(root: Root) -> list[str]:
    """Modules are found by their plans, so that a wrapper around one changes nothing."""
    plan = root._qatsync.plan
    present = {
        vars(module)[MARK].args[2].name: module_info(module).kind
        for module in root.modules()
        if _is_intercepted(module, root)
    }
    working = (
        module_of(k.path) for k, op in plan.ops.items() if op.does_work or k.kind == "batch_norm"
    )
    return [
        name
        for name in dict.fromkeys(working)
        if present.get(name) != plan.graph.modules[name].kind
    ]


def _is_intercepted(module: nn.Module, root: Root) -> bool:
    if not is_prepared(module) or vars(module)[MARK].args[1] is not root:
        return False
    # A wrapper around our forward keeps a reference to it, and a replacement does not. Two
    # references are always there: the mark, and getrefcount's argument.
    return type(vars(module).get("forward")) is Method or sys.getrefcount(vars(module)[MARK]) > 2


def present_layers(root: Root) -> list[Layer]:
    """The plan's layers, corrected for all that is known to have changed."""
    plan, missing = root._qatsync.plan, set(_missing_modules(root))
    bypassed = _bypassed[plan.token] - _trained(root)
    reasons = {}
    for key, op in plan.ops.items():
        if op.weight is not None and module_of(key.path) in missing:
            reasons[op.name] = "it was removed or replaced after prepare; call qatsync.refresh"
        elif op.weight is not None and op.weight.name in bypassed:
            reasons[op.name] = "training reads its weight without calling it"
    layers = [replace(each, reason=reasons.get(each.name, each.reason)) for each in plan.layers]
    added = [
        Layer(key, 0, "it was added after prepare; call qatsync.refresh")
        for name, module in root.named_modules()
        if is_prepared(module) and vars(module)[MARK].args[2].name not in plan.modules
        for key, parameter in module.named_parameters(name, recurse=False)
        if parameter.dim() > 1
    ]
    return [*layers, *added]
