"""What the CIFAR-10 benchmarks share: float models, data, and a loop in a CUDA graph."""

import torch

import qatsync
from benchmarks.accuracy.common import DEVICE, rate, shuffled
from qatsync.train import checkpoint, zoo
from qatsync.train.checkpoint import Description
from qatsync.train.data import folder
from qatsync.train.data.feed import Feed
from qatsync.train.data.splits import hold_out
from qatsync.train.settings import Settings

HOLDOUT = 2500  # training images that no model trains on, to choose settings with
TEMPERATURE = 4.0
_WARM_UP_STEPS = 3


def create(description):
    model = zoo.create(description.model, len(description.classes), description.options)
    return model.to(DEVICE, memory_format=torch.channels_last)


def load(path):
    """The model in a float.pth, and its description."""
    saved = checkpoint.read(path)
    model = create(description := Description.from_dict(saved["description"]))
    model.load_state_dict(saved["model"])
    return model.eval(), description


class Data:
    def __init__(self, root, description, world, tune):
        classes, how = description.classes, description.preprocessing
        train, held = hold_out(folder.Folder(root / "train", classes, print), HOLDOUT)
        val = held if tune else folder.Folder(root / "test", classes, print)
        settings = Settings(augment="pad-crop-flip", random_erase=0.25, workers=4)
        layout = torch.channels_last
        self.feed = Feed(train, val, how, settings, world, lambda _: None, layout=layout)
        self.feed.fill_cache(2**32)
        self.size = len(train.labels)

    def batches(self, steps, size, seed):
        order = shuffled(self.size, size, steps, seed).cpu().numpy()
        for first in range(0, steps, 50):  # another seed for the augmentation every so often
            yield from self.feed.training(list(order[first : first + 50]), 100_000 * seed + first)

    def images(self, steps, seed):
        return (batch.images for batch in self.batches(steps, 256, seed))

    @torch.no_grad()
    def logits(self, model):
        return torch.cat([model(images) for images, _ in self.feed.validation()])

    def accuracy(self, logits):
        return 100 * (logits.argmax(1).cpu().numpy() == self.feed.val.labels).mean().item()


def distance(logits, taught):
    return qatsync.distillation_loss(logits, taught, TEMPERATURE)


def fit(step, optimizers, batches, steps):
    """Call ``step`` on the images of some numbered batches. Each optimizer's rate is a tensor."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for group in groups:
        group.setdefault("peak", group["lr"].item())

    def one(images):
        step(images)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    run = Graphed(one) if DEVICE == "cuda" else one
    for index, batch in batches:
        for group in groups:
            group["lr"].fill_(group["peak"] * rate(index, steps))
        run(batch.images)


class Graphed:
    """Replays a whole step on images of one shape, once a few have made the optimizer's state."""

    def __init__(self, step):
        self.step, self.calls = step, 0
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def __call__(self, images):
        self.calls += 1
        if self.calls <= _WARM_UP_STEPS:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.step(images)
            torch.cuda.current_stream().wait_stream(self.stream)
            return
        if self.calls == _WARM_UP_STEPS + 1:
            self.images = images.clone()
            # The loader's threads may pin memory meanwhile.
            with torch.cuda.graph(
                self.graph, stream=self.stream, capture_error_mode="thread_local"
            ):
                self.step(self.images)
        self.images.copy_(images)
        self.graph.replay()


def adam(parameters, lr):
    lr = torch.tensor(lr, device=DEVICE)
    return torch.optim.Adam(parameters, lr, fused=True, capturable=DEVICE == "cuda")
