"""Any image file as upright 8-bit RGB."""

import os
import stat
import warnings
from contextlib import suppress

import numpy as np
from PIL import Image

MAX_PIXELS = 80_000_000
# ImageOps.exif_transpose also rewrites the metadata, which can fail, and then the turn is lost.
_ORIENTATION = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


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
            turn = None
            with suppress(Exception):  # Broken metadata does not spoil the pixels.
                turn = _UPRIGHT.get(image.getexif().get(_ORIENTATION, 1))
            return _to_8_bits(image if turn is None else image.transpose(turn)).convert("RGB")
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
