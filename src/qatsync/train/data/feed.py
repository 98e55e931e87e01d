"""Normalised batches on the device, from the cache or straight from the files."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qatsync.train.data import augment, cache, reader
from qatsync.train.data.folder import Images
from qatsync.train.data.preprocessing import Preprocessing, Size
from qatsync.train.data.resample import resample
from qatsync.train.settings import Settings
from qatsync.train.world import World


class Batch(NamedTuple):
    images: Tensor
    labels: Tensor


class Feed:
    """An unreadable file goes to ``skip``, with the reason, and leaves its batch one short."""

    def __init__(
        self,
        train: Images | None,
        val: Images,
        how: Preprocessing,
        settings: Settings,
        world: World,
        skip: Callable[[dict[str, str]], None],
        dtype: torch.dtype = torch.float32,
        layout: torch.memory_format = torch.contiguous_format,
    ) -> None:
        self.train, self.val = train, val
        self._how, self._settings, self._world = how, settings, world
        self._skip, self._layout = skip, layout
        self._processes = min(settings.workers, world.cores)
        self._pin = world.device.type == "cuda"
        std = torch.tensor(how.std, dtype=torch.float64)
        self._gain = (1 / 255 / std).to(world.device, dtype)
        self._offset = (-torch.tensor(how.mean, dtype=torch.float64) / std).to(world.device, dtype)
        self._checksum: int | None = None  # a sum over images, so that their order is no matter
        self._cache: cache.Cache | None = None
        self._val_cache: list[tuple[Tensor, np.ndarray]] | None = None

    def fill_cache(self, budget: int) -> bool:
        """Returns whether the training images fit in ``budget`` bytes."""
        val_bytes = len(self.val.labels) * math.prod(self._how.val_shape) * 3 // self._world.size
        if val_bytes <= budget // 2:
            # Copied out of shared memory, where every tensor holds a file open.
            home = cache.home(val_bytes, self._world.device)
            self._val_cache = [(p.to(home, copy=True), s) for p, s in self._read_validation()]
            budget -= val_bytes
        if self.train is None:
            return True
        side = max(self._how.train_shape)
        self._cache = cache.build(self.train, side, self._processes, self._world, budget)
        if self._cache is not None:
            self._skip(self._cache.faults)
        return self._cache is not None

    def training(self, batches: Sequence[np.ndarray], seed: int) -> Iterator[Batch]:
        """Augmented batches of these samples. ``seed`` and a sample decide all of its pixels."""
        assert self.train is not None
        size, chance = self._how.train_crop_size, self._settings.random_erase
        if self._cache is None:
            view = reader.TrainingView(self._how, self._settings.augment, seed)
            source = self._read(self.train, batches, view, size)
        else:
            source = (self._from_cache(self._cache, samples, seed) for samples in batches)
        for pixels, samples in source:
            images = self._normalise(pixels)
            if chance:
                _blank(images, self._send(augment.patches(seed, samples, size, chance)))
            yield Batch(images, self._send(self.train.labels[samples]))

    def validation(self) -> Iterator[Batch]:
        """This worker's share. Together the workers see each image once."""
        source: Iterable[tuple[Tensor, np.ndarray]] = self._val_cache or self._read_validation()
        for pixels, samples in source:
            if len(samples):
                yield Batch(self._normalise(pixels), self._send(self.val.labels[samples]))

    def _read_validation(self) -> Iterator[tuple[Tensor, np.ndarray]]:
        mine = np.arange(self._world.rank, len(self.val.labels), self._world.size)
        batches = reader.chunks(mine, self._settings.eval_batch_size)
        view = reader.ValidationView(self._how)
        checksum = 0
        for pixels, samples in self._read(self.val, batches, view, self._how.val_crop_size):
            if self._checksum is None:
                labels = self.val.labels[samples].tolist()
                checksum += sum(map(zlib.crc32, pixels.numpy(), labels))
            yield pixels, samples
        if self._checksum is None:
            self._checksum = checksum

    def fingerprint(self) -> str:
        """Of the validation pixels and labels that the model gets, wherever the files lie.

        All workers must call this, after a whole pass.
        """
        checksum = sum(part or 0 for part in self._world.gather(self._checksum))
        return f"{zlib.crc32(repr((checksum, self._how.mean, self._how.std)).encode()):08x}"

    def _read(
        self, images: Images, batches: Sequence[np.ndarray], view: reader.View, size: Size
    ) -> Iterator[tuple[Tensor, np.ndarray]]:
        for part in reader.read(images, batches, view, self._processes, size, self._pin):
            self._skip(part.faults)
            yield part.pixels, part.samples.numpy().copy()

    def _from_cache(
        self, kept: cache.Cache, samples: np.ndarray, seed: int
    ) -> tuple[Tensor, np.ndarray]:
        samples = samples[kept.sizes[samples, 0] > 0]
        draws = augment.draw(seed, samples)
        crops = augment.crops(self._settings.augment, kept.sizes[samples], draws, self._how)
        index = self._send(samples) if kept.pixels.is_cuda else torch.from_numpy(samples)
        pixels = self._send(kept.pixels.index_select(0, index))
        size = self._how.train_crop_size
        return resample(pixels, self._send(crops), size, self._how.interpolation), samples

    def _normalise(self, pixels: Tensor) -> Tensor:
        images = torch.addcmul(self._offset, self._send(pixels).to(self._gain.dtype), self._gain)
        return images.permute(0, 3, 1, 2).contiguous(memory_format=self._layout)

    def _send(self, values: Tensor | np.ndarray) -> Tensor:
        """Copy through pinned memory, so that the host can run ahead of a GPU."""
        tensor = torch.as_tensor(values)
        if self._pin and not tensor.is_cuda:
            tensor = tensor.pin_memory()
        return tensor.to(self._world.device, non_blocking=True)


def _blank(images: Tensor, patches: Tensor) -> None:
    height, width = images.shape[-2:]
    along = torch.arange(max(height, width), device=images.device)
    inside = (along >= patches[:, :2, None]) & (along < patches[:, 2:, None])
    images.masked_fill_(inside[:, 1, None, :height, None] & inside[:, 0, None, None, :width], 0)
