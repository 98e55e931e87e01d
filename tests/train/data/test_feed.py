import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

from qatsync.train.data.feed import Feed
from qatsync.train.data.folder import Folder
from qatsync.train.data.preprocessing import Preprocessing
from qatsync.train.settings import Settings
from qatsync.train.world import Placement, World
from tests.train.helpers import CLASSES, make_folder

HOW = Preprocessing(train_crop_size=8, val_resize_size=10, val_crop_size=8)
BATCHES = [np.array([40, 3, 17, 9]), np.array([], dtype=np.int64), np.array([44])]


def feed(root, budget=None, device="cpu", workers=0, **settings):
    train, val = (Folder(root / split, list(CLASSES), print) for split in ("train", "val"))
    world = World(Placement(), torch.device(device))
    made = Feed(train, val, HOW, Settings(workers=workers, **settings), world, print)
    if budget is not None:
        assert made.fill_cache(budget) == (budget > 10_000)
    return made


def drawn(source, batches=BATCHES, seed=5):
    return [torch.cat(part).cpu() for part in zip(*source.training(batches, seed), strict=True)]


@pytest.mark.parametrize("budget", [None, 10**8])
def test_validation_batches_are_what_torchvision_loads(data, budget):
    steps = [transforms.Resize(10), transforms.CenterCrop(8), transforms.ToTensor()]
    steps.append(transforms.Normalize(HOW.mean, HOW.std))
    theirs = list(datasets.ImageFolder(data / "val", transforms.Compose(steps)))
    ((images, labels),) = feed(data, budget).validation()
    torch.testing.assert_close(images, torch.stack([image for image, _ in theirs]))
    assert labels.tolist() == [label for _, label in theirs]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_cache_and_files_give_the_same_training_batches(data, device):
    expected = drawn(feed(data, random_erase=0.7))
    assert (expected[0] == 0).any()
    assert expected[1].tolist() == [2, 0, 1, 0, 2]
    for options in ({"budget": 10**8}, {"budget": 100}, {"workers": 2}):
        found = drawn(feed(data, device=device, random_erase=0.7, **options))
        torch.testing.assert_close(found, expected, rtol=0, atol=1.1 / 255 / min(HOW.std))


def test_an_images_augmentation_depends_on_the_seed_and_not_on_its_batch(data):
    source = feed(data, 10**8, random_erase=1.0)
    alone = drawn(source, [np.array([17])])[0][0]
    torch.testing.assert_close(drawn(source)[0][2], alone)
    assert (drawn(source, seed=6)[0][2] - alone).abs().max() > 0.5


def test_one_photo_does_not_blow_up_the_cache(tmp_path):
    make_folder(tmp_path, train=2, val=1)
    Image.new("RGB", (3000, 2000), (255, 0, 0)).save(tmp_path / "train/red/photo.jpg")
    images, _ = drawn(feed(tmp_path, 100_000), [np.array([6])])
    red = (torch.tensor([1.0, 0, 0]) - torch.tensor(HOW.mean)) / torch.tensor(HOW.std)
    torch.testing.assert_close(images[0], red[:, None, None].expand(3, 8, 8), rtol=0, atol=0.05)
