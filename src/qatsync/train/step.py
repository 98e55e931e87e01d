"""One optimizer step, by the fastest route that is right for it."""

import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import qatsync
from qatsync.train import optim
from qatsync.train.captured_step import CapturedStep
from qatsync.train.classifier import logits
from qatsync.train.data.feed import Batch
from qatsync.train.settings import Settings
from qatsync.train.world import World
from qatsync.training.cuda_graphs import device as graph_device
from qatsync.training.cuda_graphs.call import Call
from qatsync.training.cuda_graphs.graphs import CudaGraphs
from qatsync.training.cuda_graphs.refusal import NotReplayable

_AMP = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Compiling takes minutes for each phase, and saves some milliseconds in each step.
_STEPS_WORTH_COMPILING = 100_000


class _Holder(nn.Module):
    """What DDP wraps. It has the model's parameters, and runs the function that it is given."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[..., Tensor], *args: Tensor) -> Tensor:
        return function(*args)


class Stepper:
    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        world: World,
        say: Callable[[str], None],
        steps: int,
    ) -> None:
        self._model, self._settings, self._world, self._say = model, settings, world, say
        device, on_gpu = world.device, world.device.type == "cuda"
        self._wrap()
        pays = on_gpu and steps >= _STEPS_WORTH_COMPILING
        compiles = pays if settings.compile is None else settings.compile
        self._fast = torch.compile(model, dynamic=False) if compiles else model
        self.scaler = torch.amp.GradScaler(device.type, enabled=settings.amp == "fp16")
        self.graphs = self._new_graphs()
        self.captured: CapturedStep | None = None
        # DDP's hooks need their Python, so with several workers the graphs end before them.
        is_alone = settings.cuda_graph and world.size == 1
        self._captures_steps = is_alone and optim.can_be_captured(settings, device)
        self.teacher: nn.Module | None = None
        self.optimizer = optim.create(model, settings, device)
        # Loss, correct answers and images, kept on the device so that no step waits for it.
        self._totals = torch.zeros(3, dtype=torch.float64, device=device)

    def _wrap(self) -> None:
        holder = _Holder(self._model)
        self._call = _distributed(holder, self._settings) if self._world.size > 1 else holder

    @contextmanager
    def unwrapped(self) -> Iterator[None]:
        """For changing the model's parameters. Make a new optimizer afterwards."""
        del self._call
        gc.collect()  # DDP's hooks go only when it does
        yield
        self._wrap()

    def __call__(self, batches: list[Batch], size: int, rate: float, usual: bool) -> None:
        """Step on this worker's share of ``size`` images.

        ``usual`` says that every worker has a full share. Other steps run eagerly, which costs
        less than compiling and capturing for shapes that come once an epoch.
        """
        optim.set_rate(self.optimizer, rate)
        if not usual:
            self._step(partial(self._loss, self._model), batches, size)
        elif not (self._captures_steps and self._replay(batches, size)):
            self._step(self._usual_loss, batches, size)

    def new_optimizer(self) -> None:
        """For a new phase, whose loss may be another."""
        self.optimizer = optim.create(self._model, self._settings, self._world.device)
        self.graphs, self.captured = self._new_graphs(), None

    def _new_graphs(self) -> CudaGraphs | None:
        if not (self._settings.cuda_graph and self._world.device.type == graph_device.TYPE):
            return None
        return CudaGraphs(self._model, warn=lambda why: self._say(f"No CUDA graph, because {why}"))

    def _replay(self, batches: list[Batch], size: int) -> bool:
        """Whether a graph of the whole step has taken it."""
        call = Call((batches, size), {}, self._totals.device)
        if self.captured is None or not self.captured.fits(call):
            self.captured = None  # its memory is free for the next
            self.captured = self._capture(call)
        if self.captured is not None:
            self.captured.replay(call)
        return self.captured is not None

    def _capture(self, call: Call) -> CapturedStep | None:
        """It takes the place of the model's own graphs, once those have shown that it can."""
        if self.graphs is None or (snapshot := self.graphs.vouch()) is None:
            return None
        self.graphs = self._new_graphs()
        gc.collect()  # the old ones hold the memory of a step
        step = partial(self._step, partial(self._loss, self._fast))
        try:
            return CapturedStep(step, call, snapshot)
        except NotReplayable as reason:
            self._captures_steps = False
            self.optimizer.zero_grad()  # a capture leaves gradients without values
            self._say(f"The optimizer stays outside the CUDA graph, because {reason}")
            return None

    def take_totals(self) -> list[float]:
        """Loss, correct answers and images on all workers since the last call."""
        totals = self._totals.tolist()
        self._totals.zero_()
        return self._world.sum(totals)

    def _step(self, loss_of: Callable[..., Tensor], batches: list[Batch], size: int) -> None:
        for batch in batches:
            waits = isinstance(self._call, DistributedDataParallel) and batch is not batches[-1]
            with self._call.no_sync() if waits else nullcontext():  # type: ignore[operator]
                # DDP averages over workers. This makes it the mean over images, however split.
                loss = self._call(loss_of, batch.images, batch.labels) * (self._world.size / size)
                self.scaler.scale(loss).backward()
        if self._settings.clip_grad_norm is not None:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self._model.parameters(), self._settings.clip_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.scaler.is_enabled():
            # What a skipped step saw may be why it overflowed, and no checkpoint would hold it.
            qatsync.discard_observations(self._model)
        self.optimizer.zero_grad()

    def _usual_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """The graphs hold the teacher and the loss too."""
        loss_of = partial(self._loss, self._fast)
        if self.graphs is not None and self.graphs.takes(self._model):
            return self.graphs.run(loss_of, (images, labels), {})
        return loss_of(images, labels)

    def _loss(self, forward: Callable[..., Any], images: Tensor, labels: Tensor) -> Tensor:
        """The sum over the batch's images."""
        settings, count = self._settings, len(labels)
        output, smoothing = self._logits(forward, images), settings.label_smoothing
        loss = F.cross_entropy(output, labels, reduction="sum", label_smoothing=smoothing)
        if self.teacher is not None:
            with torch.no_grad():
                taught = self._logits(self.teacher, images)
            distance = qatsync.distillation_loss(output, taught, settings.distill_temperature)
            loss = (1 - settings.distill) * loss + settings.distill * count * distance
        self._totals[0].add_(loss.detach())
        self._totals[1].add_((output.argmax(1) == labels).sum())
        self._totals[2].add_(count)
        return loss

    def _logits(self, forward: Callable[..., Any], images: Tensor) -> Tensor:
        dtype = _AMP.get(self._settings.amp)
        try:
            with torch.autocast(self._world.device.type, dtype, bool(dtype)):
                output = logits(forward(images))
        except RuntimeError as error:
            if len(images) or "0 elements" not in str(error):
                raise
            raise ValueError(
                "a worker was left without images in a step, and the model cannot take an empty "
                f"batch; use --drop-last, or flatten(1) for view(n, -1). PyTorch says: {error}"
            ) from error
        return output.to(torch.promote_types(output.dtype, torch.float32))


def _distributed(model: nn.Module, settings: Settings) -> DistributedDataParallel:
    # qatsync keeps the buffers equal itself. The option's name depends on the torch version.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    wrapped = DistributedDataParallel(
        model, find_unused_parameters=settings.find_unused_parameters, **options
    )
    if next(model.parameters()).is_cpu and dist.get_world_size() > 2:
        wrapped.register_comm_hook(None, _mean_in_rank_order)
    return wrapped


def _mean_in_rank_order(_state: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Average gradients so that a resumed run rounds as the uninterrupted one does.

    A ring adds in an order that depends on the place in the bucket, and DDP rearranges its
    buckets after a process's first step.
    """
    parts = [torch.empty_like(bucket.buffer()) for _ in range(dist.get_world_size())]
    gathered = dist.all_gather(parts, bucket.buffer(), async_op=True).get_future()

    def mean(done: torch.futures.Future[Any]) -> Tensor:
        done.wait()  # raises if a worker is gone
        return sum(parts[1:], parts[0]) / len(parts)

    return gathered.then(mean)
