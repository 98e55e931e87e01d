import argparse

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file

from qatsync.train import classifier, zoo
from qatsync.train.data.preprocessing import Preprocessing
from qatsync.train.settings import Settings
from tests.train.helpers import CLASSES, MODELS, load, tiny


def start(weights=None, model=f"{MODELS}:tiny", said=None, image_size=32, **settings):
    settings = Settings(model=model, weights=weights and str(weights), image_size=image_size)
    say = print if said is None else said.append
    return classifier.start(settings, list(CLASSES), lambda module: module, say)


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"model": state, "args": argparse.Namespace(lr=0.1), "epoch": 3},
        lambda state: {"state_dict": prefixed("module.", state), "best": torch.tensor(1.0)},
        lambda state: {"model": state, "best": np.float64(0.9), "epoch": np.int64(3)},
        lambda state: prefixed("_orig_mod.module.", state),
        lambda state: {"state_dict": prefixed("model.", state)},
    ],
)
def test_weights_load_as_people_save_them(tmp_path, wrap):
    torch.manual_seed(9)
    state = tiny(3).state_dict()
    torch.save(wrap(state), tmp_path / "w.pth")
    torch.testing.assert_close(start(tmp_path / "w.pth").float_state(), dict(state), rtol=0, atol=0)


def test_another_class_count_gets_a_new_head_on_the_same_body(tmp_path):
    torch.manual_seed(9)
    state, said = tiny(10).state_dict(), []
    save_file(prefixed("module.", state), tmp_path / "w.safetensors")
    found = start(tmp_path / "w.safetensors", said=said).float_state()
    assert torch.equal(found["3.weight"], state["3.weight"])
    assert found["9.weight"].shape == (3, 8)
    assert "9 is a new head, for 3 classes" in said
    assert any("untrained head" in line for line in said)


def test_a_factory_without_num_classes_gets_a_new_head():
    made = start(model=f"{MODELS}:seven_classes")
    assert made.float_copy()(made.example()).shape == (2, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("0.weight"), "it lacks 0.weight"),
        (lambda state: state.update(other=torch.ones(1)), "the model has no other"),
        (lambda state: state.update({"3.weight": torch.ones(2)}), "is 2, not 8x8x3x3"),
        (lambda state: state["0.weight"].fill_(torch.nan), "NaN or infinite values in 0.weight"),
        (lambda state: state["1.running_var"].fill_(torch.nan), "values in 1.running_var"),
        (lambda state: state.update({"1.bias": torch.ones(8, device="meta")}), "meta device"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, change, message):
    state = tiny(3).state_dict()
    change(state)
    torch.save(state, tmp_path / "w.pth")
    with pytest.raises(ValueError, match=message):
        start(tmp_path / "w.pth")


def test_our_float_file_is_plain_and_brings_its_preprocessing(finished):
    tiny(3).load_state_dict(load(finished / "float.pth")["model"])
    made = start(finished / "float.pth", image_size=None)
    assert made.description.preprocessing.val_crop_size == 8


def squashing(num_classes):
    model = tiny(num_classes)
    model.pretrained_cfg = {"input_size": (3, 8, 8), "crop_mode": "squash"}
    return model


def test_a_file_without_a_crop_mode_was_trained_on_central_crops(finished, tmp_path):
    saved, name = load(finished / "checkpoint.pth"), f"{__name__}:squashing"
    del saved["description"]["preprocessing"]["crop_mode"]
    saved["description"]["model"] = name
    torch.save(saved, tmp_path / "old.pth")
    made = [start(model=name), start(tmp_path / "old.pth", name), classifier.restore(saved)]
    modes = [each.description.preprocessing.crop_mode for each in made]
    assert modes == ["squash", "center", "center"]


def test_timm_models_bring_their_preprocessing():
    made = start(model="timm/test_efficientnet", image_size=None)
    expected = Preprocessing(160, 168, 160, "bicubic")
    assert made.description.preprocessing == expected


@pytest.mark.parametrize(
    "name",
    [
        "DEFAULT",
        "ShuffleNet_V2_X0_5_Weights.IMAGENET1K_V1",
        "ShuffleNet_V2_X0_5_QuantizedWeights.IMAGENET1K_FBGEMM_V1",
    ],
)
def test_torchvision_weights_by_name(tmp_path, monkeypatch, name):
    """The file lies where torch.hub keeps its downloads."""
    entry = torchvision.models.ShuffleNet_V2_X0_5_Weights.IMAGENET1K_V1
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    state = {"marker": torch.randn(3)}
    torch.save(state, tmp_path / "hub/checkpoints" / entry.url.rpartition("/")[2])
    weights, preprocessing, _ = zoo.pretrained("shufflenet_v2_x0_5", name)
    assert torch.equal(weights.state["marker"], state["marker"])
    assert Preprocessing(**preprocessing) == Preprocessing()


@pytest.mark.slow
def test_a_timm_tag_brings_pretrained_weights():
    import timm

    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True)
    ours = start(model="timm/resnet18.a1_in1k").float_state()
    assert torch.equal(ours["conv1.weight"], theirs.conv1.weight)
