"""``--cache-dataset``: the training images, decoded once into one uint8 tensor."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image
from torch import Tensor

from qatsync.train.data import reader
from qatsync.train.data.folder import Images
from qatsync.train.world import World

_CHUNK = 256
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Cache:
    pixels: Tensor  # (N, H, W, 3); a smaller image sits at the top left
    sizes: np.ndarray  # (N, 2): width and height, or zeros for a file that could not be read
    faults: dict[str, str]


@dataclass(frozen=True)
class _Shrunk:
    longest: int

    def __call__(self, image: Image.Image, sample: int) -> Image.Image:
        image.thumbnail((self.longest, self.longest), reducing_gap=None)
        return image


def memory_budget(world: World) -> int:
    """Bytes that one worker may keep: its share of a third of the memory."""
    limits = [psutil.virtual_memory().total]
    for file in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits) // 3 // world.place.local_size


def build(
    images: Images, crop_size: int, processes: int, world: World, budget: int
) -> Cache | None:
    """Each worker decodes a part and shares it. Gives None, on all, if one lacks the memory."""
    count = len(images.labels)
    ends = [count * rank // world.size for rank in range(world.size + 1)]
    mine = reader.chunks(np.arange(ends[world.rank], ends[world.rank + 1]), _CHUNK)
    parts, height, width = [], 1, 1
    for part in reader.read(images, mine, _Shrunk(max(64, crop_size * 3 // 2)), processes):
        # Copied out of shared memory, where every tensor holds a file open.
        parts.append((part.pixels.clone(), part.sizes.clone(), part.samples.clone(), part.faults))
        height, width = max(height, part.pixels.shape[1]), max(width, part.pixels.shape[2])
        if count * height * width * 3 > budget:
            break
    height, width, least_budget = map(int, world.max([height, width, -budget]))
    if count * height * width * 3 > -least_budget:
        return None

    pixels = torch.zeros(count, height, width, 3, dtype=torch.uint8)
    sizes = torch.zeros(count, 2, dtype=torch.int64)
    faults: dict[str, str] = {}
    while parts:
        block, block_sizes, samples, block_faults = parts.pop()
        pixels[samples, : block.shape[1], : block.shape[2]] = block
        sizes[samples] = block_sizes
        faults |= block_faults
    for rank in range(world.size):
        world.broadcast(pixels[ends[rank] : ends[rank + 1]], rank)
        world.broadcast(sizes[ends[rank] : ends[rank + 1]], rank)
    return Cache(pixels.to(home(pixels.nbytes, world.device)), sizes.numpy(), faults)


def home(size: int, device: torch.device) -> torch.device:
    """Where to keep ``size`` bytes: on a GPU if that leaves most of it free."""
    fits = device.type == "cuda" and size < torch.cuda.mem_get_info(device)[0] // 4
    return device if fits else torch.device("cpu")
