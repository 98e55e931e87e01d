"""Control flow on data or on sizes is kept, or refused by line. It is never traced away."""

import pytest
import torch
from torch import nn

import qatsync
from qatsync.exporters.onnx import branches
from tests import models
from tests.export.helpers import Net, assert_same, calibrated, kernels

X = torch.linspace(0.1, 1, 12).view(3, 4)


def _net(forward, *more):
    layers = {name: nn.Linear(4, 4) for name in "abc"}
    return calibrated(Net(forward, **layers), X, more_examples=more)


def test_nested_branches_compute_what_they_share_once(ship, path):
    def forward(net, x):
        y = net.a(x)
        if x.sum() < 0:
            return y[:, :2]
        return net.b(y) if x.max() > 0.5 else net.c(y) + 1

    model = _net(forward, -X, X / 4)
    file = ship(model, X)
    for x in (X, -X, X[:2] / 4):
        assert_same(file, model, x)
    assert kernels(path)["If"] == 2


def test_a_layer_before_the_condition_is_not_repeated(ship, path):
    def forward(net, x):
        y = net.a(x)
        return net.b(y) if (y * 0 + x).sum() > 0 else net.c(y)

    model = _net(forward, -X)
    file = ship(model, X)
    assert_same(file, model, X)
    assert_same(file, model, -X)
    assert kernels(path)["QGemm"] == 3


def test_a_branch_that_no_example_took_is_kept(ship):
    x = torch.randn(4, 2, 8) + 2
    model = calibrated(models.Dynamic(), x)
    file = ship(model, x, warns=["negative:linear.in saw no data"])
    assert_same(file, model, -x)


def test_a_float_input_on_a_branch_that_no_example_took_is_reported(ship):
    def forward(net, x):
        y = net.a(x).relu()
        return net.b(y if x.sum() > 0 else y.cos())

    ship(_net(forward), X, warns=["b:linear gets its input in float, from a 'cos'"])


def test_the_parts_before_what_is_refused_can_be_exported(ship, path):
    model = _net(lambda net, x: _numpy(net, net.b(x)))
    with pytest.raises(ValueError, match="numpy"):
        qatsync.export(model, X, path)
    parts = Net(lambda net, x: net.model.b(x), model=model)
    assert_same(ship(parts, X), parts, X)
    assert kernels(path)["QGemm"] == 1


def test_an_op_without_an_onnx_form_is_refused_with_advice(path):
    with pytest.raises(ValueError, match=r"digamma.*plain torch ops in its place"):
        qatsync.export(_net(lambda net, x: net.a(x).digamma()), X, path)


def test_checks_and_flags_make_no_branches(ship, path):
    def forward(net, x):
        if x.isnan().any():
            raise ValueError("NaN")
        for _ in range(6):
            x = x + 1 if net.a.bias.abs().sum() > 0 else x - 1
        return net.a(x)

    model = _net(forward)
    assert_same(ship(model, X), model, X)
    assert "If" not in kernels(path)


def test_torch_cond(ship):
    def forward(net, x):
        return net.b(torch.cond(x.sum() > 0, torch.sin, torch.cos, (net.a(x),)))

    model = _net(forward, -X)
    file = ship(model, X)
    assert_same(file, model, X)
    assert_same(file, model, -X)


def _item(net, x):
    return net.a(x) if x.sum().item() > 0 else net.b(x)


def _index(net, x):
    return [net.a, net.b, net.c][int(x.sum() > 0)](x)


def _structure(net, x):
    return net.a(x) if x.sum() > 0 else (net.b(x), x)


def _numpy(net, x):
    return net.a(torch.from_numpy(x.numpy().cumsum(0)))


@pytest.mark.parametrize("forward", [_item, _index, _structure, _numpy])
def test_what_cannot_be_kept_is_refused_by_line(forward, path, capfd):
    line = forward.__code__.co_firstlineno + 1
    with pytest.raises(ValueError, match=rf"test_control_flow.py:{line} \(`return "):
        qatsync.export(_net(forward), X, path)
    assert not list(path.parent.iterdir())
    assert capfd.readouterr() == ("", "")


def test_a_loop_on_data_is_refused_by_line(path, monkeypatch):
    def forward(net, x):
        while x.abs().max() > 0.3:
            x = x / 2
        return net.a(x)

    monkeypatch.setattr(branches, "MOST_PATHS", 2)
    with pytest.raises(ValueError, match=r"`while x.abs\(\).max\(\) > 0.3:`"):
        qatsync.export(_net(forward), X, path)


def _threshold(net, x):
    return net.a(x) * (2 if x.shape[0] > 20 else 1)


def _parity(net, x):
    return net.a(x) * (2 if x.shape[0] % 2 else 1)


def _exact(net, x):
    return net.a(x) * (2 if x.shape[0] == 8 else 1)


def _multiple(net, x):
    return net.a(x) * (1 if x.shape[0] % 16 else 2)


def _elements(net, x):
    return net.a(x) * (2 if x.numel() == 48 else 1)


@pytest.mark.parametrize(
    ("forward", "size"),
    [(_threshold, 21), (_parity, 4), (_exact, 8), (_multiple, 16), (_elements, 12)],
)
def test_a_branch_on_a_size_fixes_that_size(forward, size, ship):
    model = _net(forward)
    file = ship(model, X, warns=[f"axis 0 of input_0 has size {size}, the file disagrees"])
    assert_same(file, model, X)
    with pytest.raises(ValueError, match=r"must have shape \[3, 4\]"):
        file(torch.ones(size, 4))


IMAGE_AXES = {"input_0": [0, 2, 3]}


@pytest.mark.parametrize("size", [(8, 8), (6, 8)])
@pytest.mark.parametrize(
    "condition",
    [
        lambda h, w: h > w,
        lambda h, w: h != w,
        lambda h, w: h * w > 256 * 256,
        lambda h, w: h > 64 and w > 64,
    ],
    ids=["taller", "unequal", "area", "both"],
)
def test_a_branch_on_two_sizes_is_found(condition, size, path):
    def forward(net, x):
        return net.a(x) * (2 if condition(*x.shape[2:]) else 1)

    x = torch.randn(2, 1, *size)
    model = calibrated(Net(forward, a=nn.Conv2d(1, 2, 1)), x)
    with pytest.raises(ValueError, match=r"axis [23] of input_0 has size \d+, the file disagrees"):
        qatsync.export(model, x, path, dynamic_axes=IMAGE_AXES)


def test_a_large_size_is_tried_on_a_small_batch(path):
    shapes = []

    def forward(net, x):
        shapes.extend([x.shape] * isinstance(x.shape[0], int))
        return net.a(x) * (2 if x.shape[2] > 1024 and x.shape[3] > 1024 else 1)

    x = torch.randn(32, 1, 32, 32)
    model = calibrated(Net(forward, a=nn.Conv2d(1, 1, 1, 8)), x)
    with pytest.raises(ValueError, match="has size 1025, the file disagrees"):
        qatsync.export(model, x, path, dynamic_axes=IMAGE_AXES)
    assert max(shapes, key=torch.Size.numel) == (2, 1, 1025, 1025)


def test_sizes_that_only_the_model_takes_get_one_warning_with_the_cure(path):
    def forward(net, x):
        y = nn.functional.interpolate(net.a(x), scale_factor=2)
        if y.shape != x.shape:
            y = nn.functional.interpolate(y, x.shape[2:])
        return x + y

    x = torch.randn(2, 1, 8, 8)
    model = calibrated(Net(forward, a=nn.Conv2d(1, 1, 2, 2)), x)
    with pytest.warns(UserWarning, match="probably has an `if` on a shape") as caught:
        qatsync.export(model, x, path, dynamic_axes=IMAGE_AXES)
    assert len([w for w in caught if "qatsync" in str(w.message)]) <= 2  # one for each axis


def test_a_branch_on_a_size_that_must_be_dynamic_is_refused(path):
    with pytest.raises(ValueError, match="has size 21, the file disagrees"):
        qatsync.export(_net(_threshold), X, path, dynamic_axes={"input_0": [0]})


@pytest.mark.parametrize("rows", [1, 3])
def test_a_size_that_python_fixes(rows, ship, path):
    model = _net(lambda net, x: net.a(x).view(len(x), 2, 2))
    assert_same(ship(model, X[:rows], warns=["only the example's shapes"]), model, X[:rows])
    with pytest.raises(ValueError, match="axis 0 of input_0 cannot be dynamic"):
        qatsync.export(model, X[:rows], path, dynamic_axes={"input_0": [0]})
