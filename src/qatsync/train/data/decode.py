"""Any image file as upright 8-bit RGB."""

import os
import stat
import warnings
from contextlib import suppress

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 80_000_000


class Unreadable(Exception):
    """One file cannot be used. The message says why."""


def open_rgb(path: str) -> Image.Image:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would wait for ever.
            raise ValueError("not a regular file")
        # Pillow warns of large sizes and odd metadata, on every epoch.
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width} x {image.height} pixels is too large")
            image.load()
            with suppress(Exception):  # Broken metadata does not spoil the pixels.
                ImageOps.exif_transpose(image, in_place=True)
            return _to_8_bits(image).convert("RGB")
    except Image.UnidentifiedImageError as error:
        raise Unreadable("not an image") from error
    except MemoryError:
        raise
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise Unreadable(getattr(error, "strerror", None) or str(error)) from error


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep images at 255, which turns them white."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    pixels = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise ValueError(f"its pixel values are not within 0 to {white}")
    return Image.fromarray(np.rint(pixels * (255 / white)).astype(np.uint8))
