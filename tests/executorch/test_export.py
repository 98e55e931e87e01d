"""The .pte file, on ExecuTorch's own runtime."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import qatsync
from qatsync import Activations, Recipe, Weights
from qatsync.exporters.call import Call
from qatsync.exporters.executorch import passes
from qatsync.exporters.executorch.timing import kernels
from qatsync.exporters.executorch.writer import _rows_are_independent
from qatsync.exporters.portable import borrowed
from tests.executorch.helpers import assert_same_codes, calibrated
from tests.export.helpers import Net, call, with_live_statistics
from tests.export.test_own_model import _reads_the_weight
from tests.export.test_targets import _cnn


def test_a_cnn_stays_on_integers_from_end_to_end(ship, path):
    model, x = _cnn("executorch")
    file = ship(model, x)
    assert_same_codes(file, model, 1.5 * torch.randn_like(x))
    found = kernels(path, [x])
    layers = {each.layer: each.on_integers for each in found if each.layer}
    assert layers == {layer.name: True for layer in qatsync.summary(model).layers}
    assert not [each.name for each in found if "F32" in each.name or ".out" in each.name]

    for rows in (1, 11):
        assert_same_codes(file, model, torch.randn(rows, *x.shape[1:]))
    assert torch.equal(file(x.double().contiguous(memory_format=torch.channels_last)), file(x))
    with pytest.raises(ValueError, match=r"must have shape \[8, 3, 10, 10\], not \[8, 3, 9, 10\]"):
        file(x[:, :, 1:])
    with pytest.raises(TypeError, match=r"must be torch\.float32"):
        file(x.to(torch.uint8))
    assert torch.equal(qatsync.load(path.rename(path.with_suffix("")))(x), file(x))


def _awkward(net, x):
    a = net.twice(x).relu()
    b = net.twice(a * 5)  # one bias, on another grid
    left, right = b.chunk(2, 1)
    return {
        "joined": net.join(torch.cat([a, right, F.relu6(net.part(left))], 1)),
        "softmax": b.softmax(-1),
        "larger": F.interpolate(a, scale_factor=(2, 3)),
        "line": net.line(a.flatten(2)),
        "spread": net.spread(a),
        "rows": net.rows(F.pad(a, (1, 0))),
        "scaled": torch.addmm(x[0, 0], x[0, 1], net.matrix, alpha=0.5),
        "mixed": x - x.mean(0),
    }


def test_what_the_delegate_gets_wrong_if_left_to_itself(ship):
    model = Net(
        _awkward,
        twice=nn.Conv2d(4, 4, 3, padding=1),
        part=nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4)),
        join=nn.Conv2d(10, 4, 1),
        line=nn.Conv1d(4, 4, 3),
        spread=nn.ConvTranspose2d(4, 4, 2, groups=2),
        rows=nn.Linear(7, 6),
        matrix=nn.Parameter(torch.randn(6, 6)),
    )
    x = torch.randn(2, 4, 6, 6)
    with_live_statistics(model, x)
    model.join.weight.data[0] *= 1e-12  # its bias would overflow an int32
    model.join.weight.data[1] = 0
    calibrated(model, x, Recipe(overrides={"rows": "w4a8", "join": "w4a8"}))
    file = ship(model, x, warns=["runs spread:conv_transpose in float"])
    x = torch.randn_like(x)
    assert_same_codes(file, model, x)
    with pytest.raises(ValueError, match="must have shape"):  # parts would have other means
        file(x[:1])


def _without_kernels(net, x):
    y = net.conv(x)
    return {
        "cropped": F.pad(y, (-1, 2, 0, -1)),
        "largest": y.max(1, keepdim=True).values,
        "resized": F.interpolate(y, scale_factor=1.5, mode="bilinear"),
        "pooled": F.avg_pool2d(y[0], 2),
        "means": y.mean((2, 3)) + y.flatten(2).mean(-1),
        "mirrored": net.mirrored(F.interpolate(y, (6, 9)).flip(3)),
        "bounded": net.table((y[:, 0, 0] > 0).long()),
    }


@pytest.mark.long
def test_ops_that_xnnpack_or_the_portable_kernels_fail_on(ship, path):
    model = Net(
        _without_kernels,
        conv=nn.Conv2d(3, 4, 1),
        mirrored=nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
        table=nn.Embedding(3, 4, max_norm=0.5),
    )
    x = torch.randn(2, 3, 5, 7)
    assert_same_codes(ship(calibrated(model, x), x), model, torch.randn_like(x))
    assert "mean.out" not in [each.name for each in kernels(path, [x])]


@pytest.mark.long
@pytest.mark.parametrize("masked", [False, True])
def test_attention_stays_in_the_delegate_unless_a_row_may_be_masked(masked, ship, path):
    def forward(net, x):
        mask = x[..., :1] > 0 if masked else None
        return net.out(F.scaled_dot_product_attention(*net.qkv(x).chunk(3, -1), mask))

    model, x = Net(forward, qkv=nn.Linear(4, 12), out=nn.Linear(4, 4)), torch.randn(2, 2, 5, 4)
    assert_same_codes(ship(calibrated(model, x), x), model, x, share=0.8)
    names = {each.name for each in kernels(path, [x])}
    assert ("any.out" in names) == masked
    assert "mul.Scalar_out" not in names


@pytest.mark.long
def test_an_op_without_a_kernel_is_named(path):
    model, x = Net(lambda net, x: net.a(x).lgamma(), a=nn.Linear(4, 4)), torch.randn(2, 4)
    with pytest.raises(ValueError, match="no kernel for aten::lgamma"):
        qatsync.export(calibrated(model, x), x, path)


@pytest.mark.slow
def test_the_passes_that_are_skipped_would_change_nothing(path, monkeypatch):
    model, x = _cnn("executorch")
    quick = qatsync.export(model, x, path).read_bytes()
    monkeypatch.setattr(passes, "_has_work", lambda *args: True)
    assert qatsync.export(model, x, path).read_bytes() == quick


class _Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 16)

    def forward(self, tokens):
        return {"states": self.layer(self.table(tokens))}


@pytest.mark.slow
def test_a_dynamic_axis_ends_at_the_examples_size(ship):
    example = {"tokens": torch.randint(9, (7, 2))}
    model = calibrated(_Encoder(), example)
    file = ship(model, example, dynamic_axes={"tokens": [0]})
    for length in (1, 4, 7):
        assert_same_codes(file, model, {"tokens": torch.randint(9, (length, 2))}, share=0.5)
    with pytest.raises(ValueError, match=r"must have shape \[up to 7, 2\]"):
        file(tokens=torch.randint(9, (8, 2)))


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        ("w4a4", "static 8-bit"),
        ("int4-weight-only", "static 8-bit"),
        ("fp8", "static 8-bit"),
        (Recipe(activations=Activations(dynamic=True)), "static 8-bit"),
        (Recipe(first_and_last=Recipe(activations=Activations(16))), "static 8-bit"),
        (Recipe(Weights(4, "group")), "per channel or per tensor"),
        (Recipe(embeddings=Weights()), "embeddings"),
    ],
)
def test_prepare_refuses_what_xnnpack_cannot_run(recipe, reason):
    with pytest.raises(ValueError, match=f"'executorch' .*{reason}"):
        calibrated(nn.Linear(32, 4), torch.randn(2, 32), recipe)


def test_a_layer_without_a_kernel_is_listed_in_float():
    model = Net(lambda net, x: net.head(net.gru(x)[0]), gru=nn.GRU(4, 4), head=nn.Linear(4, 2))
    summary = qatsync.summary(calibrated(model, torch.randn(3, 2, 4)))
    assert summary.left_in_float == {"gru:gru": "XNNPACK has no integer kernel for it"}


def test_what_feeds_only_a_concatenation_shares_its_site():
    layers = {name: nn.Conv2d(4, 4, 1) for name in "ab"} | {"c": nn.Conv2d(8, 4, 1)}
    model = Net(lambda n, x: n.c(torch.cat([n.a(x).relu(), n.b(x)], 1)), **layers)
    calibrated(model, torch.randn(2, 4, 3, 3))
    assert list(qatsync.ranges(model)) == ["a:conv.in", ":cat.out", "c:conv.out"]


def test_a_refused_export_names_the_cause_and_writes_nothing(path):
    x = torch.randn(1, 4)
    model = calibrated(Net(lambda n, x: n.a(x) if x.sum() > 0 else n.a(-x), a=nn.Linear(4, 4)), x)
    with pytest.raises(ValueError, match=r"test_export\.py.*has one path"):
        qatsync.export(model, x, path)
    model = calibrated(nn.Linear(4, 4), x)
    with pytest.raises(ValueError, match="the example's size is the largest"):
        qatsync.export(model, x, path, dynamic_axes={"input": [0]})
    video = torch.randn(1, 2, 2, 2, 2)
    model = calibrated(nn.Sequential(nn.Conv3d(2, 2, 1), nn.Linear(2, 2)), video)
    with pytest.raises(ValueError, match="no kernel for a 3-D convolution"):
        qatsync.export(model, video, path)
    assert not list(path.parent.iterdir())
    path.write_bytes(bytes(100))
    with pytest.raises(ValueError, match=r"cannot load model\.pte"):
        qatsync.load(path)


@pytest.mark.slow
def test_benchmark():
    x = torch.randn(1, 8, 16, 16)
    layers = nn.Conv2d(8, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3)
    model = calibrated(nn.Sequential(*layers), x, Recipe(overrides={"0": None}))
    before = call(model, x)
    result = qatsync.benchmark(model, x, seconds=0.01)
    assert [(row.name, row.on_integers) for row in result.rows][-1] == ("3:conv", True)
    assert all(row.float_ms > 0 and row.quantized_ms > 0 for row in result.rows)
    assert any("F32" in row.kernel for row in (*result.rows, *result.rest))
    assert result.quantized_bytes < result.float_bytes / 2
    assert torch.equal(call(model, x), before)


def test_a_layer_that_escapes_its_quantizer_is_counted(ship):
    x = torch.randn(4, 8)
    model = calibrated(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), x)
    _reads_the_weight(model)
    counted = "has 1 of the 2 quantized weights that prepare planned, and runs 0:linear in float"
    ship(model, x, warns=["runs 2:linear in float, with the same values", counted])


@pytest.mark.parametrize("centres", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randint(20, (4, 6)),
        lambda: torch.arange(6)[None],
        lambda: torch.ones(1, 6).long(),
        lambda: torch.randn(1, 2**20, 2),
    ],
    ids=["tokens", "counting", "ones", "large"],
)
def test_a_mean_over_the_batch_is_seen_whatever_the_example(make, centres):
    def forward(net, x):
        features = (x if x.is_floating_point() else net.table(x)).mean(1)
        return net.head(features - features.mean(0) if centres else features)

    x, model = make(), Net(forward, table=nn.Embedding(20, 2), head=nn.Linear(2, 4))
    with borrowed(qatsync.prepare(model, x, target="executorch")) as portable:
        assert _rows_are_independent(Call(portable, x)) != centres


def test_a_cache_that_is_left_out_is_asked_for_by_name(ship):
    def forward(net, x, past=None):
        return torch.cat([past, net.keys(x)], 2)

    example = torch.randn(1, 2, 1, 4), torch.randn(1, 2, 3, 4)
    file = ship(calibrated(Net(forward, keys=nn.Linear(4, 4)), example), example)
    assert file.metadata.interface.cache
    with pytest.raises(TypeError, match="the file also needs"):
        file(example[0])
