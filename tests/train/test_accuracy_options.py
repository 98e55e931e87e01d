"""Recipes, calibration methods, distillation, batch-norm re-estimation and the holdout."""

import shutil

import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import qatsync
from qatsync import cli
from qatsync.formats.recipe import RECIPES
from qatsync.train import checkpoint, classifier
from qatsync.train.data import augment, folder
from tests.train.helpers import (
    Ranks,
    arguments,
    assert_same_run,
    load,
    read_split,
    records,
    results,
    steady,
    train,
)

# One step an epoch, on images that a test can load for itself.
WHOLE = "-b 45 --augment none"


def squares(data, root):
    """A copy whose images have the model's size, so that no resize or crop changes them."""
    for path in shutil.copytree(data, root).rglob("*.png"):
        Image.open(path).resize((8, 8)).save(path)
    return root


@pytest.mark.parametrize("recipe", sorted(RECIPES.keys() - {"int8", "w4a16", "nvfp4", "mxfp4"}))
def test_every_recipe_trains_resumes_and_exports(finished, data, tmp_path, recipe):
    flags = f"--weights {finished}/float.pth --recipe {recipe} --lr 0.01 --distill 0.5"
    flags += " --num-observer-update-epochs 2 --lr-scheduler step --reestimate-batches 0"
    train(data, tmp_path / "whole", flags)
    train(data, tmp_path / "parts", f"{flags} --epochs 1")
    train(data, tmp_path / "parts", "--resume auto --num-observer-update-epochs 2 --lr 0.01")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    first, second = (load(tmp_path / f"whole/model_{epoch}.pth")["model"] for epoch in (0, 1))
    if RECIPES[recipe].weights.learned:
        assert not torch.equal(first["qatsync_clips"], second["qatsync_clips"])

    assert cli.main(["export", f"{tmp_path}/parts/checkpoint.pth"]) == 0
    images, labels = read_split(data / "val", resize=9)
    loss = F.cross_entropy(qatsync.load(tmp_path / "parts/checkpoint.onnx")(images), labels)
    assert loss.item() == pytest.approx(results(tmp_path / "whole")["qat"]["loss"], rel=0.02)


def test_all_options_together_do_not_depend_on_the_number_of_workers(data, tmp_path):
    flags = """--recipe w4a4 --float-epochs 1 --global-batch-size 9 --distill 0.5 --holdout 7
        --reestimate-batches 3 --opt adamw --lr 0.01"""
    train(data, tmp_path / "one", flags, "exact")
    Ranks(arguments(data, tmp_path / "two", flags, "exact"), 2).succeed()
    assert_same_run(tmp_path / "one", tmp_path / "two", 1e-9)


def test_the_calibration_method_follows_the_recipe_unless_it_is_named(finished, data, tmp_path):
    def widths(flags):
        train(data, tmp_path, f"--weights {finished}/float.pth --post-training-quantize {flags}")
        return load(tmp_path / "quantized_post_train_model.pth")["model"]["qatsync_ranges"].diff()

    assert torch.equal(widths("--no-tune"), widths("--calibration minmax"))
    four_bits = widths("--recipe w4a4 --no-tune")
    assert torch.equal(four_bits, widths("--recipe w4a4 --calibration mse"))
    assert four_bits.sum() < widths("--recipe w4a4 --calibration minmax").sum()


def test_the_distilled_loss_mixes_labels_with_the_float_models_outputs(data, tmp_path):
    data = squares(data, tmp_path / "data")
    teacher = steady(3).eval()
    torch.save(teacher.state_dict(), tmp_path / "float.pth")
    flags = f"--weights {tmp_path}/float.pth {WHOLE} --num-batch-norm-update-epochs 0 --lr 20"
    train(data, tmp_path, f"{flags} --distill 0.75 --distill-temperature 2", "steady")
    # The second step starts from the first epoch's model, which has left the float one behind.
    student = classifier.restore(checkpoint.load(tmp_path / "model_0.pth")).model.eval()
    images, labels = read_split(data / "train")
    ours, theirs = ((model(images) / 2).log_softmax(1) for model in (student, teacher))
    distance = 4 * F.kl_div(ours, theirs, reduction="batchmean", log_target=True).item()
    expected = 0.25 * F.cross_entropy(student(images), labels).item() + 0.75 * distance
    assert distance > 0.05 * expected
    assert records(tmp_path, "train")[1]["loss"] == pytest.approx(expected, rel=1e-3)


def test_reestimated_statistics_are_the_final_models(finished, data, tmp_path):
    data = squares(data, tmp_path / "data")
    train(data, tmp_path, f"--weights {finished}/float.pth {WHOLE} --reestimate-batches 1")
    final, epoch = (load(tmp_path / name)["model"] for name in ("checkpoint.pth", "model_1.pth"))
    moved = {key for key in final if not torch.equal(final[key], epoch[key])}
    assert moved == {f"{layer}.running_{kind}" for layer in (1, 4) for kind in ("mean", "var")}
    outputs = F.conv2d(read_split(data / "train")[0], final["0.weight"], padding=1)
    torch.testing.assert_close(final["1.running_var"], outputs.var([0, 2, 3]), rtol=0.05, atol=0)
    assert results(tmp_path)["reestimated"]["loss"] != results(tmp_path)["qat"]["loss"]

    train(data, tmp_path, f"--resume auto {WHOLE}")
    torch.testing.assert_close(load(tmp_path / "checkpoint.pth")["model"], final, rtol=0, atol=0)


def test_held_out_images_are_fixed_and_never_trained_on(data, tmp_path, monkeypatch):
    shutil.copytree(data / "train", tmp_path / "data/train")
    opened, validated, open_rgb, view = [], [], folder.open_rgb, augment.validation_view
    monkeypatch.setattr(folder, "open_rgb", lambda name: (opened.append(name), open_rgb(name))[1])
    monkeypatch.setattr(
        augment, "validation_view", lambda *a: (validated.append(opened.pop()), view(*a))[1]
    )
    for seed in (0, 1):
        train(tmp_path / "data", tmp_path / "out", f"--holdout 12 --epochs 1 --seed {seed}")
    assert (len(set(opened)), len(set(validated))) == (33, 12)
    assert not set(opened) & set(validated)
    assert len({name.split("/")[-2] for name in validated}) == 3


def test_a_run_tuned_on_a_holdout_can_be_tested_on_the_validation_folder(data, tmp_path, capsys):
    train(data, tmp_path, "--holdout 12 --epochs 1")
    for flags, images in (("", "12"), ("--holdout 0", "21")):
        train(data, tmp_path, f"--resume auto --test-only {flags}")
        assert capsys.readouterr().out.split()[-1] == images


def test_a_recipe_file_travels_in_the_checkpoint(finished, data, tmp_path, capsys):
    recipe, file = qatsync.Recipe(qatsync.Weights(4), overrides={"9": None}), tmp_path / "r.json"
    recipe.save(file)
    train(data, tmp_path, f"--weights {finished}/float.pth --recipe {file} --epochs 1 --lr 0.01")
    train(data, tmp_path, f"--resume auto --recipe {file} --epochs 2")
    file.write_text('{"weights": {"bits": 4}}')
    assert cli.main(arguments(data, tmp_path, f"--resume auto --recipe {file}")) == 1
    assert "was trained with --recipe" in capsys.readouterr().err
    file.unlink()
    train(data, tmp_path, "--resume auto --epochs 3")
    model = classifier.restore(checkpoint.load(tmp_path / "model_2.pth")).model
    largest = {w.name: int(w.codes.abs().max()) for w in qatsync.quantized_weights(model)}
    assert largest.keys() == {"0.weight", "3.weight"}
    assert set(largest.values()) <= {7, 8}
