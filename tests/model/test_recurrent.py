import copy

import pytest
import torch
from torch import nn

import qatsync
from qatsync.ops.recurrent import laid_out_like
from tests.models import KINDS, relative_error, step

pytestmark = pytest.mark.filterwarnings("error:qatsync")

LAYERS = {
    "lstm": lambda: nn.LSTM(6, 8, num_layers=2, bidirectional=True),
    "lstm with a projection": lambda: nn.LSTM(6, 8, proj_size=4),
    "gru without bias": lambda: nn.GRU(6, 8, num_layers=2, bias=False),
    "rnn": lambda: nn.RNN(6, 8, nonlinearity="relu"),
    "lstm cell": lambda: nn.LSTMCell(6, 8),
    "gru cell": lambda: nn.GRUCell(6, 8),
}


def with_rounded_weights(model):
    rounded = copy.deepcopy(model)
    for weight in (p.data for p in rounded.parameters() if p.dim() == 2):
        scale = weight.abs().amax(1, keepdim=True) / 64
        weight.copy_((weight / scale).round() * scale)
    return rounded


def gradients(model):
    return torch.cat([parameter.grad.flatten().cpu() for parameter in model.parameters()])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_weights_are_rounded(name):
    model, x = LAYERS[name](), torch.randn(5, 6)
    expected = with_rounded_weights(model)
    torch.testing.assert_close(qatsync.prepare(model, x)(x), expected(x))


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_packed_sequences_meet_rounded_weights(name):
    model, example = KINDS[name].build(), KINDS[name].example(4)
    expected = with_rounded_weights(model)
    qatsync.prepare(model, example, qatsync.Recipe(activations=None))
    torch.testing.assert_close(model(*example), expected(*example))


def test_the_flat_copy_has_the_layout_of_the_original():
    flat = torch.randn(30)
    originals = [flat[10:16].view(2, 3), flat[:6].view(3, 2), flat[16:20]]
    tensors = [(2 * w).requires_grad_() for w in originals]
    copies = laid_out_like(tensors, originals)
    torch.testing.assert_close(copies, tensors)
    assert [w.storage_offset() for w in copies] == [10, 0, 16]
    assert len({w.untyped_storage().data_ptr() for w in copies}) == 1
    assert copies[0].untyped_storage().nbytes() == flat.untyped_storage().nbytes()
    sum(w.square().sum() for w in copies).backward()
    torch.testing.assert_close([w.grad for w in tensors], [2 * w for w in tensors])


@pytest.mark.cuda
def test_cudnn_does_warn_of_scattered_weights():
    """Otherwise the tests below could not fail."""
    scattered = copy.deepcopy(nn.LSTM(6, 8).cuda())
    for parameter in scattered.parameters():
        parameter.data = parameter.data.clone()
    with pytest.warns(UserWarning, match="RNN module weights"):
        scattered(torch.randn(5, 2, 6, device="cuda"))


@pytest.mark.cuda
@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("precision", [None, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_weights_stay_flat_for_cudnn(name, precision):
    x, lengths = KINDS[name].example(4)
    model = KINDS[name].build()
    on_gpu = qatsync.prepare(copy.deepcopy(model).cuda(), (x.cuda(), lengths))
    step(qatsync.prepare(model, (x, lengths)), x, lengths)
    with torch.autocast("cuda", precision, enabled=precision is not None):
        output = on_gpu(x.cuda(), lengths)
    output.float().square().mean().backward()
    assert relative_error(gradients(on_gpu), gradients(model)) < 0.1
    assert len({p.untyped_storage().data_ptr() for p in on_gpu.rnn.parameters()}) == 1


@pytest.mark.cuda
@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("name", ["lstm", "lstm with a projection", "gru without bias"])
def test_cudnn_computes_with_the_rounded_weights(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, x = LAYERS[name](), torch.randn(5, 2, 6, device="cuda")
    in_float, expected = copy.deepcopy(model).cuda(), with_rounded_weights(model).cuda()
    output = qatsync.prepare(model, x.cpu()).cuda()(x)[0]
    assert relative_error(output, expected(x)[0]) < relative_error(output, in_float(x)[0]) / 3


@pytest.mark.parametrize("reached", [True, False])
@pytest.mark.parametrize(
    ("make", "label"),
    [
        (lambda: nn.LSTM(32, 20, 2), "int4 per channel"),
        (lambda: nn.LSTM(32, 64, proj_size=16), "int4 per channel"),
        (lambda: nn.GRUCell(32, 20), "int4 per channel"),
        (lambda: nn.GRU(32, 64, 2), "int4 per group of 32"),
    ],
)
def test_groups_are_used_only_if_they_divide_every_weight(make, label, reached):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.layer = nn.Linear(32, 32), make()

        def forward(self, x, recurs):
            return self.layer(self.first(x))[0] if recurs else self.first(x)

    x = torch.randn(3, 32)
    model, plain = qatsync.prepare(Model(), (x, reached), "int4-weight-only"), Model()
    weights = list(qatsync.quantized_weights(model))
    assert {each.format.label for each in weights if each.name.startswith("layer")} == {label}
    rounded = model.state_dict() | {each.name: each.dequantize() for each in weights}
    plain.load_state_dict(rounded, strict=False)
    torch.testing.assert_close(model(x, True), plain(x, True))
