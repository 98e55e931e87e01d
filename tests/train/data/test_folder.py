import shutil
import unicodedata

import pytest
from PIL import Image

from qatsync.train.data import folder
from tests.train.helpers import CLASSES, assert_same_run, make_folder, results, train


@pytest.mark.parametrize("name", ["val", "valid", "Validation", "test"])
def test_names_of_the_validation_split(tmp_path, name):
    (tmp_path / name).mkdir()
    assert folder.find_split(str(tmp_path), folder.VAL_NAMES) == tmp_path / name


def test_a_messy_folder_trains_like_a_clean_one(data, tmp_path):
    messy = make_folder(tmp_path / "my däta", classes=("blue é", "green", "red"), val_name="Valid")
    decomposed = unicodedata.normalize("NFD", "blue é")
    (messy / "Valid/blue é").rename(messy / "Valid" / decomposed)
    for file in list(messy.glob("*/green/*.png")):
        Image.open(file).convert("CMYK").save(file.with_name(f"{file.stem}.é x.TIF"))
        file.unlink()
    for file in list(messy.glob("*/red/*.png")):
        Image.open(file).convert("RGBA").save(file.with_suffix(".PNG"))
        file.unlink()
    for place in (messy, messy / "train", messy / "train/red", messy / "Valid/green"):
        for clutter in (".DS_Store", "._0.png", "Thumbs.db", "notes.txt"):
            (place / clutter).write_text("not an image")
        for hidden in (".ipynb_checkpoints", "__MACOSX"):
            (place / hidden).mkdir()
            shutil.copy(data / "train/red/0.png", place / hidden)
    (messy / "train/red/loop").symlink_to(messy / "train/red")

    train(data, tmp_path / "clean")
    train(messy, tmp_path / "out")
    assert_same_run(tmp_path / "clean", tmp_path / "out")
    found = results(tmp_path / "out")["qat"]
    assert (found["loss"], found["skipped"]) == (results(tmp_path / "clean")["qat"]["loss"], 0)


def test_a_class_missing_from_validation_shifts_no_label(tmp_path):
    make_folder(tmp_path, train=1, val=2)
    shutil.rmtree(tmp_path / "val/blue")
    assert folder.Folder(tmp_path / "val", list(CLASSES), print).labels.tolist() == [1, 1, 2, 2]


def test_an_unknown_validation_class_is_an_error(tmp_path):
    make_folder(tmp_path, train=1, val=1)
    (tmp_path / "val/blue").rename(tmp_path / "val/Blue")
    with pytest.raises(ValueError, match="Blue is not one of the training classes"):
        folder.Folder(tmp_path / "val", list(CLASSES), print)
