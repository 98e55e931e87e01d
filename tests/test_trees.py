"""Every part of qatsync that takes a batch apart, on every kind of batch."""

import warnings
from collections.abc import Mapping, MutableMapping
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import qatsync
from qatsync import _trees as trees
from tests.containers import CONTAINERS, Derived, Mirrored, Slotted
from tests.model.helpers import Net, assert_same, calibrated

each_kind = pytest.mark.parametrize("kind", CONTAINERS)


def batch_of(kind, rows=6):
    batch = kind(x=torch.randn(rows, 4), y=torch.randn(rows, 4))
    return batch, (batch.x.clone(), batch.y.clone())


def mixer():
    return Net(lambda m, batch: m.a(batch.x) + batch.y, a=nn.Linear(4, 4)).eval()


@each_kind
def test_a_file_reads_the_batch_that_it_is_given(kind, tmp_path):
    (example, values), (other, _) = batch_of(kind), batch_of(kind, rows=3)
    model = calibrated(mixer(), example)
    qatsync.export(model, (example,), tmp_path / "model.onnx")
    assert_same((example.x, example.y), values)
    actual = qatsync.load(tmp_path / "model.onnx")(other)
    torch.testing.assert_close(actual, model(other), rtol=0, atol=0.05)


@each_kind
def test_data_parallel_splits_and_joins_a_batch(kind):
    model = Net(lambda m, batch: kind(x=m.a(batch.x), y=batch.y * 2), a=nn.Linear(4, 4))
    batch, values = batch_of(kind)
    output = qatsync.DataParallel(model, ["cpu", "cpu"])(batch)
    assert type(output) is kind
    torch.testing.assert_close((output.x, output.y), (model.a(values[0]), values[1] * 2))
    assert_same((batch.x, batch.y), values)


@each_kind
def test_prepare_leaves_the_example_as_it_was(kind):
    example, values = batch_of(kind)
    qatsync.prepare(Net(lambda m, batch: m.a(batch.x.div_(2)), a=nn.Linear(4, 4)), (example,))
    assert_same((example.x, example.y), values)


@each_kind
def test_calibration_tells_data_from_zeros(kind):
    model = Net(lambda m, batch, mask: m.a(batch.x + mask), a=nn.Linear(4, 4))
    batch, zeros = batch_of(kind)[0], torch.zeros(6, 4)
    calibrated(model, batch, zeros)
    with pytest.raises(RuntimeError, match="only zeros"), qatsync.calibrate(model):
        model(kind(x=zeros, y=zeros), zeros)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_calibration_takes_a_sparse_input(layout):
    warnings.filterwarnings("ignore", "Sparse")
    model = Net(lambda m, graph: m.a(graph.y @ graph.x), a=nn.Linear(2, 2))
    graph = Slotted(torch.tensor([[-1.0, 3.0]] * 2), torch.eye(2).to_sparse(layout=layout))
    assert qatsync.ranges(calibrated(model, graph)) == {"a:linear.in": (-1, 3)}


def test_a_compiled_model_calibrates_on_a_dataclass():
    torch.compiler.reset()
    batch, _ = batch_of(Slotted)
    model = calibrated(mixer(), batch)
    expected = qatsync.ranges(model)
    with qatsync.calibrate(model):
        model(batch_of(Slotted)[0])
    with qatsync.calibrate(model):
        torch.compile(model, backend="eager", fullgraph=True)(batch)
    assert qatsync.ranges(model) == expected


def test_prepare_takes_a_batch_that_refers_to_itself():
    batch, _ = batch_of(Derived)
    batch.rows = [Derived(row, batch) for row in batch.x]
    assert "a:linear.in" in qatsync.ranges(calibrated(mixer(), batch))


def with_a_mask(wrap):
    def build(**items):
        batch = Mirrored(**items)
        batch.mask = wrap(batch.x > 0)
        return batch

    return build


def hidden(kind):
    """Keeps the items where a copy does not find them."""

    def build(**items):
        methods = {
            "__getattr__": lambda _, name: getattr(SimpleNamespace(**items), name),
            "__getitem__": lambda _, key: items[key],
            "__setitem__": lambda _, key, value: items.update({key: value}),
            "__delitem__": lambda _, key: items.pop(key),
            "__iter__": lambda _: iter(items),
            "__len__": lambda _: len(items),
        }
        return type("Batch", (kind,), methods)()

    return build


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (with_a_mask(lambda mask: mask), "its attribute 'mask' holds tensors"),
        (with_a_mask(lambda mask: Slotted(mask, mask)), "its attribute 'mask' holds tensors"),
        (hidden(MutableMapping), "a copy shares 'x'"),
        (hidden(Mapping), "its item 'x' cannot be replaced"),
    ],
)
def test_a_batch_that_cannot_be_rebuilt_is_refused_and_kept(kind, reason, tmp_path):
    batch, values = batch_of(kind)
    model = calibrated(mixer(), batch)
    with pytest.raises(TypeError, match=reason):
        qatsync.DataParallel(model, ["cpu", "cpu"])(batch)
    with pytest.raises(TypeError, match=reason):
        qatsync.export(model, (batch,), tmp_path / "model.onnx")
    assert_same((batch.x, batch.y), values)


def looped(x):
    batch = {"x": x, "history": []}
    batch["history"].append(batch)
    return batch


@pytest.mark.parametrize("use", ["prepare", "calibrate", "export", "load", "split", "unsplit"])
def test_a_dict_that_contains_itself_is_refused_by_name(use, tmp_path):
    x, path = torch.randn(6, 4), tmp_path / "model.onnx"
    model = Net(lambda m, batch: m.a(batch["x"]), a=nn.Linear(4, 4)).eval()
    if use != "prepare":
        calibrated(model, {"x": x})

    def run(batch):
        if use == "prepare":
            qatsync.prepare(model, (batch,))
        elif use == "calibrate":
            with qatsync.calibrate(model):
                model(batch)
        elif use in ("export", "load"):
            qatsync.export(model, (batch if use == "export" else {"x": x},), path)
            qatsync.load(path)(batch)
        else:
            dims = (None,) if use == "unsplit" else None
            qatsync.DataParallel(model, ["cpu", "cpu"], in_dims=dims)(batch)

    with pytest.raises(ValueError, match=r"history\.0 refers back to a dict"):
        run(looped(x))


def test_an_output_that_contains_itself_is_refused_by_name():
    model = Net(lambda m, x: looped(m.a(x)), a=nn.Linear(4, 4))
    with pytest.raises(ValueError, match=r"the output\.history\.0 refers back to a dict"):
        qatsync.DataParallel(model, ["cpu", "cpu"])(torch.randn(6, 4))


def test_a_container_that_comes_twice_is_no_cycle():
    shared = [torch.ones(1)]
    assert [name for name, _ in trees.leaves({"a": shared, "b": shared})] == ["a.0", "b.0"]


def test_data_is_found_behind_a_cycle():
    node = SimpleNamespace(name="root")
    node.parent = node
    assert not trees.holds_data(node)
    node.tail = SimpleNamespace(values=[np.zeros(2)])
    assert trees.holds_data(node)
