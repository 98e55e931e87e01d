from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision import transforms

from qatsync.train import zoo
from qatsync.train.data import augment
from qatsync.train.data.preprocessing import Preprocessing
from qatsync.train.data.resample import resample
from qatsync.train.flags import AUGMENTATIONS, CROP_MODES, INTERPOLATIONS


def draw_crops(kind, size, count):
    return augment.crops(kind, np.array([size] * count), augment.draw(0, np.arange(count)))


@pytest.mark.parametrize("size", [(64, 48), (20, 200)])
def test_resized_crops_are_distributed_like_torchvisions(size):
    ours = draw_crops("resized-crop", size, 3000)
    draw = transforms.RandomResizedCrop.get_params
    image = Image.new("RGB", size)
    theirs = np.array([draw(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in ours])[:, [1, 0, 3, 2]]
    for statistic in (np.mean, np.std):
        assert statistic(ours[:, :4], 0) == pytest.approx(statistic(theirs, 0), rel=0.08, abs=0.3)
    assert (ours[:, :2] >= 0).all()
    assert (ours[:, :2] + ours[:, 2:4] <= size).all()
    assert ours[:, 4].mean() == pytest.approx(0.5, abs=0.05)


def test_pad_crop_shifts_cifar_by_up_to_four_pixels():
    crops = draw_crops("pad-crop", (32, 32), 2000)
    shifts = range(-4, 5)
    assert set(map(tuple, crops)) == {(x, y, 32, 32, 0) for x in shifts for y in shifts}
    assert set(map(tuple, draw_crops("none", (40, 32), 50))) == {(4, 0, 32, 32, 0)}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize("size", [16, [16, 8]], ids=str)
def test_the_batched_resampling_gives_pillows_pixels(size, interpolation, device):
    random = np.random.default_rng(0)
    sizes = random.integers(5, 41, (12, 2))
    canvas = np.zeros((12, 40, 40, 3), dtype=np.uint8)
    for pixels, (width, height) in zip(canvas, sizes, strict=True):
        pixels[:height, :width] = random.integers(0, 256, (height, width, 3))
    # A power of two, so that Pillow's own floats break ties between two pixels exactly.
    how = Preprocessing(train_crop_size=size, interpolation=interpolation)
    for kind in AUGMENTATIONS:
        crops = augment.crops(kind, sizes, augment.draw(1, np.arange(12)), how)
        inputs = (torch.from_numpy(array).to(device) for array in (canvas, crops))
        batched = resample(*inputs, size, interpolation).cpu().numpy()
        for pixels, (width, height), crop, ours in zip(canvas, sizes, crops, batched, strict=True):
            image = Image.fromarray(pixels[:height, :width])
            theirs = np.asarray(augment.training_view(image, crop, how))
            # Pillow clips a filter's overshoot after its first axis, and may take either first.
            errors = np.abs(ours - theirs)
            assert (errors.max() if size == 16 else np.quantile(errors, 0.95)) < 1.5


def test_validation_is_torchvisions_resize_and_crop():
    image = Image.effect_noise((50, 37), 60).convert("RGB")
    theirs = transforms.CenterCrop(24)(transforms.Resize(28)(image))
    how = Preprocessing(val_resize_size=28, val_crop_size=24)
    assert augment.validation_view(image, how) == theirs


@pytest.mark.parametrize("crop_mode", CROP_MODES)
@pytest.mark.parametrize("shape", [(24, 24), (32, 20), (15, 28)])
@pytest.mark.parametrize("crop_pct", [0.875, 1.0, 1.15])
def test_validation_is_timms_transform(crop_mode, shape, crop_pct):
    config = {"input_size": (3, *shape), "crop_pct": crop_pct, "crop_mode": crop_mode}
    config |= {"interpolation": "bicubic", "mean": (0.2, 0.5, 0.7), "std": (1, 1, 1)}
    if timm.__version__ == "1.0.29" and crop_mode == "center" and shape[0] != shape[1]:
        config["interpolation"] = "bilinear"  # which it uses there, whatever it is told
    how = Preprocessing(**zoo.own_preprocessing(SimpleNamespace(pretrained_cfg=config)))
    theirs = timm.data.create_transform(**config, normalize=False)
    random = np.random.default_rng(0)
    for size in random.integers(7, 90, (20, 2)):
        image = Image.fromarray(random.integers(0, 256, (*size, 3), dtype=np.uint8))
        ours = np.asarray(augment.validation_view(image, how))
        assert np.array_equal(ours, theirs(image).permute(1, 2, 0))


def test_unaugmented_training_images_are_framed_like_validation_images():
    sizes, draws = np.array([[40, 32]]), augment.draw(0, np.arange(1))
    tall, squashed = Preprocessing([16, 8]), Preprocessing(crop_mode="squash")
    assert augment.crops("none", sizes, draws, tall).tolist() == [[12, 0, 16, 32, 0]]
    assert augment.crops("none", sizes, draws, squashed).tolist() == [[0, 0, 40, 32, 0]]


def test_a_thin_strip_is_not_enlarged_whole():
    view = augment.validation_view(Image.new("RGB", (1, 20_000_000), "red"), Preprocessing())
    assert view.getcolors() == [(224 * 224, (255, 0, 0))]


def test_patches_stay_inside_and_come_by_chance():
    patches = augment.patches(0, np.arange(2000), 64, 0.25)
    areas = (patches[:, 2:] - patches[:, :2]).prod(axis=1) / 64**2
    assert (areas > 0).mean() == pytest.approx(0.25, abs=0.03)
    assert areas.max() < 0.35
    assert patches.min() >= 0
    assert patches[areas > 0].max() <= 64
