"""Names, axes and structures, and what ``load`` does with a call that does not fit."""

import dataclasses
import json
import sys
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import qatsync
from qatsync._torch_private import tree_leaves, tree_map
from tests import models
from tests.export.helpers import Net, assert_lockstep, assert_same, calibrated, call


@dataclasses.dataclass
class Extra:
    shift: torch.Tensor
    gain: float


class Best(NamedTuple):
    value: torch.Tensor
    place: torch.Tensor


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, pair, extra, *, keep, unused=None):
        y = (self.layer(pair[0]) + pair[1]) * extra.gain + extra.shift
        best = Best(*y.max(1))
        return {"y": y * keep, "best": best, "again": [y, y, keep], "rows": y.shape[0], "no": None}


def _arguments(rows, gain=2.0):
    return {
        "keep": torch.rand(rows, 1) > 0.3,
        "pair": (torch.randn(rows, 4), torch.randn(rows, 4)),
        "extra": Extra(torch.randn(1, 4), gain),
    }


@pytest.fixture(scope="module")
def structured(tmp_path_factory):
    torch.manual_seed(0)
    model = calibrated(Structured(), _arguments(8))
    path = qatsync.export(model, _arguments(3), tmp_path_factory.mktemp("file") / "model.onnx")
    return model, qatsync.load(path), path


def test_structures_come_back_as_the_model_returns_them(structured):
    model, file, _ = structured
    arguments = _arguments(5)
    assert_same(file, model, arguments)
    output = file(arguments["pair"], arguments["extra"], keep=arguments["keep"])
    assert (output["rows"], output["no"]) == (5, None)
    assert torch.equal(output["best"].place, call(model, arguments)["best"].place)


def test_default_names_follow_forward(structured):
    session = structured[1].session
    assert [x.name for x in session.get_inputs()] == ["pair.0", "pair.1", "extra.shift", "keep"]
    names = ["y", "best.value", "best.place", "again.0", "again.1", "again.2", "rows"]
    assert [y.name for y in session.get_outputs()] == names


def test_the_file_is_valid_and_holds_no_paths(structured):
    onnx.checker.check_model(structured[2], full_check=True)
    assert b".py" not in structured[2].read_bytes()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"extra": Extra(torch.ones(1, 4), 3.0)}, ValueError, "exported with extra.gain=2.0"),
        ({"unused": torch.ones(3)}, TypeError, "no input 'unused'"),
        ({"keep": None}, TypeError, "also needs keep"),
        ({"keep": torch.ones(3, 1)}, TypeError, "keep must be torch.bool, not torch.float32"),
        ({"pair": (torch.ones(3, 5),) * 2}, ValueError, "pair.0 must have shape"),
        ({"pair": (torch.ones(3, 4).byte(),) * 2}, TypeError, "pair.0 must be torch.float32"),
    ],
)
def test_a_call_that_does_not_fit(structured, change, error, message):
    with pytest.raises(error, match=message):
        structured[1](**{**_arguments(3), **change})


def test_load_takes_arrays_and_other_float_types(structured):
    file, arguments = structured[1], _arguments(3)
    a, b = arguments["pair"]
    other = {**arguments, "pair": (np.asarray(a), b.double().requires_grad_())}
    assert torch.equal(file(**other)["y"], file(**arguments)["y"])


def test_load_refuses_what_it_cannot_read(structured, path):
    with pytest.raises(FileNotFoundError, match="no file at"):
        qatsync.load(path)
    path.write_bytes(structured[2].read_bytes()[:500])
    with pytest.raises(ValueError, match="cannot load"):
        qatsync.load(path)
    proto = onnx.load(structured[2])
    proto.metadata_props[0].value = json.dumps({"version": 2})
    onnx.save(proto, path)
    with pytest.raises(ValueError, match="upgrade qatsync"):
        qatsync.load(path)


def test_load_runs_a_file_from_elsewhere(path):
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[n] a) => (float[n] b) {b = Neg(a)}'
    onnx.save(onnx.parser.parse_model(text), path)
    assert qatsync.load(path)(torch.ones(2)).tolist() == [-1, -1]


def test_chosen_names_and_axes(ship, path):
    x = torch.randn(1, 3, 8, 8)
    model = calibrated(models.Residual(), x)
    axes = {"image": {0: "n", 2: "height", -1: "width"}}
    file = ship(model, x, input_names=["image"], output_names=["conv2d"], dynamic_axes=axes)
    (given,), (returned,) = file.session.get_inputs(), file.session.get_outputs()
    assert (given.name, given.shape) == ("image", ["n", 3, "height", "width"])
    assert (returned.name, returned.shape) == ("conv2d", ["n", 4])
    other = torch.randn(2, 3, 5, 11)
    assert_lockstep(path, model, other)
    assert torch.equal(file(image=other), file(x=other))


def test_one_tensor_passed_twice(ship):
    x = torch.randn(5, 2, 8)
    model = calibrated(Net(lambda net, a, b: net.layer(a) - b, layer=nn.Linear(8, 8)), (x, x))
    assert_same(ship(model, (x, x)), model, (x, -x))
    attention = calibrated(nn.MultiheadAttention(8, 2), (x, x, x))
    file = ship(attention, (x, x, x))
    assert_same(file, attention, (x, x, x))
    with pytest.raises(ValueError, match="key and query being the same"):
        file(x, -x, -x)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"input_names": ["a", "b"]}, ValueError, "input_names needs 1 different names"),
        ({"output_names": "y"}, TypeError, "must be a list of names"),
        ({"input_names": ["a"], "output_names": ["a"]}, ValueError, "both an input and an output"),
        ({"dynamic_axes": {"x": [0]}}, ValueError, "the inputs are input"),
        ({"dynamic_axes": {"input": [2]}}, ValueError, "has 2 axes, so no axis 2"),
        ({"dynamic_axes": {"input": 0}}, TypeError, "must be a list or a dict"),
        ({"dynamic_axes": [0]}, TypeError, "must be a dict"),
        ({"dynamic_axes": {"input": [1]}}, ValueError, "axis 1 of input cannot be dynamic"),
    ],
)
def test_bad_options(options, error, message, path):
    x = torch.randn(3, 4)
    with pytest.raises(error, match=message):
        qatsync.export(calibrated(nn.Linear(4, 2), x), x, path, **options)
    assert not list(path.parent.iterdir())


def test_a_record_is_a_container_to_torch(ship):
    x = torch.randn(3, 4)
    model = Net(lambda net, x: OrderedDict(out=net.a(x), aux=x + 1), a=nn.Linear(4, 2))
    output = ship(calibrated(model, x), x)(x)
    assert [leaf.shape for leaf in tree_leaves(output)] == [(3, 2), (3, 4)]
    assert torch.equal(tree_map(torch.neg, output).aux, -output.aux)


def test_slips_in_calling_are_named(ship, path):
    x = torch.randn(2, 4)
    model = calibrated(nn.Sequential(nn.Linear(4, 4)), x)
    with pytest.raises(TypeError, match="this path is a Tensor"):
        qatsync.export(model, path, x)
    with pytest.raises(TypeError, match=r"Pass a dict of them with \*\*"):
        ship(model, x)({"input": x})


class Streaming(nn.Module):
    def __init__(self, reads):
        super().__init__()
        self.conv, self.reads = nn.Conv1d(2, 4, 3), reads
        self.register_buffer("tail", torch.zeros(1, 2, 2))

    def forward(self, x):
        x = torch.cat([self.tail if self.reads else x[..., :2], x], -1)
        self.tail.copy_(x[..., -2:])
        return self.conv(x)


@pytest.mark.parametrize("reads", [True, False])
def test_state_that_is_carried_between_calls_is_reported(reads, ship):
    x = torch.randn(1, 2, 16)
    model = calibrated(Streaming(reads), x)
    ship(model, x, dynamic_axes={}, warns=["depends on its earlier calls"] * reads)


def test_a_size_at_which_the_model_gives_nan_fixes_no_axis(ship):
    x = torch.randn(3, 2, 16)
    model = Net(lambda net, x: net.a(x / x.std(-1, keepdim=True)), a=nn.Conv1d(2, 4, 1))
    assert_same(ship(calibrated(model, x), x), model, torch.randn(3, 2, 40))


class Options(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x, mode, heat=1.0, gain=2.0, flip=None, cache=None, floor=0, **more):
        y = self.layer(x) * gain / heat + more.get("shift", 0) + floor
        return -y if flip else y


def test_an_argument_may_be_left_out_only_if_that_means_the_exported_value(ship):
    x = torch.randn(3, 4)
    needed = {"heat": 2.0, "flip": True, "shift": 1.0}
    example = {"x": x, "mode": "a", "gain": 2.0, "cache": False, **needed}
    model = calibrated(Options(), example)
    file = ship(model, example, dynamic_axes={})
    assert_same(file, model, example)
    assert torch.equal(file(x, floor=0, **needed), file(**example))
    for name, value in needed.items():
        with pytest.raises(TypeError, match=f"exported with {name}={value}, which the model"):
            file(x, **{key: each for key, each in needed.items() if key != name})
    with pytest.raises(ValueError, match="exported with floor=0"):
        file(x, floor=None, **needed)


@pytest.mark.parametrize("closed", [False, True])
def test_the_check_makes_up_offsets_that_are_in_order(closed, ship):
    bag = nn.EmbeddingBag(20, 4, include_last_offset=closed)
    model = Net(lambda net, *bags: net.top(net.bag(*bags)), bag=bag, top=nn.Linear(4, 1))
    example = torch.randint(20, (9,)), torch.tensor([0, 2, 3, 7, 9][: 4 + closed])
    other = torch.randint(20, (12,)), torch.tensor([0, 1, 5, 6, 9, 12][: 5 + closed])
    assert_same(ship(calibrated(model, example), example), model, other, tolerance=0.02)


def test_the_check_keeps_a_mask_as_long_as_the_cached_and_the_new_tokens(ship):
    def forward(net, new, cached, mask):
        both = torch.cat([cached, net.a(new)], 1)
        if mask.shape[1] != both.shape[1]:  # as transformers does, it takes a mask of any length
            mask = nn.functional.pad(mask, (0, both.shape[1] - mask.shape[1]))
        return both * mask[..., None]

    def inputs(new, cached):
        return torch.randn(1, new, 4), torch.randn(1, cached, 4), torch.ones(1, new + cached).long()

    model = calibrated(Net(forward, a=nn.Linear(4, 4)), inputs(3, 5))
    file = ship(model, inputs(3, 5), dynamic_axes={f"input_{n}": [1] for n in range(3)})
    assert_same(file, model, inputs(1, 9))


def test_the_check_makes_up_no_ties(ship):
    x = torch.randn(3, 4)
    model = Net(lambda net, x: (net.a(x), x[:, 0].argsort(descending=True)), a=nn.Linear(4, 2))
    assert_same(ship(calibrated(model, x), x), model, torch.randn(40, 4))


@pytest.mark.parametrize(
    "provider", ["TensorrtExecutionProvider", ("TensorrtExecutionProvider", {})]
)
def test_tensorrt_itself_gets_the_q_and_dq_nodes(provider, ship, path):
    x = torch.randn(3, 4)
    emulated = ship(calibrated(nn.Linear(4, 2), x, target="tensorrt"), x, dynamic_axes={})
    key = "session.disable_quant_qdq"
    assert emulated.session.get_session_options().get_session_config_entry(key) == "1"
    with pytest.warns(UserWarning, match="TensorRT did not start|not in available") as caught:
        options = qatsync.load(path, providers=[provider]).session.get_session_options()
    assert any("'export-gpu' extra" in str(each.message) for each in caught)
    with pytest.raises(RuntimeError, match="does not have configuration"):
        options.get_session_config_entry(key)


def test_a_missing_runtime_names_the_extras(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[export\].*onnxruntime-gpu.*'export-gpu'"):
        qatsync.load(path)
