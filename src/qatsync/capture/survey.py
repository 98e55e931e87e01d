"""From examples to one graph. Each runs in both modes, since training has ops that eval lacks."""

import inspect
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from qatsync import _torch_private as private
from qatsync._examples import as_call
from qatsync.capture import without_values
from qatsync.capture.graph import (
    Calls,
    Graph,
    Key,
    ModuleInfo,
    Node,
    Numbering,
    Path,
    Source,
    Use,
    common_shape,
    module_of,
)
from qatsync.capture.trace import Call, Line, Trace, trace
from qatsync.ops.base import WeightedOp
from qatsync.ops.layers import ADDMM, LINEAR
from qatsync.ops.table import OPS
from qatsync.ops.weight_sources import Stored, WeightSource


def capture(model: nn.Module, example: Any, more_examples: Iterable[Any] = ()) -> Graph:
    """The graph of the model on these inputs. It needs no values, so all may be on ``meta``."""
    if not without_values.lacks_values(model):
        return _capture(model, example, more_examples)
    with without_values.runnable(model, [example, *more_examples]) as (first, *others):
        graph = _capture(model, first, others)
    for node in graph.nodes.values():
        node.spans.clear()  # they are made up
    return graph


def _capture(model: nn.Module, example: Any, more_examples: Iterable[Any]) -> Graph:
    graph = _survey(model, example, "the example")
    for index, another in enumerate(more_examples):
        graph.merge(_survey(model, another, f"more_examples[{index}]"))
    graph.modules = {name: module_info(module) for name, module in model.named_modules()}
    graph.matrices = [name for name, parameter in model.named_parameters() if parameter.dim() > 1]
    return graph


def module_info(module: nn.Module) -> ModuleInfo:
    forward = inspect.getattr_static(type(module), "forward")
    is_norm = isinstance(module, private.BatchNorm)
    kind = "BatchNorm" if is_norm else getattr(forward, "__qualname__", "")
    return ModuleInfo(kind, next(chain(module.parameters(), module.buffers()), None) is not None)


def _survey(model: nn.Module, example: Any, label: str) -> Graph:
    args, kwargs = as_call(example)
    try:
        evaluated = trace(model, args, kwargs, training=False)
    except Exception as error:
        raise ValueError(
            f"{label} does not fit this {type(model).__name__}: the float model, in eval mode, "
            f"raised {type(error).__name__}: {error}\n(A tuple is taken as the arguments, a dict "
            "as the keyword arguments, and anything else as the one argument.)"
        ) from error
    graph = evaluated.graph
    for path, call in evaluated.calls.items():
        numbers = {label: list(range(len(lines))) for label, lines in call.lines.items()}
        graph.eval_calls[path] = _calls(call, numbers)
    try:
        trained = trace(model, args, kwargs, training=True)
    except Exception:
        # Detectors, for one, need targets in training. Their layers keep their eval-mode numbers.
        return graph
    _add_training(graph, evaluated, trained, widen=model.training)
    return graph


def _calls(call: Call, numbers: dict[str, Any]) -> Calls:
    numberings = {
        label: Numbering(numbers[label], {len(lines)}, _loop(lines))
        for label, lines in call.lines.items()
    }
    return Calls(numberings, call.entries)


def _loop(lines: list[Line]) -> int:
    """The length of the loop that the calls end in, judged by the lines that made them."""
    earlier = lines[-2::-1]
    return earlier.index(lines[-1]) + 1 if lines[-1] in earlier else 0


def _add_training(graph: Graph, evaluated: Trace, trained: Trace, widen: bool) -> None:
    twins: dict[Path, Path] = {(): ()}
    for path, call in trained.calls.items():
        graph.train_modules.add(module_of(path))
        if (twin := twins.get(path)) is None:
            continue
        known = evaluated.calls[twin].lines
        numbers = {
            label: _match(lines, known.get(label, [])) for label, lines in call.lines.items()
        }
        graph.train_calls[twin] = _calls(call, numbers)
        if path in trained.graph.checkpointing:
            graph.checkpointing.add(twin)
        for label, matched in numbers.items():
            for own, number in enumerate(matched):
                if number is not None and label.endswith("()"):
                    twins[(*path, (label[:-2], own))] = (*twin, (label[:-2], number))
                elif number is not None:
                    node = graph.nodes[Key(twin, label, number)]
                    in_training = trained.graph.nodes[Key(path, label, own)]
                    node.escapes_in_training |= in_training.escapes or in_training.moved
                    # An untrained batch norm gives quite other values in the two modes.
                    node.widen(in_training.spans if widen else {})


def _match(lines: list[Line], known: list[Line]) -> list[int | None]:
    """For each call in training, the call in eval mode that it is, if any."""
    by_line = {visit: number for number, visit in enumerate(_visits(known))}
    numbers = [by_line.get(visit) for visit in _visits(lines)]
    # `if self.training:` often makes the same calls from other lines.
    left = sorted(set(range(len(known))).difference(numbers))
    if len(left) == numbers.count(None):
        spare = iter(left)
        return [next(spare) if number is None else number for number in numbers]
    return numbers


def _visits(lines: list[Line]) -> list[tuple[Line, int]]:
    seen: Counter[Line] = Counter()
    visits = []
    for line in lines:
        visits.append((line, seen[line]))
        seen[line] += 1
    return visits


def add_unreached_layers(graph: Graph, model: nn.Module) -> None:
    """Give nodes to layers that no example ran, since state cannot be added later."""
    reached = {module_of(path) for path in graph.eval_calls} | graph.train_modules
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    for name, module in model.named_modules():
        op, calls = _op_of(module)
        weight = next((p for p in module.parameters() if p.dim() > 1), None)
        if op is None or weight is None or name in reached:
            continue
        if names[id(weight)] in graph.readers and owners[id(weight)] == 1:
            continue  # its caller runs the op itself, as attention does for its out_proj
        path = ((name, 0),)
        for parameter in module.parameters():
            known = graph.readers.get(names[id(parameter)], op.kind)
            graph.readers[names[id(parameter)]] = "" if op.is_layer else known
        numbering = Numbering(list(range(calls)), set(range(calls + 1)), 0)
        graph.eval_calls[path] = Calls({op.kind: numbering})
        for key in (Key(path, op.kind, number) for number in range(calls)):
            node = graph.nodes[key] = Node(op, [{Source(None, Use(key, 0))} for _ in op.data])
            node.escapes, node.weight_shape = True, _guessed_shape(module, weight)
            node.weights = _guessed_weights(name, module)


def _guessed_shape(module: nn.Module, first: Tensor) -> tuple[int, ...]:
    has_several = isinstance(module, nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention)
    return common_shape([first, *(module.parameters() if has_several else ())])


def _guessed_weights(path: str, module: nn.Module) -> list[WeightSource]:
    """Only a run shows how a weight is computed, so these are a stock layer's plain matrices."""
    own = dict(module.named_parameters(path))
    if parametrize.is_parametrized(module) or "weight" in vars(module):
        return [WeightSource(f"{path}.weight", frozenset(own), None)]
    keys = [key for key, p in own.items() if p.dim() > 1 and "bias" not in key[len(path) :]]
    return [WeightSource(key, frozenset([key]), Stored(key, True)) for key in keys]


def _op_of(module: nn.Module) -> tuple[WeightedOp | None, int]:
    """The op that a stock layer runs, and how often at most."""
    if isinstance(module, nn.MultiheadAttention):
        return LINEAR, 4
    if type(module).__name__ == "Conv1D":  # GPT-2's
        return ADDMM, 1
    weighted = (op for op in OPS.values() if isinstance(op, WeightedOp))
    return next((op for op in weighted if op.is_run_by(module)), None), 1
