"""One compiled graph for all the blocks of a model that are alike, as a float model has.

torch.compile reuses a graph while all the Python values that it read are the same. In each block,
a plan's names and rows differ, and so do the methods that ``prepare`` has put on its modules. For
the length of a call, both give way to ones that the block shares with its equals.
"""

import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

from torch import nn

from qatsync._torch_private import more_graphs
from qatsync.planning.blocks import BlockPlan, Place, plan_block
from qatsync.planning.plan import Plan
from qatsync.runtime import changes
from qatsync.runtime.block_window import MEMBER, Member, Window
from qatsync.runtime.method import Method, copy_of
from qatsync.runtime.state import NEW, Root


class _Kind(NamedTuple):
    """What alike blocks have in common."""

    plan: BlockPlan
    methods: list[tuple[type, str]]
    functions: list[Callable[..., Any]]  # for each of those
    blocks: set[str]  # their names


_kinds: weakref.WeakKeyDictionary[Plan, list[_Kind]] = weakref.WeakKeyDictionary()


class _Block:
    def __init__(self, module: nn.Module, plan: Plan) -> None:
        self.module = module
        self.plan: Plan | None = plan  # None once its layers have changed
        self.kind: _Kind | None = None  # None if it needs a graph of its own
        self.place = Place({}, {})
        self.graphs = {""}  # that it has run
        # A module's attributes, one's name, the arguments of the method there, and its stand-in.
        self.swaps: list[tuple[dict[str, Any], str, tuple[Any, ...], MethodType]] = []


def call(module: nn.Module, root: Root, compiled: Callable[..., Any], args: Any, kw: Any) -> Any:
    """Call a compiled block that takes nothing from its caller's plan or state."""
    block = _block_of(module, root) or _make_block(module, root)
    if block.kind is None:
        return compiled(*args, **kw)
    window, swapped = Window(block, block.place.parts, root), []
    try:
        for attributes, name, bound, stand_in in block.swaps:
            if type(method := attributes.get(name)) is Method and method.args is bound:
                swapped.append((attributes, name, method, stand_in))
                attributes[name] = stand_in
        # Alike blocks may still need a graph each, for their rates of dropout or their numbers.
        with more_graphs(len(block.kind.blocks)):
            return window.call(compiled, args, kw)
    finally:
        if window.graph not in block.graphs:
            block.graphs.add(window.graph)
            changes.note_shared_run(root._qatsync.plan.token, window.graph, block.place.weights)
        for attributes, name, method, stand_in in swapped:
            if attributes.get(name) is stand_in:
                attributes[name] = method


def forget(module: nn.Module) -> None:
    """After a change to the children of a module, which may be in a block."""
    if member := vars(module).get(MEMBER):
        member.block.plan = None


def _block_of(module: nn.Module, root: Root) -> _Block | None:
    if not (member := vars(module).get(MEMBER)):
        return None
    block = member.block
    return block if block.plan is root._qatsync.plan and block.module is module else None


def _make_block(module: nn.Module, root: Root) -> _Block:
    block = _Block(module, plan := root._qatsync.plan)
    methods = {each: found for each in module.modules() if (found := _methods(each, root))}
    plans = [found[0].args[2] for found in methods.values()]
    name = plans[0].name.removesuffix(NEW)
    if (planned := plan_block(name, plans)) is None:
        _enrol(module, Member(block, plans[0], {}))
        return block
    block_plan, block.place = planned
    members = [each for each, own in zip(methods, block_plan.modules, strict=True) if own]
    in_order = [method for each in members for method in methods[each]]
    kind = block.kind = _kind_of(plan, block_plan, in_order)
    kind.blocks.add(name)
    for each, own in zip(members, filter(None, kind.plan.modules), strict=True):
        _enrol(each, Member(block, own, {method.__name__: method.args for method in methods[each]}))
    for method, function in zip(in_order, kind.functions, strict=True):
        owner = method.args[0]
        block.swaps.append((vars(owner), method.__name__, method.args, MethodType(function, owner)))
    return block


def _methods(module: nn.Module, root: Root) -> list[Method]:
    """Its forward, and any that this calls in turn."""
    own = (each for each in vars(module).values() if type(each) is Method)
    found = {method.__name__: method for method in own if root in method.args[1:2]}
    names = found["forward"].args[2].entry_points if "forward" in found else ()
    return [found[name] for name in names if name in found]


def _enrol(module: nn.Module, member: Member) -> None:
    forget(module)  # of a block around this one, or inside it
    vars(module)[MEMBER] = member


def _kind_of(plan: Plan, block_plan: BlockPlan, methods: list[Method]) -> _Kind:
    names = [(type(method.args[0]), method.__name__) for method in methods]
    kinds = _kinds.setdefault(plan, [])
    kind = next((each for each in kinds if each[:2] == (block_plan, names)), None)
    if kind is None:
        kinds.append(kind := _Kind(block_plan, names, list(map(_unbound, methods)), set()))
    return kind


def _unbound(method: Method) -> Callable[..., Any]:
    """The same call, as a function of the module. Dynamo tells partials apart by identity."""
    function, name = method.func, method.__name__

    def unbound(module: nn.Module, /, *args: Any, **kw: Any) -> Any:
        return function(*getattr(module, MEMBER).bound[name], *args, **kw)

    whole = inspect.signature(function)
    module, _, _, _, _, *others = whole.parameters.values()
    return copy_of(unbound, whole.replace(parameters=[module, *others]))
