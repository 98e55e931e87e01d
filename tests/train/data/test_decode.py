import os

import numpy as np
import pytest
from PIL import Image, ImageOps

from qatsync.train.data.decode import Unreadable, open_rgb

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
COLOUR = np.stack([GREY, 255 - GREY, GREY[::-1]], axis=2)
CLEAN = Image.fromarray(COLOUR)
DEEP = GREY.astype(np.uint16) * 257


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.fromarray(GREY), GREY[..., None]),
        ("grey-alpha.png", Image.fromarray(GREY).convert("LA"), GREY[..., None]),
        ("deep.png", Image.fromarray(DEEP), GREY[..., None]),
        ("deep.pgm", Image.fromarray(DEEP), GREY[..., None]),
        ("big-endian.tif", Image.fromarray(DEEP.astype(">u2")), GREY[..., None]),
        ("float.tif", Image.fromarray(GREY.astype(np.float32) / 255), GREY[..., None]),
        ("cmyk.tif", CLEAN.convert("CMYK"), COLOUR),
        ("alpha.png", CLEAN.convert("RGBA"), COLOUR),
        ("palette.png", CLEAN.quantize(256), COLOUR),
        ("palette.gif", CLEAN.quantize(256), COLOUR),
    ],
)
def test_every_mode_gives_the_clean_pixels(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    pixels = np.asarray(open_rgb(str(tmp_path / name)))
    assert np.array_equal(pixels, np.broadcast_to(expected, (4, 6, 3)))


@pytest.mark.parametrize("name", ["turned.png", "turned.tif", "turned.webp"])
def test_exif_rotation_is_undone(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    CLEAN.transpose(Image.Transpose.ROTATE_90).save(tmp_path / name, exif=exif, lossless=True)
    assert np.array_equal(np.asarray(open_rgb(str(tmp_path / name))), COLOUR)


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_every_orientation_is_read_as_pillow_does(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    CLEAN.save(tmp_path / name, exif=exif)
    with Image.open(tmp_path / name) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    assert np.array_equal(np.asarray(open_rgb(str(tmp_path / name))), expected)


def test_bad_files_are_refused_with_the_reason(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:900])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "huge.ppm").write_bytes(b"P6 10000 10000 255\n")
    (tmp_path / "bomb.ppm").write_bytes(b"P6 90000 90000 255\n")
    Image.fromarray(GREY.astype(np.float32)).save(tmp_path / "unscaled.tif")
    reasons = {
        "cut.jpg": "truncated",
        "empty.jpg": "not an image",
        "huge.ppm": "10000 x 10000 pixels",
        "bomb.ppm": "8100000000 pixels",
        "unscaled.tif": "not within 0 to 1",
        "gone.jpg": "No such file",
    }
    for name, reason in reasons.items():
        with pytest.raises(Unreadable, match=reason):
            open_rgb(str(tmp_path / name))


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.raises(Unreadable, match="not a regular file"):
        open_rgb(str(tmp_path / "pipe.jpg"))
