"""Decoding files in background processes."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from qatsync.train import signals
from qatsync.train.data import augment
from qatsync.train.data.decode import Unreadable
from qatsync.train.data.folder import Images
from qatsync.train.data.preprocessing import Preprocessing, Size, height_and_width

# Turns an opened image, given its sample number, into what is kept of it.
View = Callable[[Image.Image, int], Image.Image]


class Decoded(NamedTuple):
    pixels: Tensor  # (N, H, W, 3) uint8; a smaller image sits at the top left
    sizes: Tensor  # (N, 2): width and height
    samples: Tensor  # those that could be read
    faults: dict[str, str]  # file name to reason, for the others


@dataclass(frozen=True)
class TrainingView:
    how: Preprocessing
    kind: str
    seed: int

    def __call__(self, image: Image.Image, sample: int) -> Image.Image:
        draws = augment.draw(self.seed, np.array([sample]))
        crop = augment.crops(self.kind, np.array([image.size]), draws, self.how)[0]
        return augment.training_view(image, crop, self.how)


@dataclass(frozen=True)
class ValidationView:
    how: Preprocessing

    def __call__(self, image: Image.Image, sample: int) -> Image.Image:
        return augment.validation_view(image, self.how)


class _Batches(Dataset[Decoded]):
    def __init__(self, images: Images, view: View, usual: Size) -> None:
        self.images, self.view, self.usual = images, view, usual

    def __getitem__(self, samples: Any) -> Decoded:
        views, faults = {}, {}
        for sample in samples.tolist():
            try:
                views[sample] = self.view(self.images.open(sample), sample)
            except Unreadable as error:
                faults[self.images.name(sample)] = str(error)
        sizes = np.array([view.size for view in views.values()], dtype=np.int64).reshape(-1, 2)
        width, height = sizes.max(axis=0) if views else height_and_width(self.usual)[::-1]
        pixels = np.zeros((len(views), height, width, 3), dtype=np.uint8)
        for canvas, view in zip(pixels, views.values(), strict=True):
            canvas[: view.height, : view.width] = np.asarray(view)
        kept = torch.tensor(list(views), dtype=torch.int64)
        return Decoded(torch.from_numpy(pixels), torch.from_numpy(sizes), kept, faults)


def read(
    images: Images,
    batches: Sequence[np.ndarray],
    view: View,
    processes: int,
    size: Size = 1,
    pin: bool = False,
) -> Iterator[Decoded]:
    """Decode ``batches`` of sample numbers, in order. An empty one has images of ``size``."""
    processes = min(processes, len(batches))
    loader = DataLoader(
        _Batches(images, view, size),
        batch_size=None,
        sampler=batches,
        num_workers=processes,
        # A spawned worker would spawn these too, and import torch in each of them every epoch.
        multiprocessing_context="fork" if processes and sys.platform == "linux" else None,
        pin_memory=pin,
        worker_init_fn=signals.obey_parent,
        generator=torch.Generator(),  # or it would draw from the model's random numbers
    )
    with signals.blocked():
        return iter(loader)


def chunks(samples: np.ndarray, size: int) -> list[np.ndarray]:
    return [samples[start : start + size] for start in range(0, len(samples), size)]
