"""Without --cache-dataset, does memory hold only the file list?

    python benchmarks/trainer_memory.py

Runs an epoch of ``qatsync train`` on folders of one and of ten times CIFAR-10's size, and compares
the peak memory of all its processes. The folders are hard links to a few 32-pixel images. Needs
psutil and Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from PIL import Image

FLAGS = """--model benchmarks.trainer_memory:model --image-size 8 --augment pad-crop-flip -b 500
    --epochs 1 --num-calibration-batches 2 --device cpu -j 2 --no-export"""


def model(num_classes):
    from torch import nn

    return nn.Sequential(nn.Conv2d(3, 4, 8), nn.ReLU(), nn.Flatten(), nn.Linear(4, num_classes))


def make_folder(root, train_images):
    for split, count in (("train", train_images), ("val", train_images // 5)):
        for label in range(10):
            folder = root / split / f"class_{label}"
            folder.mkdir(parents=True)
            for index in range(count // 10):
                path = folder / f"{index:06}.jpg"
                if index % 10_000 == 0:  # A file can have only so many links.
                    Image.effect_noise((32, 32), 50).convert("RGB").save(original := path)
                else:
                    os.link(original, path)


def peak_bytes(command):
    """Proportional set size, which counts pages that processes share once."""
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, cwd=Path(__file__).parents[1]) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                sizes = [member.memory_full_info() for member in family]
                peak = max(peak, sum(size.pss for size in sizes))
            time.sleep(0.5)
    if process.returncode:
        sys.exit(process.returncode)
    return peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--images", type=int, nargs=2, default=[50_000, 500_000])
    counts, peaks = parser.parse_args().images, []
    for count in counts:
        with tempfile.TemporaryDirectory() as name:
            make_folder(Path(name), count)
            paths = ["--data-path", name, "--output-dir", f"{name}/out"]
            peaks.append(
                peak_bytes([sys.executable, "-m", "qatsync", "train", *paths, *FLAGS.split()])
            )
        print(f"{count:>9} training images: peak {peaks[-1] / 1e6:.0f} MB")
    each = (peaks[1] - peaks[0]) / (counts[1] - counts[0])
    print(
        f"ratio {peaks[1] / peaks[0]:.2f}; {each:.0f} bytes per added image, whose pixels take 3072"
    )


if __name__ == "__main__":
    main()
