"""Each kind of fault is found, in the right module, with the wrappers that it breaks."""

import pytest
import torch
from torch import nn

import qatsync
from tests.parallel.data_parallel.helpers import Net

TORCH_DP, DDP, OURS = ALL = ("nn.DataParallel", "DDP", "qatsync.DataParallel")


def found(model, example, **options):
    result = qatsync.check(model, example, **options)
    assert result.ok == (not any(finding.breaks for finding in result.findings))
    return [(finding.kind, finding.module, finding.breaks) for finding in result.findings]


def nested(inner):
    """A model with ``inner`` at "1.0"."""
    return nn.Sequential(nn.Linear(6, 6), nn.Sequential(inner), nn.Dropout(0.5), nn.Tanh())


def through_lstm(swap):
    def forward(self, x):
        return swap(self.lstm(swap(x))[0])

    return Net(forward, lstm=nn.LSTM(6, 6))


LEAKS = {
    "reshape": lambda: through_lstm(lambda x: x.reshape(x.shape[1], x.shape[0], -1)),
    "softmax": lambda: nn.Softmax(0),
    "batch_first": lambda: nn.TransformerEncoderLayer(6, 2, 8),
    "mean": lambda: Net(lambda self, x: x - x.mean()),
    "position": lambda: Net(lambda self, x: x + torch.arange(len(x)).view(-1, 1, 1)),
    "faint": lambda: Net(lambda self, x: x + 0.01 * x.roll(1, 0)),
}


@pytest.mark.parametrize(("rows", "workers"), [(4, 2), (5, 3), (1, 2), (2, 2)])
@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_traced_to_its_module(name, rows, workers):
    findings = found(nested(LEAKS[name]()), torch.randn(rows, 3, 6), workers=workers)
    where = "1.0.self_attn" if name == "batch_first" else "1.0"
    assert findings == [("sample-leak", where, ALL)]


def test_permute_is_no_leak():
    assert found(nested(through_lstm(lambda x: x.permute(1, 0, 2))), torch.randn(4, 3, 6)) == []


def test_a_leak_is_found_behind_batch_norm_and_with_an_example_of_zeros():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Softmax(0))
    assert found(model, torch.zeros(4, 3)) == [
        ("sample-leak", "1", ALL),
        ("unsynced-batch-norm", "0", ()),
    ]


def test_equal_rows_that_cannot_be_varied_are_reported():
    assert found(nn.Embedding(3, 2), torch.zeros(4, 5).long()) == [("not-checked", "", ())]


def test_an_output_that_stays_random_is_reported():
    model = Net(lambda self, x: x + torch.randint_like(x, 100))
    assert found(model, torch.randn(4, 5)) == [("not-checked", "", ())]


def test_pairs_of_samples():
    assert found(Net(lambda self, x: x @ x.t()), torch.randn(4, 3)) == [("sample-leak", "", ALL)]


@pytest.mark.parametrize("steps", [2, 4, 5])
def test_an_output_with_its_batch_on_another_axis(steps):
    model = Net(lambda self, x: {"sequence": x.transpose(0, 1), "last": x[:, -1]})
    (finding,) = qatsync.check(model, torch.randn(4, steps, 3)).findings
    assert (finding.kind, finding.breaks) == ("batch-axis", (TORCH_DP,))
    assert "output.sequence" in finding.message
    assert "axis 1" in finding.message


def test_dim_says_where_the_batch_is():
    model, x = nn.LSTM(3, 4), torch.randn(5, 4, 3)
    assert found(model, x, dim=1) == found(nn.DataParallel(model, dim=1), x, dim=1) == []
    assert found(qatsync.DataParallel(model, ["cpu"], dim=1), x) == []
    assert found(model, x)[0] == ("sample-leak", "", ALL)


def test_a_fixed_batch_size():
    model = nested(Net(lambda self, x: x.view(4, 6)))
    assert found(model, torch.randn(4, 6)) == [("split-fails", "1.0", ALL)]


def assign(name, value):
    return lambda self, x: setattr(self, name, value(self, x)) or x


WRITES = {
    "cost": (assign("cost", lambda s, x: x.sum(1)), "attribute-written", (TORCH_DP,)),
    "log": (lambda s, x: s.log.append(x.mean()) or x, "attribute-written", (TORCH_DP,)),
    "calls": (assign("calls", lambda s, x: s.calls + 1), "attribute-written", (TORCH_DP,)),
    "width": (assign("width", lambda s, x: x.shape[1]), "attribute-written", ()),
    "total": (lambda s, x: x + 0 * s.total.add_(x.sum().item()), "buffer-written", (TORCH_DP, DDP)),
    "steps": (lambda s, x: x + 0 * s.steps.add_(1), "buffer-written", ()),
    "ticks": (assign("ticks", lambda s, x: s.ticks + 1), "buffer-written", (TORCH_DP,)),
}


@pytest.mark.parametrize("name", WRITES)
def test_writes_in_forward(name):
    forward, kind, breaks = WRITES[name]
    buffers = {key: torch.tensor(0.0) for key in ("total", "steps", "ticks")}
    model = nested(Net(forward, buffers, log=[], calls=0))
    (finding,) = qatsync.check(model, torch.randn(4, 6)).findings
    assert (finding.kind, finding.module, finding.breaks) == (kind, "1.0", breaks)
    assert f" {name}" in finding.message


@pytest.mark.parametrize(
    ("kind", "value"), [("none-buffer", None), ("empty-buffer", torch.ones(0))]
)
def test_a_buffer_without_its_shape(kind, value):
    x, buffers = torch.randn(4, 6), {"table": value}
    filled = nested(Net(assign("table", lambda s, x: torch.ones(3)), buffers))
    assert found(filled, x)[0] == (kind, "1.0", (TORCH_DP,))
    assert found(nested(Net(lambda self, x: x, buffers)), x) == [(kind, "1.0", ())]


@pytest.mark.parametrize(("layer", "count"), [(nn.LazyLinear, 2), (nn.LazyBatchNorm1d, 4)])
def test_lazy_layers_are_found_and_stay_lazy(layer, count):
    model = nested(layer(6) if layer is nn.LazyLinear else layer()).eval()
    assert found(model, torch.randn(4, 6)) == [("lazy", "1.0", (TORCH_DP, DDP))] * count
    assert nn.parameter.is_lazy(model[1][0].weight)
    assert model(torch.randn(4, 6)).shape == (4, 6)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_a_buffer_on_another_device(device):
    model = nested(Net(lambda self, x: x * self.scale, {"scale": torch.ones(6, device=device)}))
    assert found(model, torch.randn(4, 6))[0] == ("wrong-device", "1.0", ALL)


@pytest.mark.filterwarnings("ignore")
def test_the_observers_of_torch_ao():
    from torch.ao import quantization as ao

    model = nn.Sequential(ao.QuantStub(), nn.Linear(6, 6))
    model.qconfig = ao.get_default_qat_qconfig("fbgemm")
    findings = found(ao.prepare_qat(model), torch.randn(4, 6))
    assert ("empty-buffer", "1.weight_fake_quant.activation_post_process", (TORCH_DP,)) in findings
    observer = "0.activation_post_process.activation_post_process"
    assert ("buffer-written", observer, ALL[:2]) in findings
    assert not any(OURS in breaks for _, _, breaks in findings)


def test_batch_norm_is_unsynced_until_it_is_converted_prepared_or_frozen():
    def make():
        return nested(nn.Sequential(nn.BatchNorm1d(6), nn.BatchNorm1d(6)))

    x = torch.randn(6, 6)
    assert found(make(), x) == [("unsynced-batch-norm", "1.0.0", ())]
    assert found(nn.SyncBatchNorm.convert_sync_batchnorm(make()), x) == []
    assert found(qatsync.prepare(make(), x), x) == []
    assert found(make().eval(), x) == []


def test_batch_norm_with_too_few_rows_for_each_worker():
    assert found(nested(nn.BatchNorm1d(6)), torch.randn(2, 6)) == [
        ("unsynced-batch-norm", "1.0", ())
    ]


def test_unused_parameters():
    model, x = nested(Net(lambda self, x: x, spare=nn.Linear(2, 2))), torch.randn(4, 6)
    assert found(model, x) == [("unused-parameter", "1.0.spare", (DDP,))]
    with torch.no_grad():
        assert found(model, x) == [("unused-parameter", "1.0.spare", (DDP,))]
    model[1].requires_grad_(False)
    assert found(model, x) == []


def only_a_loss(inner):
    return Net(lambda self, x: self.inner(x).square().mean(), inner=inner)


def test_a_leak_behind_a_lone_loss_is_found():
    x = torch.randn(4, 3, 6)
    assert found(only_a_loss(nested(LEAKS["softmax"]())), x) == [("sample-leak", "inner.1.0", ALL)]
    assert found(only_a_loss(nested(nn.ReLU())), x) == [("not-checked", "", ())]


def test_a_leak_in_a_numpy_output_is_found():
    model = Net(lambda self, x: x.softmax(0).numpy())
    assert found(model, torch.randn(4, 3)) == [("sample-leak", "", ALL)]


def test_an_output_of_nans_is_not_called_sound():
    model = Net(lambda self, x: x.softmax(0) * torch.nan)
    assert found(model, torch.randn(4, 3)) == [("not-checked", "", ())]


@pytest.mark.parametrize("rows", [4, 5])
def test_an_output_flattened_from_time_major_is_no_leak(rows):
    model = Net(lambda self, x: x.transpose(0, 1).flatten(0, 1))
    assert found(model, torch.randn(rows, 3, 6)) == [("batch-axis", "", (TORCH_DP,))]
