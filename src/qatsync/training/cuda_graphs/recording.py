"""One captured forward with its backward, and their replay as one node of autograd."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from qatsync import _graph_breaks
from qatsync import _torch_private as private
from qatsync.runtime.gpu_forward import keeps_saved_tensors
from qatsync.training.cuda_graphs import device
from qatsync.training.cuda_graphs.call import Call, Forward, output_tensors, replaced
from qatsync.training.cuda_graphs.refusal import NotReplayable
from qatsync.training.cuda_graphs.snapshot import Snapshot

Gradients = Sequence[Tensor | None]
Program = list[Callable[[], object]]  # replays of graphs, with any collectives between them


@contextmanager
def capturing(capturer: device.Capturer) -> Iterator[Program]:
    """The program is whole once the block has ended."""
    program: Program = []

    def cut(collective: Callable[[], object]) -> None:
        program.extend([capturer.end().replay, collective])
        capturer.begin()

    with capturer.on_own_stream(), _graph_breaks.handled_by(cut):
        capturer.begin()
        try:
            yield program
        except BaseException:
            with suppress(RuntimeError):  # the first error says more
                capturer.end()
            raise
        program.append(capturer.end().replay)


class Recording:
    """Capturing runs no kernel, so the call that it was made from must still be replayed.

    Args:
        used: The positions of the outputs that the loss is expected to depend on.
    """

    def __init__(self, forward: Forward, call: Call, snapshot: Snapshot, used: set[int]) -> None:
        self._snapshot = snapshot  # it keeps the memory that the graphs read
        self._capturer = device.Capturer(snapshot.device)
        self._lease: Callable[[], _Lease | None] = lambda: None
        self.replays = 0
        self.saw_create_graph = False
        self._inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in call.tensors]
        trained = [tensor for tensor in snapshot.tensors if tensor.requires_grad]
        # A parameter's node in autograd belongs to the stream of its first use, which is not the
        # captured one, and DDP or a kept loss holds on to that node. So the capture uses aliases.
        aliases = list(map(_alias, trained))
        with snapshot.swapped(trained, aliases):
            self._capture_forward(forward, call)
        self._find_leaves(dict(zip(map(id, aliases), trained, strict=True)), aliases)
        self._capture_backward(used)

    def _capture_forward(self, forward: Forward, call: Call) -> None:
        saved: set[int] = set()

        @keeps_saved_tensors
        def pack(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided:
                saved.add(_storage(tensor))
            return tensor.detach()

        # With hooks, autograd does not mind that each replay writes to what it has saved.
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            try:
                with capturing(self._capturer) as self._forward:
                    self._output = call.run(forward, self._inputs)
            finally:
                torch.clear_autocast_cache()  # its casts of the aliases are the graph's memory
        self._outputs = output_tensors(self._output)
        parameters = (t for t in self._snapshot.tensors if isinstance(t, nn.Parameter))
        self._saved = [parameter for parameter in parameters if _storage(parameter) in saved]

    def _find_leaves(self, originals: dict[int, Tensor], aliases: list[Tensor]) -> None:
        """Parameters that no output depends on stay out of autograd's graph, as DDP expects."""
        nodes = _nodes_behind(self._outputs)
        reached = _leaves_among(nodes)
        if reached - {*originals, *map(id, self._inputs)}:
            raise NotReplayable("it trains a tensor that is neither an argument nor in a module")
        aliases = [alias for alias in aliases if id(alias) in reached]
        self._parameters = [originals[id(alias)] for alias in aliases]
        self._sources = [*self._inputs, *aliases]
        # A compiled backward may reuse the memory of what was saved, and so can run only once.
        self._keeps_graph = all(type(node).__name__ != private.COMPILED_BACKWARD for node in nodes)

    def _capture_backward(self, used: set[int]) -> None:
        able = {index for index, output in enumerate(self._outputs) if output.requires_grad}
        wanted = used & able or able
        if not self._keeps_graph:
            self._check_zeros_are_harmless(wanted, able)
            wanted = able
        self._given = [
            torch.empty_like(output) if index in wanted else None
            for index, output in enumerate(self._outputs)
        ]
        if not self._keeps_graph:
            self._reach = [_leaves_among(_nodes_behind([output])) for output in self._outputs]
        if wanted:
            no_autocast = torch.autocast(self._snapshot.device.type, enabled=False)
            with no_autocast, capturing(self._capturer) as self._backward:
                self._gradients = self._differentiate(self._given)

    def _check_zeros_are_harmless(self, used: set[int], able: set[int]) -> None:
        """With only one backward, an unused output gets zeros, which its own ops could make NaN."""
        needed, all_nodes = (_nodes_behind([self._outputs[i] for i in s]) for s in (used, able))
        if any(type(node).__name__ != "AccumulateGrad" for node in all_nodes - needed):
            raise NotReplayable("it has compiled parts, and an output that the loss leaves out")

    def _differentiate(self, given: Gradients) -> Gradients:
        """The gradient of each source, by the autograd graph that the capture has built."""
        pairs = [
            (y, grad) for y, grad in zip(self._outputs, given, strict=True) if grad is not None
        ]
        outputs, grads = zip(*pairs, strict=True)
        leaves = [source for source in self._sources if source.requires_grad]
        found = iter(
            torch.autograd.grad(outputs, leaves, grads, self._keeps_graph, allow_unused=True)
        )
        return [next(found) if source.requires_grad else None for source in self._sources]

    @property
    def is_busy(self) -> bool:
        """Whether a backward may yet need the activations that another replay would overwrite."""
        return self._lease() is not None

    def replay(self, call: Call) -> Any:
        self.replays += 1
        outputs = _Replay.apply(self, *call.tensors, *self._parameters)
        return replaced(self._output, self._outputs, outputs)

    def run_forward(self, ctx: Any, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        for static, tensor in zip(self._inputs, inputs, strict=False):
            static.copy_(tensor)
        for step in self._forward:
            step()
        outputs = tuple(output.clone() for output in self._outputs)
        pairs = zip(outputs, self._outputs, strict=True)
        ctx.mark_non_differentiable(*(new for new, static in pairs if not static.requires_grad))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*self._saved)
        ctx.lease = _Lease(self)
        self._lease = weakref.ref(ctx.lease)
        return outputs

    def run_backward(self, given: Gradients) -> Gradients:
        missing = [grad is None for grad in given]
        if all(missing):
            return [None] * len(self._sources)
        if self._keeps_graph and missing != [static is None for static in self._given]:
            # Zeros for an unused output could turn into NaN, or give a gradient where None is due.
            return _copies(self._differentiate(given))
        for static, grad in zip(self._given, given, strict=True):
            if static is not None:
                static.zero_() if grad is None else static.copy_(grad)
        for step in self._backward:
            step()
        return _copies(self._gradients if self._keeps_graph else self._reached_from(missing))

    def _reached_from(self, missing: list[bool]) -> Gradients:
        used = (leaves for leaves, lacks in zip(self._reach, missing, strict=True) if not lacks)
        reached = set().union(*used)
        pairs = zip(self._sources, self._gradients, strict=True)
        return [grad if id(source) in reached else None for source, grad in pairs]

    def can_repeat_backward(self) -> bool:
        return self._keeps_graph and private.backward_keeps_graph()


class _Lease:
    """Lives as long as a backward may come: until it has, or until the outputs are dropped."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, *sources: Tensor) -> tuple[Tensor, ...]:
        return recording.run_forward(ctx, sources)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        if ctx.lease is None:
            raise RuntimeError(
                "qatsync: trying to backward through a replayed forward a second time. Pass "
                "retain_graph=True the first time, and compile no part of the model."
            )
        recording: Recording = ctx.lease.recording
        if torch.is_grad_enabled():
            recording.saw_create_graph = True
            raise RuntimeError(
                "qatsync: a forward that was replayed from a CUDA graph has no second derivative, "
                "so it cannot take create_graph=True. Leave out use_cuda_graphs for this model."
            )
        _ = ctx.saved_tensors  # raises, as eager mode does, if an optimizer has stepped since
        gradients = recording.run_backward(given)
        if not recording.can_repeat_backward():
            ctx.lease = None
        return None, *gradients


def _alias(tensor: Tensor) -> Tensor:
    alias = tensor.detach()
    alias = nn.Parameter(alias) if isinstance(tensor, nn.Parameter) else alias.requires_grad_()
    vars(alias).update(vars(tensor))
    return alias


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _nodes_behind(outputs: Sequence[Tensor]) -> set[Any]:
    edge = torch.autograd.graph.get_gradient_edge
    waiting: list[Any] = [edge(output).node for output in outputs if output.requires_grad]
    nodes = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return nodes


def _leaves_among(nodes: set[Any]) -> set[int]:
    return {id(node.variable) for node in nodes if type(node).__name__ == "AccumulateGrad"}


def _copies(gradients: Gradients) -> Gradients:
    """The next replay overwrites the originals. A product with 1 copies many in one launch."""
    by_dtype = defaultdict(list)
    for position, gradient in enumerate(gradients):
        if gradient is not None:
            by_dtype[gradient.dtype].append((position, gradient))
    copies = list(gradients)
    for group in by_dtype.values():
        positions, originals = zip(*group, strict=True)
        for position, copy in zip(positions, private.multiply_each(originals, 1), strict=True):
            copies[position] = copy
    return copies
