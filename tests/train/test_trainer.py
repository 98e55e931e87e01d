import json
import shutil
import sys

import onnx
import onnxruntime
import pytest
import torch
from torch.nn import functional as F

import qatsync
from qatsync import cli
from tests.train.helpers import (
    CLASSES,
    arguments,
    assert_same_run,
    load,
    read_split,
    records,
    results,
    tiny,
    train,
)


def validation_set(data, about):
    names = ("val_resize_size", "val_crop_size", "mean", "std")
    return read_split(data / "val", *(about[name] for name in names))


def test_a_run_learns_and_leaves_its_files(finished):
    assert {path.name for path in finished.iterdir()} - {"tensorboard"} == {
        *("float.pth", "model_0.pth", "model_1.pth", "best.pth", "checkpoint.pth"),
        "metrics.jsonl",
    }
    assert [row["top1"] > 90 for row in results(finished).values()] == [True] * 3
    epochs = [row["top1"] for row in records(finished, "val") if row["model"] == "qat"]
    assert load(finished / "best.pth")["progress"]["epoch"] == epochs.index(max(epochs)) + 1


def test_the_float_row_is_the_float_models_score(finished, data):
    saved, model = load(finished / "float.pth"), tiny(3).eval()
    model.load_state_dict(saved["model"])
    images, labels = validation_set(data, saved["description"]["preprocessing"])
    rows = results(finished)
    loss = F.cross_entropy(model(images), labels).item()
    assert rows["float"]["loss"] == pytest.approx(loss, rel=1e-4)
    assert rows["calibrated"]["loss"] != pytest.approx(loss, rel=1e-4)


def test_tensorboard_shows_what_the_json_lines_hold(finished):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = reader.EventAccumulator(str(finished / "tensorboard")).Reload().Scalars("train/loss")
    lines = records(finished, "train")
    assert [event.step for event in events] == [line["step"] for line in lines]
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in lines])


def test_a_run_needs_no_tensorboard(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    train(data, tmp_path, "--epochs 1")
    assert "tensorboard is not installed" in capsys.readouterr().out
    assert results(tmp_path)["qat"]["images"] == 21


def test_a_terminal_gets_progress_bars_for_step_lines(data, tmp_path, monkeypatch, capsys):
    train(data, tmp_path, "--epochs 1")
    assert "QAT epoch 0 [45/45]" in capsys.readouterr().out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    train(data, tmp_path, "--epochs 1")
    output = capsys.readouterr().out
    assert "\rQAT epoch 0:   0%" in output
    assert "[45/45]" not in output


def test_the_seed_decides_the_run(data, tmp_path):
    for name, seed in (("first", 3), ("again", 3), ("other", 4)):
        train(data, tmp_path / name, f"--epochs 1 --seed {seed}")
    assert_same_run(tmp_path / "first", tmp_path / "again")
    assert results(tmp_path / "first")["qat"]["loss"] != results(tmp_path / "other")["qat"]["loss"]


def test_test_only_scores_float_weights_and_their_calibration(finished, data, tmp_path, capsys):
    train(data, tmp_path / "out", f"--test-only --weights {finished}/float.pth")
    rows = [line.split()[0] for line in capsys.readouterr().out.splitlines()[-2:]]
    assert rows == ["float", "calibrated"]
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_run_for_executorch(finished, data, tmp_path, capsys):
    flags = f"--weights {finished}/float.pth --epochs 1 --lr 0.01 --target executorch"
    argv = arguments(data, tmp_path, flags)
    assert cli.main([each for each in argv if each != "--no-export"]) == 0
    scores = results(tmp_path)
    assert scores["exported"]["top1"] == scores["qat"]["top1"] > 90
    assert min(scores[row]["latency_ms"] for row in ("float", "exported")) > 0
    assert "exported, ExecuTorch" in capsys.readouterr().out
    assert cli.main(["export", f"{tmp_path}/checkpoint.pth"]) == 0
    images = torch.randn(3, 3, 8, 8)
    files = [qatsync.load(tmp_path / name) for name in ("model.pte", "checkpoint.pte")]
    assert torch.equal(*(file(images) for file in files))


@pytest.mark.parametrize("target", ["onnxruntime-vnni", "tensorrt"])
def test_the_target_reaches_the_file(finished, data, tmp_path, target):
    train(data, tmp_path, f"--weights {finished}/float.pth --epochs 1 --lr 0.01 --target {target}")
    assert cli.main(["export", f"{tmp_path}/best.pth"]) == 0
    stored = onnx.load(tmp_path / "best.onnx").graph.initializer
    arrays = [onnx.numpy_helper.to_array(tensor) for tensor in stored]
    assert max(array.max() for array in arrays if array.dtype == "int8") == 127
    assert any(array.dtype == "uint8" for array in arrays) == (target != "tensorrt")


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        *("mobilenet_v2", "mobilenet_v3_large", "resnet18", "resnext50_32x4d", "googlenet"),
        *("inception_v3 --image-size 80", "shufflenet_v2_x0_5", "timm/test_efficientnet"),
        "timm/test_vit --image-size 160",
    ],
)
def test_stock_models_get_from_a_folder_to_a_file(data, tmp_path, model):
    flags = f"--image-size 64 --model {model} --epochs 1 --lr 1e-4 -b 16 --export"
    train(data, tmp_path, flags)
    rows = results(tmp_path)
    assert rows["exported"]["loss"] == pytest.approx(rows["qat"]["loss"], rel=0.1)
    assert rows["exported"]["megabytes"] < 0.6 * rows["float"]["megabytes"]


def test_calibration_alone_ends_in_a_file_that_export_writes_again(
    finished, data, tmp_path, capsys
):
    train(data, tmp_path, f"--weights {finished}/float.pth --post-training-quantize --export")
    table = capsys.readouterr().out
    assert "\r" not in table
    assert all(text in table for text in ("calibrated only", "exported, ONNX Runtime", "CPU ms"))
    assert not (tmp_path / "checkpoint.pth").exists()
    row = results(tmp_path)["exported"]
    assert row["megabytes"] == (tmp_path / "model.onnx").stat().st_size / 1e6

    assert cli.main(["export", str(tmp_path / "quantized_post_train_model.pth")]) == 0
    about = json.loads((tmp_path / "model.json").read_text())
    assert about["classes"] == list(CLASSES)
    images, labels = validation_set(data, about)
    for name in ("model.onnx", "quantized_post_train_model.onnx"):
        session = onnxruntime.InferenceSession(tmp_path / name)
        (output,) = session.run(None, {session.get_inputs()[0].name: images.numpy()})
        loss = F.cross_entropy(torch.from_numpy(output), labels).item()
        assert loss == pytest.approx(row["loss"], rel=1e-3)


def test_test_only_needs_no_training_images_and_writes_nothing(finished, data, tmp_path, capsys):
    shutil.copytree(data / "val", tmp_path / "data/val")
    train(tmp_path / "data", tmp_path / "out", f"--test-only --resume {finished}/checkpoint.pth")
    row = capsys.readouterr().out.splitlines()[-1].split()
    assert row == ["QAT", f"{results(finished)['qat']['top1']:.2f}", "100.00", "21"]
    assert not (tmp_path / "out").exists()


def test_things_freeze_when_the_flags_say_and_stay_frozen_on_resume(data, tmp_path):
    train(
        data, tmp_path, "--epochs 3 --num-observer-update-epochs 2 --num-batch-norm-update-epochs 1"
    )
    thawed = "--num-observer-update-epochs 9 --num-batch-norm-update-epochs 9"
    train(data, tmp_path, f"--epochs 4 --resume auto {thawed}")
    states = [load(tmp_path / f"model_{epoch}.pth")["model"] for epoch in range(4)]

    def moved(key):
        return [not torch.equal(states[i][key], states[i + 1][key]) for i in range(3)]

    assert moved("0.weight") == [True, True, True]
    assert moved("qatsync_ranges") == [True, False, False]
    assert moved("1.running_mean") == [False, False, False]


def test_start_epoch(data, tmp_path):
    train(data, tmp_path, "--start-epoch 1 --lr-step-size 1")
    assert [path.name for path in tmp_path.glob("model_*")] == ["model_1.pth"]
    assert records(tmp_path, "train")[0]["lr"] == pytest.approx(0.005)


def test_accumulation_is_one_large_batch(data, tmp_path):
    flags = "--num-batch-norm-update-epochs 0 --global-batch-size 12 --clip-grad-norm 0.5"
    train(data, tmp_path / "a", f"--weights {save_weights(tmp_path)} {flags}", "exact")
    flags += " --accumulation-steps 3"
    train(data, tmp_path / "b", f"--weights {save_weights(tmp_path)} {flags}", "exact")
    assert_same_run(tmp_path / "a", tmp_path / "b", 1e-9)


def save_weights(folder):
    torch.manual_seed(1)
    torch.save(tiny(3).state_dict(), folder / "start.pth")
    return folder / "start.pth"


def test_clipping_bounds_a_step(data, tmp_path):
    flags = "--epochs 1 -b 64 --lr 1 --momentum 0 --wd 0 --clip-grad-norm 0.001 --amp fp16"
    start = save_weights(tmp_path)
    train(data, tmp_path, f"--weights {start} {flags}")
    before, after = load(start), load(tmp_path / "checkpoint.pth")["model"]
    steps = [(after[name] - before[name]).flatten() for name, _ in tiny(3).named_parameters()]
    assert torch.cat(steps).norm().item() == pytest.approx(0.001, rel=0.01)


def test_bf16_adamw_and_channels_last_learn(data, tmp_path):
    flags = "--amp --opt adamw --float-epochs 6 --float-lr 0.03 --lr 1e-3 --lr-scheduler cosine"
    train(data, tmp_path, f"{flags} --channels-last --cache-dataset --label-smoothing 0.1")
    assert results(tmp_path)["qat"]["top1"] > 90


def test_diverged_weights_replace_no_checkpoint(finished, data, tmp_path, capsys):
    shutil.copy(finished / "checkpoint.pth", tmp_path)
    assert cli.main(arguments(data, tmp_path, "--resume auto --epochs 3 --lr 1e30")) == 1
    assert "NaN or infinite" in capsys.readouterr().err
    assert_same_run(finished, tmp_path)


def tall(num_classes):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 12 * 6, num_classes))
    model.pretrained_cfg = {"input_size": (3, 12, 6), "crop_pct": 1.0, "crop_mode": "squash"}
    return model


@pytest.mark.parametrize("cache", ["--cache-dataset", "--no-cache-dataset"])
def test_a_model_with_a_tall_input_trains_resumes_and_reports(data, tmp_path, cache):
    flags = f"""--data-path {data} --output-dir {tmp_path} --model {__name__}:tall -j 0 -b 8 {cache}
        --device cpu --no-export --float-epochs 2 --epochs 1 --random-erase 0.5 --resume auto"""
    for extra in ([], ["--epochs", "2"]):
        assert cli.main(["train", *flags.split(), *extra]) == 0
    assert results(tmp_path)["qat"]["top1"] > 90
    how = load(tmp_path / "checkpoint.pth")["description"]["preprocessing"]
    assert (how["val_crop_size"], how["crop_mode"]) == ([12, 6], "squash")
    assert cli.main(["report", f"{tmp_path}/checkpoint.pth"]) == 0
