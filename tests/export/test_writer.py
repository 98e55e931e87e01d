"""Export leaves the model untouched, checks the file, and never leaves half of one."""

import copy
import dataclasses
import types

import onnx_ir
import pytest
import torch
from torch import nn

import qatsync
from qatsync.exporters.onnx import saving, weights
from tests import models
from tests.export.helpers import Net, assert_lockstep, assert_same, calibrated

X = torch.linspace(-1, 1, 12).view(3, 4)
IMAGES = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def _linear():
    return calibrated(nn.Linear(4, 2), X)


def test_training_goes_on_as_if_there_had_been_no_export(ship, path):
    model = calibrated(nn.Sequential(models.Residual(), nn.Dropout()), IMAGES, "w4a8").train()
    model(3 * IMAGES).sum().backward()  # observations and gradients are pending
    twin, random_state = copy.deepcopy(model), torch.get_rng_state()
    with torch.autocast("cpu"), torch.inference_mode():
        ship(qatsync.DataParallel(model, ["cpu", "cpu"]), IMAGES)
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_lockstep(path, copy.deepcopy(model).eval(), IMAGES)
    for each in (model, twin):
        torch.manual_seed(1)
        models.step(each, IMAGES)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float64, marks=pytest.mark.slow)]
)
def test_the_file_is_float32_whatever_the_model_is(dtype, ship, path):
    model = calibrated(models.Residual(), IMAGES).to(dtype, memory_format=torch.channels_last)
    ship(torch.compile(model, backend="eager"), IMAGES.to(dtype))
    assert model.conv.weight.dtype == dtype
    assert_lockstep(path, model.float(), IMAGES)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["mobilenet_v2", "lstm"])
def test_a_model_on_the_gpu(name, ship, path):
    example = models.KINDS[name].example()
    on_gpu = tuple(x.cuda() for x in example)
    model = calibrated(models.KINDS[name].build().cuda(), on_gpu)
    assert ship(model, on_gpu)(*on_gpu).is_cuda
    assert all(parameter.is_cuda for parameter in model.parameters())
    assert_lockstep(path, model.cpu(), example)


def test_checkpointed_layers(ship, path):
    def forward(net, x):
        return torch.utils.checkpoint.checkpoint(net.inner, x, use_reentrant=False)

    model = calibrated(Net(forward, inner=models.Residual()), IMAGES)
    ship(model, IMAGES)
    assert_lockstep(path, model, IMAGES)


def test_a_file_that_disagrees_gets_a_warning(ship, monkeypatch):
    right = weights.of_marker

    def a_tenth_too_large(*args):
        weight, bias = right(*args)
        return dataclasses.replace(weight, scale=weight.scale * 1.1), bias

    monkeypatch.setattr(weights, "of_marker", a_tenth_too_large)
    ship(_linear(), X, warns=["on the example, the file disagrees with the model: output"])


def test_provisional_ranges_get_a_warning(ship):
    ship(qatsync.prepare(nn.Linear(4, 2), X), X, warns=["neither calibrated nor trained"])


def test_sites_that_a_frozen_state_dict_lacked_get_a_warning_until_calibrated(ship):
    x = torch.randn(4, 3, 6, 6)
    source = qatsync.prepare(models.Residual(), x, target="tensorrt")
    with qatsync.calibrate(source):
        source(x)
    qatsync.freeze(source)
    model = qatsync.prepare(models.Residual(), x / 100)
    with pytest.warns(UserWarning, match="qatsync") as caught:
        model.load_state_dict(source.state_dict(), strict=False)
    assert any("no ranges for 3 of 5 sites" in str(each.message) for each in caught)
    ship(model, x, warns=["were neither calibrated nor trained"])
    with qatsync.calibrate(model):
        model(x)
    ship(model, x)


@pytest.mark.parametrize("error", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_keeps_the_old_file(error, path, monkeypatch):
    def half_a_save(model, draft, **_):
        draft.write_bytes(b"half")
        raise error

    path.write_bytes(b"old")
    monkeypatch.setattr(onnx_ir, "save", half_a_save)
    with pytest.raises(type(error)):
        qatsync.export(_linear(), X, path)
    assert [each.read_bytes() for each in path.parent.iterdir()] == [b"old"]


def test_weights_go_beside_a_file_that_would_be_too_large(ship, path, monkeypatch):
    monkeypatch.setattr(saving, "LARGEST_FILE", 1000)
    x = torch.randn(3, 256)
    for _ in range(2):  # the second replaces both files
        model = calibrated(nn.Linear(256, 128), x)
        assert_same(ship(model, x), model, x)
    sizes = {each.name: each.stat().st_size for each in path.parent.iterdir()}
    assert sizes.keys() == {"model.onnx", "model.onnx.data"}
    assert sizes["model.onnx"] < 256 * 128 <= sizes["model.onnx.data"]


@pytest.mark.slow
def test_a_model_over_2_gb(ship, path):
    # Untouched zeros take no memory.
    tables = [nn.Embedding.from_pretrained(torch.empty(2**17, 512)) for _ in range(9)]
    tokens = torch.tensor([0, 5, 2**17 - 1])
    for table in tables:
        table.weight[tokens] = torch.randn(3, 512)
    layers = {"tables": nn.ModuleList(tables), "head": nn.Linear(512, 4)}
    model = Net(lambda net, x: net.head(sum(table(x) for table in net.tables)), **layers)
    assert_same(ship(calibrated(model, tokens), tokens), model, tokens.flip(0))
    data = path.with_name("model.onnx.data")
    assert data.stat().st_size > 2**31
    data.unlink()


def test_bad_input_names_its_cause(path):
    with pytest.raises(ValueError, match="not a prepared model"):
        qatsync.export(nn.Linear(4, 2), X, path)
    with pytest.raises(ValueError, match="does not run on the example"):
        qatsync.export(_linear(), X.T, path)
    with pytest.raises(ValueError, match="holds no tensor"):
        qatsync.export(_linear(), 3, path)
    with pytest.raises(TypeError, match="whose data would be fixed in the file"):
        qatsync.export(_linear(), (X, types.SimpleNamespace(mask=X)), path)
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        qatsync.export(_linear(), X, path / "model.onnx")
    with pytest.raises(IsADirectoryError, match="is a folder"):
        qatsync.export(_linear(), X, path.parent)
    diverged = _linear()
    diverged.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="weight holds NaN"):
        qatsync.export(diverged, X, path)
    assert not list(path.parent.iterdir())


def test_a_model_that_amplifies_ties_is_told_to_score_its_file(tmp_path):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(16)))
    for layer, _ in model:
        layer.weight.data *= 8
    qatsync.prepare(model.eval(), x := torch.randn(256, 256))
    with qatsync.calibrate(model):
        model(x)
    with pytest.warns(UserWarning, match=r"amplifies rounding.* is \d+% from the model's"):
        qatsync.export(model, x, tmp_path / "model.onnx", dynamic_axes={})
