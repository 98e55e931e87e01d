import shutil

import pytest

from tests.train.helpers import Ranks, arguments, assert_same_run, load, results, train

# The last step has 2 images, so that a third worker has none.
FLAGS = "--global-batch-size 43 --float-epochs 2 --epochs 3 --num-batch-norm-update-epochs 2"


@pytest.mark.parametrize(
    ("workers", "extra"),
    [(3, "--cache-dataset"), (2, "--global-batch-size 13 --accumulation-steps 2 --opt adamw")],
)
def test_any_number_of_workers_trains_the_same_model(data, tmp_path, workers, extra):
    train(data, tmp_path / "one", f"{FLAGS} {extra}", "exact")
    output = Ranks(
        arguments(data, tmp_path / "many", f"{FLAGS} {extra}", "exact"), workers
    ).succeed()
    assert f"All {workers} workers hold bit-identical models" in output
    assert_same_run(tmp_path / "one", tmp_path / "many", 1e-9)
    for row, score in results(tmp_path / "many").items():
        assert score["images"] == 21
        assert score["loss"] == pytest.approx(results(tmp_path / "one")[row]["loss"], abs=1e-9)


def test_calibration_alone_on_several_workers(finished, data, tmp_path):
    flags = f"--weights {finished}/float.pth --post-training-quantize --global-batch-size 5"
    train(data, tmp_path / "one", flags, "exact")
    Ranks(arguments(data, tmp_path / "two", flags, "exact"), 2).succeed()
    one, two = (load(tmp_path / n / "quantized_post_train_model.pth") for n in ("one", "two"))
    assert (one["model"]["qatsync_ranges"] - two["model"]["qatsync_ranges"]).abs().max() < 1e-9


@pytest.mark.parametrize("extra", ["-j 1", "--cache-dataset"])
def test_unreadable_images_are_named_skipped_and_counted(data, tmp_path, extra):
    broken = shutil.copytree(data, tmp_path / "data")
    names = [f"train/red/{index}.png" for index in range(12)] + ["val/blue/0.png"]
    for name in names:
        (broken / name).write_bytes((broken / name).read_bytes()[:100])
    (broken / "train/blue/huge.ppm").write_bytes(b"P6 10000 10000 255\n")
    output = Ranks(arguments(broken, tmp_path / "out", f"-b 1 {extra}"), 2).succeed()
    assert all(f"Skipping {broken / name}" in output for name in [*names, "train/blue/huge.ppm"])
    assert "Unreadable images skipped: 14" in output
    assert "bit-identical" in output
    assert results(tmp_path / "out")["qat"]["images"] == 20


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_compiled_run_is_the_eager_run(data, tmp_path, workers):
    flags = "--global-batch-size 10 --float-epochs 1 --num-batch-norm-update-epochs 1"
    train(data, tmp_path / "eager", flags, "exact")
    compiled = Ranks(arguments(data, tmp_path / "compiled", f"{flags} --compile", "exact"), workers)
    compiled.succeed(timeout=900)
    assert_same_run(tmp_path / "eager", tmp_path / "compiled", 1e-9)
