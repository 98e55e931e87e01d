import copy
import dataclasses
from typing import NamedTuple

import pytest
import torch
from torch import nn

import qatsync
from tests.parallel.data_parallel.helpers import Net, as_unwrapped, close, pair, warns_once

CPUS = ["cpu", "cpu"]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.project = nn.Embedding(11, 4), nn.LSTM(4, 4, 2), nn.Linear(3, 4)

    def forward(self, tokens, features):
        return self.lstm(self.embed(tokens.t()))[0], self.project(features)


@pytest.mark.parametrize("out_dims", [None, (1, 0)])
@pytest.mark.parametrize(("rows", "steps"), [(256, 30), (256, 64), (10, 3), (4, 1), (16, 16)])
def test_case_4_each_output_has_its_own_batch_axis(devices, rows, steps, out_dims):
    wrapper, reference = pair(Encoder(), devices * 2, out_dims=out_dims)
    for _ in range(2):
        tokens, features = torch.randint(11, (rows, steps)), torch.randn(rows, 3)
        sequence, summary = as_unwrapped(wrapper, reference, tokens, features)
        assert (sequence.shape, summary.shape) == ((steps, rows, 4), (rows, 4))


@pytest.mark.cuda
@pytest.mark.parametrize("devices", [["cuda:0", "cuda:0"], ["cpu", "cuda:0"]])
@pytest.mark.parametrize("flattens", [False, True])
def test_case_4_lstm_weights_stay_flat(devices, flattens):
    def forward(self, x):
        if flattens:
            self.lstm.flatten_parameters()
        if x.is_cuda:
            assert len({p.untyped_storage().data_ptr() for p in self.parameters()}) == 1
        return self.lstm(x)[0]

    model = Net(forward, lstm=nn.LSTM(3, 4, 2, batch_first=True))
    reference = copy.deepcopy(model)
    # A deep copy's weights are not flat to begin with.
    wrapper = qatsync.DataParallel(copy.deepcopy(model.to(devices[0])), devices)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (wrapper, reference)]
    for _ in range(3):
        as_unwrapped(wrapper, reference, torch.randn(5, 6, 3))
        for optimizer in optimizers:
            optimizer.step()


@dataclasses.dataclass(frozen=True)
class Data:
    value: torch.Tensor
    name: str


class Named(NamedTuple):
    value: torch.Tensor
    number: float


class Cache:
    def __init__(self, keys):
        self.layers = [keys]


OUTPUTS = {
    "structures": lambda s, x: {"a": Data(x, "text"), "b": [Named(x.t(), 0.5), None, 12, True]},
    "object": lambda s, x: Cache(x),
    "structseq": lambda s, x: x.max(1),
    "size": lambda s, x: (x.shape, len(x)),
    "flattened": lambda s, x: x.reshape(-1, 2),
    "flattened time first": lambda s, x: x.t().reshape(-1, 1),
    "flattened in the middle": lambda s, x: x.view(-1, 2, 2).transpose(0, 1).reshape(1, -1),
    "two views": lambda s, x: torch.cat([x, -x]),
    "squeezed": lambda s, x: (x[:, :1].squeeze(), x[:, None].squeeze()),
    "constant": lambda s, x: (x, torch.arange(3.0), s.linear.weight * 2, s.linear.bias),
    "per sample": lambda s, x: [row * 2 for row in x],
    "per layer": lambda s, x: [x, x * 2, x * 3],
    "strings": lambda s, x: [f"{row[0]:.3f}" for row in x],
}


@pytest.mark.parametrize("rows", [2, 3, 6, 8, 14])
@pytest.mark.parametrize("name", OUTPUTS)
def test_outputs_are_as_unwrapped(devices, name, rows):
    make = OUTPUTS[name]
    model = Net(lambda self, x: make(self, self.linear(x) + x), linear=nn.Linear(4, 4))
    wrapper, reference = pair(model, devices)
    for _ in range(2):
        as_unwrapped(wrapper, reference, torch.randn(rows, 4))


def test_the_order_of_a_flattened_axis_is_found_despite_dropout():
    model = Net(lambda self, x: (x + 0.5 * self.drop(x * 0 + 1)).t().flatten(), drop=nn.Dropout())
    x = 2 * torch.arange(20.0).view(5, 4)
    assert (qatsync.DataParallel(model, CPUS)(x) // 2).equal(x.t().flatten() // 2)


def test_an_order_that_cannot_be_found_is_reported():
    model = Net(lambda self, x: (x + torch.rand_like(x)).flatten())
    with warns_once("unknown order"):
        assert qatsync.DataParallel(model, CPUS)(torch.randn(5, 4)).shape == (20,)
    assert qatsync.DataParallel(model, CPUS, out_dims=0)(torch.randn(5, 4)).shape == (20,)


def test_rows_selected_by_a_mask(devices):
    wrapper, reference = pair(Net(lambda self, x: x[x > 0]), devices)
    for values in ([1, 2, 3, 0, 0, 0, 4, 0], [7, 0, 7, 0, 7, 7, 0, 0], [0, 0, 0, 5, 6], [0, 0]):
        as_unwrapped(wrapper, reference, torch.tensor(values))


def test_a_model_output_and_its_cache():
    import transformers

    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=2, n_head=2)
    wrapper, reference = pair(transformers.GPT2LMHeadModel(config).eval(), CPUS)
    tokens = torch.randint(20, (4, 2))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    output, expected = wrapper(**inputs), reference(**inputs)
    assert type(output) is type(expected)
    close([output.logits, output["logits"], output[0]], [expected.logits] * 3, 1e-6)
    close(output.past_key_values.layers[1].keys, expected.past_key_values.layers[1].keys, 1e-6)
    wrapper.out_dims = {"loss": "mean"}
    close(wrapper(**inputs, labels=tokens).loss, reference(**inputs, labels=tokens).loss, 1e-5)


def mean_loss(self, x):
    return x.mean()


@pytest.mark.parametrize(("rule", "expected"), [("mean", 1.0), ("sum", 3.0)])
def test_a_scalar_with_a_rule(devices, rule, expected):
    x = torch.tensor([0.0, 0.0, 3.0], requires_grad=True)
    loss = qatsync.DataParallel(Net(mean_loss), devices, out_dims=rule)(x)
    assert loss.shape == ()
    assert loss.item() == expected
    loss.backward()
    close(x.grad, torch.tensor([1 / 3] * 3 if rule == "mean" else [0.5, 0.5, 1]))


def test_a_scalar_is_torchs_vector_by_default(devices):
    wrapper = qatsync.DataParallel(Net(mean_loss), devices)
    assert wrapper(torch.tensor([0.0, 2.0, 3.0, 5.0])).tolist() == [1, 4]
    with warns_once("[2, 1] rows"):
        for _ in range(2):
            assert wrapper(torch.tensor([0.0, 0.0, 3.0])).tolist() == [0, 3]


@pytest.mark.parametrize("rows", [5, 8])
def test_a_reduction_is_not_taken_for_rows(rows):
    wrapper = qatsync.DataParallel(Net(lambda self, x: x.mean(0)), CPUS)
    with warns_once("no batch axis"):
        wrapper(torch.randn(rows, 4))


def test_numbers_that_differ():
    model, x = Net(lambda self, x: x.mean().item()), torch.tensor([0.0, 0.0, 3.0])
    with warns_once("differs between replicas"):
        qatsync.DataParallel(model, CPUS)(x)
    assert qatsync.DataParallel(model, CPUS, out_dims="mean")(x) == 1.0


@pytest.mark.parametrize("rows", [4, 5])
def test_pairs_of_samples_are_refused(rows):
    with pytest.raises(ValueError, match="relates samples"):
        qatsync.DataParallel(Net(lambda self, x: x @ x.t()), CPUS)(torch.randn(rows, 3))


def test_chunks_trimmed_to_different_lengths_are_refused():
    model = Net(lambda self, x, lengths: x[:, : lengths.max()].t())
    with pytest.raises(ValueError, match=r"cannot be joined along axis 1.*\(5, 2\), \(2, 2\)"):
        qatsync.DataParallel(model, CPUS)(torch.randn(4, 5), torch.tensor([5, 4, 2, 1]))


def test_a_trial_runs_once_and_leaves_no_trace():
    sizes = []

    def forward(self, x):
        sizes.append(len(x))
        return self.norm(x) + torch.randn(1) * 0

    wrapper, reference = pair(Net(forward, norm=nn.BatchNorm1d(2)), CPUS)
    x, state = torch.randn(4, 2), torch.get_rng_state()
    wrapper(x), wrapper(x)
    assert sizes == [2, 2, 3, 2, 2]
    after = torch.get_rng_state()
    torch.set_rng_state(state)
    [torch.randn(1) for _ in range(4)]
    assert torch.get_rng_state().equal(after)
    reference(x), reference(x)
    close(wrapper.module.state_dict(), reference.state_dict())


def test_a_failed_trial_is_reported():
    wrapper = qatsync.DataParallel(Net(lambda self, x: x.view(2, 2)), CPUS)
    with warns_once("cannot find the batch axis"):
        assert wrapper(torch.randn(4, 2)).shape == (4, 2)


@pytest.mark.parametrize(
    ("out_dims", "text"),
    [((0, 0), "2 dims were given for the 1 parts"), ({"los": "mean"}, "has no .'los'.")],
)
def test_bad_out_dims(out_dims, text):
    wrapper = qatsync.DataParallel(Net(lambda self, x: {"loss": x}), CPUS, out_dims=out_dims)
    with pytest.raises(ValueError, match=text):
        wrapper(torch.randn(3))
