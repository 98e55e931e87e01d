"""Running the model on all workers' batches, under a quantizer that looks on."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qatsync import _trees as trees
from qatsync._examples import copied
from qatsync.algorithms.output_error import Outputs, weights_of_parts
from qatsync.algorithms.samples import cut_short
from qatsync.algorithms.trials import Call, Only
from qatsync.algorithms.tuning.batches import Batch, Part, raise_on_all
from qatsync.algorithms.tuning.progress import Progress
from qatsync.algorithms.tuning.views import View, last_layers, vocabularies
from qatsync.data_parallel.wrappers import unwrap
from qatsync.distributed import shards
from qatsync.planning.plan import Plan
from qatsync.runtime.quantizer import Quantizer
from qatsync.runtime.state import Root, computing_with


class Onlooker(Only):
    """The float model, with input factors, and with each layer apart from its batch norm."""

    quantizes = False


class Runs:
    """``model`` is or holds ``root``. All workers must make the same calls here."""

    def __init__(self, model: nn.Module, root: Root, tuning: Part, shown: bool) -> None:
        self.given, self.model, self.root, self.tuning = model, unwrap(model), root, tuning
        self.vocabularies = vocabularies(root)
        self.workers, self.device = root._qatsync.workers, root.qatsync_ranges.device
        self.progress = Progress(shown and (not self.workers.together or self.workers.index == 0))
        self.seed = 0  # of the batch that is running
        self.is_sharded = shards.has_shards(root)
        self._has_warned = False
        self._samples: dict[int, Batch] = {}
        self._watched: dict[str, nn.Module] = {}

    @property
    def plan(self) -> Plan:
        return self.root._qatsync.plan

    def watch_last_layers(self) -> None:
        """From now on their outputs stand for the model's, which may be labels or an object."""
        self._watched = {name: self.root.get_submodule(name) for name in last_layers(self.plan)}

    def over(
        self,
        part: Part,
        quantizer: Quantizer,
        title: str,
        take: Callable[[Batch, Outputs], None] | None = None,
    ) -> None:
        """Run this worker's batches without gradients, and hand each one's outputs to ``take``."""
        spares = self.spares(part)
        with self.failing_together():
            for batch in self.progress.track(part.own, title):
                outputs = self.one(batch, quantizer)
                if take is not None:
                    take(batch, outputs)
            for batch in spares:
                self.one(batch, Onlooker())

    def spares(self, part: Part) -> list[Batch]:
        """Each forward of a sharded model is a collective, so all workers must make as many."""
        return [self.sample(0)] * (part.most - len(part.own)) if self.is_sharded else []

    def one(self, batch: Batch, quantizer: Quantizer) -> Outputs:
        """It draws the same random numbers each time, and ``tune`` puts their state back."""
        self.seed = batch.seed
        torch.default_generator.manual_seed(batch.seed)
        if self.device.type != "cpu":
            with torch.accelerator.device_index(self.device.index):
                torch.get_device_module(self.device).manual_seed(batch.seed)
        torch.clear_autocast_cache()  # the weights may have changed
        args, kwargs = copied(self.placed(batch.call))
        with computing_with(self.root, quantizer), _outputs_of(self._watched) as watched:
            output = self.model(*args, **kwargs)
        output = watched if self._watched else output
        return {
            name: leaf.full_tensor() if shards.is_dtensor(leaf) else leaf  # type: ignore[attr-defined]
            for name, leaf in trees.leaves(output)
            if isinstance(leaf, Tensor) and leaf.is_floating_point() and not leaf.is_nested
        }

    def placed(self, call: Call) -> Call:
        """A batch that is wholly on the CPU, as a loader gives it, goes to the model's device."""
        if self.device.type == "cpu" or not all(x.is_cpu for x in trees.tensors(call)):
            return call
        return trees.map_tensors(lambda x: x.to(self.device), call)

    def gradients(
        self, batch: Batch, quantizer: Quantizer, leaves: Sequence[Tensor]
    ) -> Sequence[Tensor | None] | None:
        """Of the outputs along a random direction, or None if the model gives none.

        Each part of the outputs counts on its own scale. ``leaves`` may grow during the run.
        """
        try:
            return self.backward(batch, quantizer, leaves)
        except (RuntimeError, TypeError, ValueError) as error:
            self._warn_of_no_gradients(error)
            return None

    def backward(
        self, batch: Batch, quantizer: Quantizer, leaves: Sequence[Tensor]
    ) -> Sequence[Tensor | None] | None:
        """``gradients``, which raises what the model does."""
        generator = torch.Generator().manual_seed(batch.seed)
        try:
            with torch.enable_grad():
                outputs, terms = self.one(batch, quantizer), []
                for x in View(outputs, self.vocabularies)(outputs).values():
                    signs = torch.randint(2, x.shape, generator=generator, device="cpu") * 2 - 1
                    terms.append((x * (signs * weights_of_parts(x)).float().to(x.device)).sum())
                # An output that comes before all layers, such as a frozen embedding, has none.
                terms = [term for term in terms if term.requires_grad] or terms
                return torch.autograd.grad(terms, leaves, allow_unused=True) if leaves else None
        finally:
            self.reshard()

    def _warn_of_no_gradients(self, error: Exception) -> None:
        """Under no_grad in its forward, with an op that has none, or for lack of memory."""
        if not self._has_warned:
            self._has_warned, cause = True, str(error).partition("\n")[0]
            warnings.warn(
                "qatsync: tune got no gradients from the model, so it goes on with coarser "
                f"estimates, and may do less well. The cause: {type(error).__name__}: {cause}",
                stacklevel=2,
            )

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        failure = None
        try:
            yield
        except Exception as error:
            if self.is_sharded:  # the others may be waiting inside a forward
                raise
            failure = error
        finally:
            self.reshard()
        raise_on_all(failure, self.workers, self.device)

    def reshard(self) -> None:
        if self.is_sharded:
            shards.reshard(self.model)

    def gather(self, value: Any) -> list[Any]:
        """Every worker's ``value``, whose tensors must be on the CPU."""
        return self.workers.gather(value, self.device)

    def sample(self, number: int) -> Batch:
        """The first few samples of a tuning batch, the same on all workers."""
        seed = self.tuning.seeds[number]
        if seed not in self._samples:
            whole = self.shared(seed)
            self._samples[seed] = Batch(cut_short(whole.call) or whole.call, seed)
            try:
                self.one(self._samples[seed], Onlooker())
            except Exception:  # its first axis is not that of the samples
                self._samples[seed] = whole
            self.reshard()
        return self._samples[seed]

    def shared(self, seed: int) -> Batch:
        """A tuning batch, from the worker that has it."""
        own = next((batch for batch in self.tuning.own if batch.seed == seed), None)
        if not self.workers.together:
            assert own is not None
            return own
        sent = own and (
            trees.map_tensors(Tensor.cpu, own.call),
            [x.is_cpu for x in trees.tensors(own.call)],
        )
        call, on_cpu = next(filter(None, self.gather(sent)))
        stays = iter(on_cpu)
        return Batch(
            trees.map_tensors(lambda x: x if next(stays) else x.to(self.device), call), seed
        )


@contextmanager
def _outputs_of(modules: Mapping[str, nn.Module]) -> Iterator[dict[str, Any]]:
    outputs: dict[str, Any] = {}

    def keep(name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        outputs[name] = trees.map_tensors(torch.clone, output)

    with ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(module.register_forward_hook(partial(keep, name)))
        yield outputs


def exact_sum_device(device: torch.device) -> torch.device:
    """Where to keep a float64 sum, which Apple's GPUs cannot."""
    return torch.device("cpu") if device.type == "mps" else device


def doubled(x: Tensor) -> Tensor:
    """Sums over batches are in float64, so that their order does not show in float32."""
    return x.to(exact_sum_device(x.device)).double()
