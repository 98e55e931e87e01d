import pytest
import torch

from qatsync import cli
from qatsync.train.data.preprocessing import Preprocessing
from qatsync.train.resolve import resolve
from tests.train.helpers import MODELS, load, train


def settings(line):
    return resolve(vars(cli.parse(line.split())))


def test_defaults_are_torchvisions():
    found = settings("train --data-path /data")
    expected = {
        **{"model": "mobilenet_v2", "weights": None, "batch_size": 32, "eval_batch_size": 128},
        **{"epochs": 90, "num_observer_update_epochs": 4, "num_batch_norm_update_epochs": 3},
        **{"num_calibration_batches": 32, "workers": 16, "lr": 1e-4, "momentum": 0.9},
        **{"weight_decay": 1e-4, "lr_step_size": 30, "lr_gamma": 0.1, "print_freq": 10},
        **{"output_dir": ".", "dist_url": "env://", "clip_grad_norm": None},
    }
    assert {name: getattr(found, name) for name in expected} == expected
    assert Preprocessing.choose(found, {}) == Preprocessing(224, 256, 224, "bilinear")


def test_a_whole_torchvision_command_line():
    found = settings(
        """--local-rank=0 train --data-path /d --model quantized_mobilenet_v3_large --device cpu
        --qbackend qnnpack -b 4 --eval-batch-size 5 --epochs 6 --num-observer-update-epochs 7
        --num-batch-norm-update-epochs 8 --num-calibration-batches 9 -j 3 --lr 0.001 --wd 0.00001
        --momentum 0.8 --lr-step-size 2 --lr-gamma 0.5 --print-freq 1 --output-dir out
        --start-epoch 1 --world-size 8 --dist-url env:// --interpolation bicubic --sync-bn
        --val-resize-size 232 --val-crop-size 200 --train-crop-size 176 --clip-grad-norm 1
        --cache-dataset --use-v2 --backend PIL --weights IMAGENET1K_V1 --local_rank 0"""
    )
    assert (found.model, found.target) == ("mobilenet_v3_large", "onnxruntime-vnni")
    assert (found.weight_decay, found.batch_size, found.workers) == (1e-5, 4, 3)
    assert Preprocessing.choose(found, {}) == Preprocessing(176, 232, 200, "bicubic")


@pytest.mark.parametrize("flags", ["", "--qbackend x86", "--backend fbgemm", "--backend tensor"])
def test_x86_and_the_default_get_the_target_that_cannot_saturate(flags):
    assert settings(f"train --data-path /d {flags}").target == "onnxruntime"


def test_no_arguments_mean_digits_on_two_cpu_workers():
    found = settings("train")
    assert (found.data_path, found.nproc, found.device) == (None, 2, "cpu")
    assert resolve({}, launched=True).nproc is None


def test_a_resumed_run_inherits_what_is_not_typed(finished, data):
    found = settings(f"train --resume {finished}/checkpoint.pth --epochs 5 --nproc 4")
    assert (found.data_path, found.output_dir) == (str(data), str(finished))
    assert (found.epochs, found.lr, found.global_batch_size) == (5, 0.01, 8)
    resized = settings(f"train --resume {finished}/checkpoint.pth -b 2")
    assert (resized.batch_size, resized.global_batch_size) == (2, None)


def test_a_new_image_size_overrides_inherited_sizes(finished, tmp_path):
    saved = load(finished / "checkpoint.pth")
    saved["args"]["val_crop_size"] = 6
    torch.save(saved, tmp_path / "c.pth")
    for side, expected in ((8, 6), (32, 32)):
        found = settings(f"train --resume {tmp_path}/c.pth --image-size {side}")
        assert Preprocessing.choose(found, {}).val_crop_size == expected


@pytest.mark.parametrize("name", ["float.pth", "checkpoint.pth"])
def test_weights_bring_the_augmentation_that_they_were_trained_with(data, tmp_path, name):
    train(data, tmp_path, "--float-epochs 1 --epochs 1 --augment pad-crop --random-erase 0.5")
    line = f"train --data-path {data} --model {MODELS}:tiny --weights {tmp_path / name}"
    inherited, typed = settings(line), settings(f"{line} --augment none")
    assert (inherited.augment, inherited.random_erase) == ("pad-crop", 0.5)
    assert (typed.augment, typed.random_erase) == ("none", 0.5)


def test_weights_that_name_no_augmentation_get_the_default(finished, data, tmp_path):
    saved = load(finished / "float.pth")
    del saved["args"]
    torch.save(saved, tmp_path / "old.pth")
    found = settings(f"train --data-path {data} --model {MODELS}:tiny --weights {tmp_path}/old.pth")
    assert (found.augment, found.random_erase) == ("resized-crop", 0)
