"""Images of discs, boxes and triangles, as a data set for Ultralytics."""

import os
import shutil

import numpy as np
from PIL import Image, ImageDraw

NAMES = ("disc", "box", "triangle")
# The images differ enough as they are, and a mosaic would cut their shapes.
FEW_AUGMENTATIONS = {
    "mosaic": 0.0,
    "scale": 0.2,
    "hsv_h": 0.0,
    "hsv_s": 0.0,
    "hsv_v": 0.0,
    "cache": "ram",
}


def stay_offline(folder):
    """Call before Ultralytics is imported. It would send usage events, and download a font."""
    import matplotlib

    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(folder))
    (folder / "Ultralytics").mkdir(parents=True, exist_ok=True)
    font = f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf"
    shutil.copy(font, folder / "Ultralytics/Arial.ttf")


def write(folder, size, train, val):
    """Returns the path of its YAML file."""
    rng = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            image, labels = draw(rng, size)
            image.save(folder / f"images/{split}/{index}.png")
            (folder / f"labels/{split}/{index}.txt").write_text("\n".join(labels))
    path = folder / "shapes.yaml"
    path.write_text(f"path: {folder}\ntrain: images/train\nval: images/val\nnames: {list(NAMES)}\n")
    return path


def draw(rng, size):
    """One to three shapes on noise, each in a quarter of its own."""
    image = Image.fromarray(rng.integers(0, 100, (size, size, 3), np.uint8))
    pen, labels, half = ImageDraw.Draw(image), [], size // 2
    for quarter in rng.permutation(4)[: rng.integers(1, 4)]:
        kind, sides = rng.integers(3), rng.integers(half // 2, half, 2)
        corner = half * np.array(divmod(quarter, 2)) + rng.integers(0, half - sides + 1)
        (left, top), (right, bottom) = corner.tolist(), (corner + sides - 1).tolist()
        colour = tuple(rng.integers(110, 256, 3).tolist())
        if NAMES[kind] == "triangle":
            pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], colour)
        else:
            (pen.ellipse, pen.rectangle)[kind]((left, top, right, bottom), colour)
        labels.append(" ".join(map(str, [kind, *(corner + sides / 2) / size, *sides / size])))
    return image, labels
