import copy
import io
import json
import math
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.optim import swa_utils

import qatsync
from tests.model.helpers import assert_same, calibrated, images, notices, snapshot
from tests.models import Dynamic, Residual, step

pytestmark = pytest.mark.filterwarnings("error:qatsync")


def trained(**options):
    model = qatsync.prepare(Residual(), images(), **options)
    step(model, 3 * images())
    return model


def with_header(state, **changes):
    header = {**json.loads(bytes(state["qatsync_header"].tolist())), **changes}
    header = {key: value for key, value in header.items() if value is not None}
    return {**state, "qatsync_header": torch.tensor(list(json.dumps(header).encode()))}


@pytest.mark.parametrize("assign", [False, True])
def test_training_goes_on_exactly_from_a_file(assign):
    model, file, x = trained(), io.BytesIO(), images()
    torch.save(model.state_dict(), file)
    fresh = qatsync.prepare(Residual(), images())
    fresh(100 * x)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), assign=assign)
    assert step(fresh, x) == step(model, x)
    assert_same(fresh.state_dict(), model.state_dict())


def test_under_a_prefix_and_through_safetensors():
    safetensors = pytest.importorskip("safetensors.torch")
    model, fresh = (nn.ModuleDict({"net": trained()}) for _ in range(2))
    fresh.load_state_dict(safetensors.load(safetensors.save(model.state_dict())))
    assert_same(fresh.state_dict(), model.state_dict())


@pytest.mark.parametrize("strict", [False, True])
def test_a_float_checkpoint_loads_and_asks_for_calibration(strict):
    model, state = trained(), Residual().state_dict()
    keys = list(state)
    with pytest.warns(UserWarning, match=r"no ranges.*qatsync\.calibrate"):
        result = model.load_state_dict(state, strict)
    assert (result.missing_keys, result.unexpected_keys, list(state)) == ([], [], keys)
    assert_same({key: model.state_dict()[key] for key in state}, state)
    step(model, torch.full((2, 3, 4, 4), 9.0))
    assert qatsync.ranges(model)["stem.0:conv.in"] == (9, 9)


def test_a_float_model_takes_the_weights():
    model, plain = trained(), Residual()
    result = plain.load_state_dict(model.state_dict(), strict=False)
    assert not result.missing_keys
    assert all(key.startswith("qatsync_") for key in result.unexpected_keys)


def test_ranges_are_matched_by_name_not_by_row():
    examples = torch.ones(2, 8), -3 * torch.ones(2, 8)
    model = qatsync.prepare(Dynamic(), examples[0], more_examples=examples[1:])
    other = qatsync.prepare(Dynamic(), 2 * examples[1], more_examples=examples[:1])
    assert list(qatsync.ranges(other)) != list(qatsync.ranges(model))
    other.load_state_dict(model.state_dict())
    assert qatsync.ranges(other) == qatsync.ranges(model)


def test_other_sites_are_named():
    warnings.filterwarnings("ignore", "qatsync.*another recipe")
    model, fewer = trained(), trained(recipe=qatsync.Recipe(overrides={"stem": None}))
    with (
        pytest.warns(UserWarning, match=r"no ranges for 1 of 5 sites \(stem.0:conv.in\)"),
        pytest.raises(RuntimeError, match=r"Missing key.*qatsync_ranges\[stem.0:conv.in\]"),
    ):
        model.load_state_dict(fewer.state_dict())
    result = fewer.load_state_dict(model.state_dict(), strict=False)
    assert "qatsync_ranges[stem.0:conv.in]" in result.unexpected_keys


@pytest.mark.parametrize(
    ("recipe", "name"),
    [
        (qatsync.Recipe(qatsync.Weights(4)), "w4-channel a8"),
        (qatsync.Recipe(qatsync.Weights(8, "tensor")), "w8-tensor a8"),
        (qatsync.Recipe(activations=qatsync.Activations(16)), "w8-channel a16"),
        (qatsync.Recipe(overrides={"head": None}), "float"),
        ("int4-weight-only", "w4-group32"),
    ],
)
def test_another_recipe_is_pointed_out(recipe, name):
    warnings.filterwarnings("ignore", "qatsync: this state dict has no ranges for")
    with pytest.warns(UserWarning, match=f"another recipe.* had '{name}' and has 'w8-channel a8'"):
        trained().load_state_dict(trained(recipe=recipe).state_dict(), strict=False)


def test_another_momentum_is_the_same_model():
    model, slow = trained(), trained(recipe=qatsync.Recipe(momentum=0.001))
    model.load_state_dict(slow.state_dict())
    assert qatsync.ranges(model) == qatsync.ranges(slow)


def test_another_target_is_pointed_out():
    with pytest.warns(UserWarning, match="trained for the target 'onnxruntime-vnni'"):
        trained().load_state_dict(trained(target="onnxruntime-vnni").state_dict())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: with_header(s, version=99), "format version 99.*upgrade"),
        (lambda s: with_header(s, sites=None), "qatsync_header is damaged"),
        (lambda s: with_header(s, version="1"), "qatsync_header is damaged"),
        (lambda s: with_header(s, sites=["a", "b"]), "names 2 sites.*has 5"),
        (lambda s: {**s, "qatsync_header": s["qatsync_header"][:-5]}, "qatsync_header is damaged"),
        (lambda s: {**s, "qatsync_ranges": s["qatsync_ranges"] * math.inf}, "not finite"),
    ],
)
def test_a_damaged_state_dict_changes_nothing(damage, message):
    model, state = trained(), damage(trained().state_dict())
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        model.load_state_dict(state)
    assert_same(model.state_dict(), before)


def test_averaged_state_dicts_load():
    states = [trained().state_dict() for _ in range(3)]
    weights = 0.1, 0.7, 0.2
    soup = {k: sum(w * s[k] for w, s in zip(weights, states, strict=True)) for k in states[0]}
    model = trained()
    model.load_state_dict(soup)
    assert_same(model.qatsync_ranges, soup["qatsync_ranges"])


def test_a_moving_average_of_the_model_has_finite_ranges():
    model = qatsync.prepare(Dynamic(), torch.ones(2, 8))
    update = swa_utils.get_ema_multi_avg_fn(0.5)
    average = swa_utils.AveragedModel(model, multi_avg_fn=update, use_buffers=True)
    for size in 1.0, 101.0:
        step(model, torch.full((2, 8), size), lr=0)
        average.update_parameters(model)
    assert qatsync.ranges(average)["positive:linear.in"] == pytest.approx((1.5, 1.5))
    assert qatsync.ranges(average)["negative:linear.in"] == (0, 0)


def test_a_moving_average_of_buffers_still_saves_and_loads():
    model = trained()
    update = swa_utils.get_ema_multi_avg_fn(0.999)
    average = swa_utils.AveragedModel(model, multi_avg_fn=update, use_buffers=True)
    for _ in range(3):
        average.update_parameters(model)
    average.module.qatsync_header.sub_(1)  # what truncating an average does to some bytes
    assert_same(average.module.state_dict()["qatsync_header"], model.qatsync_header)
    model.load_state_dict(average.module.state_dict())


def test_parameters_and_buffers_are_the_whole_state():
    model = trained()
    qatsync.freeze(model, ranges=False)
    assert_same(dict([*model.named_parameters(), *model.named_buffers()]), model.state_dict())


@pytest.mark.parametrize("wrap", [torch.compile, nn.Sequential])
def test_torchs_checkpoint_functions_see_through_a_wrapper(wrap):
    source, model = trained(), qatsync.prepare(Residual(), images())
    qatsync.freeze(source)
    set_model_state_dict(wrap(model), get_model_state_dict(wrap(source)))
    assert_same(model.state_dict(), source.state_dict())


@pytest.mark.parametrize("frozen", [False, True])
def test_flags_that_a_loader_slipped_past_the_hook_are_pointed_out(frozen, tmp_path):
    source, model = trained(), trained()
    qatsync.freeze(source, ranges=frozen, batch_norm=frozen)
    torch.save(source.state_dict(), tmp_path / "model.bin")
    load = pytest.importorskip("accelerate").load_checkpoint_in_model
    load(model, str(tmp_path / "model.bin"), device_map={"": "cpu"})
    with notices() as messages:
        step(model, images())
    assert ["without load_state_dict" in message for message in messages] == [True] * frozen


def test_freezing_a_copy_made_in_inference_mode():
    source = trained()
    with torch.inference_mode():
        model = copy.deepcopy(source)
    qatsync.freeze(model, batch_norm=False)
    assert model.qatsync_frozen.tolist() == [1, 0]


def test_assigning_to_a_model_without_storage():
    source, model = trained(), trained().to("meta")
    model.load_state_dict(source.state_dict(), assign=True)
    assert_same(dict(model.named_buffers()), dict(source.named_buffers()))


def test_half_precision_copies_of_ranges_are_widened_again():
    state = {k: v.bfloat16() for k, v in calibrated(Residual(), images()).state_dict().items()}
    model = trained()
    model.load_state_dict(state, assign=True)
    assert model.head.weight.dtype == torch.bfloat16
    assert (model.qatsync_ranges.dtype, model.qatsync_updates.dtype) == (torch.float32, torch.int64)
