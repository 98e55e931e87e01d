"""Which site an op gets, in runs that differ from the example's."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import qatsync
from tests.model.helpers import (
    Net,
    assert_same,
    calibrated,
    conv,
    images,
    in_float,
    notices,
    sites,
)
from tests.models import Residual, relative_error, step

pytestmark = pytest.mark.filterwarnings("error:qatsync")


def test_names_are_a_stored_format():
    assert sites(qatsync.prepare(Residual(), images())) == [
        "stem.0:conv.in",
        "relu:relu.out",
        "norm:batch_norm.out",
        "relu#1:relu.out",
        ":avg_pool.out",
    ]


def test_index_and_scalar_arithmetic_takes_no_number():
    def forward(m, x, extra=False):
        y = m.a(x)
        if extra:
            y = y * 1.0 + 0 * (torch.arange(2) + torch.arange(2)).sum()
        return m.b(y + x if not extra else torch.add(y, other=x))

    model, x = calibrated(Net(forward, a=conv(), b=conv()), images()).eval(), images()
    assert ":add.out" in sites(model)
    assert_same(model(x, True), model(x))


def test_plain_tensors_in_place_of_parameters_shift_no_site():
    def forward(m, x):
        x = x + m.offset
        return m.b(m.a(x) + x)

    model, x = Net(forward, a=conv(), b=conv(), offset=nn.Parameter(torch.ones(1))), images()
    calibrated(model, x).eval()
    plain = {name: parameter.detach() for name, parameter in model.named_parameters()}
    assert_same(torch.func.functional_call(model, plain, x), model(x))


def test_ops_that_only_training_runs_stay_in_float():
    def forward(m, x):
        y = m.a(x)
        if m.training:
            y = y * torch.full_like(y, 1000) * torch.full_like(y, 0.001)
        return m.b(y * x)

    model, x = calibrated(Net(forward, a=conv(), b=conv()), x := images()), x
    before = qatsync.ranges(model)
    assert ":mul.out" in before
    assert relative_error(model.train()(x), model.eval()(x)) < 0.01
    qatsync.update_ranges(model)
    assert qatsync.ranges(model)[":mul.out"] == pytest.approx(before[":mul.out"], rel=0.01)


def test_a_use_of_an_activation_that_only_training_has_stays_in_float():
    def forward(m, x):
        extra = m.relu(1000 * x) if m.training else None
        return m.b(m.relu(m.a(x))), extra

    layers = {"a": conv(bias=False), "b": conv(bias=False)}  # only eval mode rounds a bias
    model, x = calibrated(Net(forward, **layers, relu=nn.ReLU()), x := images()), x
    output, extra = model.train()(x)
    assert_same(extra, (1000 * x).relu())
    assert_same(output, model.eval()(x)[0])
    qatsync.update_ranges(model)
    assert qatsync.ranges(model)["relu:relu.out"][1] < 5


def test_a_second_view_that_only_training_has_is_quantized_like_the_first():
    def forward(m, x):
        return (m.encoder(x), m.encoder(x)) if m.training else m.encoder(x)

    model = calibrated(Net(forward, encoder=nn.Sequential(conv(), nn.ReLU())), x := images())
    assert_same(*model.train()(x))


def test_an_auxiliary_head_is_listed_and_stays_in_float():
    model = Net(
        lambda m, x: m.aux(x) if m.training and m.a(x).any() else m.a(x), a=conv(), aux=conv()
    )
    qatsync.prepare(model, x := images())
    assert qatsync.summary(model).left_in_float == {"aux.weight": "it runs only in training"}
    assert_same(model(x), in_float(model, x))


def test_dropped_layers_shift_no_site():
    def forward(m, x):
        for layer in m.layers:
            x = x if m.training and torch.rand(()) < 0.5 else layer(x)
        return m.head(x)

    blocks = nn.ModuleList(Net(lambda m, x: m.a(x) + x, a=conv()) for _ in range(4))
    model = Net(forward, layers=blocks, head=conv())
    calibrated(model, x := images())
    for _ in range(8):
        step(model, x)
    assert model.qatsync_updates.min() > 1


def test_a_loop_may_run_longer_than_the_example():
    def forward(m, x):
        state = torch.zeros(len(x), 4)
        for token in x.unbind(1):
            state = m.relu(m.cell(torch.cat([token, state], 1)))
        return state

    model = calibrated(Net(forward, cell=nn.Linear(8, 4), relu=nn.ReLU()), torch.randn(64, 3, 4))
    x = torch.randn(8, 9, 4)
    assert 0 < relative_error(model(x), in_float(model, x)) < 0.05


def functional_branch(m, x, rare=False):
    return F.linear(x, m.weight) if rare else m.a(x)


def test_a_layer_first_met_later_runs_in_float_with_one_warning():
    model = Net(functional_branch, a=nn.Linear(4, 4), weight=nn.Parameter(torch.randn(4, 4)))
    qatsync.prepare(model, x := torch.randn(2, 4))
    assert "no example reached it" in qatsync.summary(model).left_in_float["weight"]
    with notices() as messages:
        assert_same(model(x, True), F.linear(x, model.weight))
        model(x, True)
    assert len(messages) == 1
    assert "'linear' in the root module" in messages[0]
    assert "more_examples=" in messages[0]


def test_more_examples_reach_it():
    model = Net(functional_branch, a=nn.Linear(4, 4), weight=nn.Parameter(torch.randn(4, 4)))
    x = torch.randn(2, 4)
    qatsync.prepare(model, x, more_examples=[(x, True)])
    assert 0 < relative_error(model(x, True), F.linear(x, model.weight)) < 0.03


def test_an_op_more_than_the_example_had_is_reported():
    def forward(m, x, rare=False):
        return m.b(m.a(x + x if rare else x) + x)

    model = qatsync.prepare(Net(forward, a=conv(), b=conv()), images())
    with pytest.warns(UserWarning, match="'add' in the root module ran 2 times"):
        model(images(), True)


def test_an_activation_used_once_more_does_not_clamp_to_another_range():
    def forward(m, x, rare=False):
        y = m.b(m.relu(m.a(x)))
        return m.relu(1000 * x) if rare else y

    model = qatsync.prepare(Net(forward, a=conv(), b=conv(), relu=nn.ReLU()), x := images())
    with pytest.warns(UserWarning, match="in relu was called in a way.*runs in float"):
        assert_same(model(x, True), (1000 * x).relu())


def test_shared_modules_called_from_outside_are_reported():
    def forward(m, x):
        return m.a(m.relu(m.a(m.relu(x))))

    model = qatsync.prepare(Net(forward, a=conv(), relu=nn.ReLU()), x := images())
    with pytest.warns(UserWarning, match="in relu .* runs in float"):
        assert_same(model.relu(1000 * x), (1000 * x).relu())
    with pytest.warns(UserWarning, match="in a .* the ranges of the module's first use"):
        model.a(x)


def test_a_module_that_calls_itself():
    def forward(m, x, depth=2):
        return m(m.relu(m.a(x)), depth - 1) if depth else x

    model = calibrated(nn.Sequential(Net(forward, a=conv(), relu=nn.ReLU())), x := images())
    assert sites(model) == ["0.a:conv.in", "0.relu:relu.out", "0.relu#1:relu.out"]
    assert 0 < relative_error(model(x), in_float(model, x)) < 0.03


def test_an_unreached_head_with_a_tied_weight_has_state():
    model = Net(lambda m, ids: m.a(m.table(ids)), table=nn.Embedding(5, 4), a=nn.Linear(4, 4))
    model.head = nn.Linear(4, 5)
    model.head.weight = model.table.weight
    assert "head:linear.in" in sites(qatsync.prepare(model, torch.arange(5)))


def test_a_new_head_takes_over_the_sites_of_the_old():
    model = calibrated(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), x := torch.randn(8, 4))
    model[1] = nn.Linear(4, 7)
    assert 0 < relative_error(model(x), F.linear(model[0](x), *model[1].parameters())) < 0.03
    model.append(nn.Linear(7, 7))
    with pytest.warns(UserWarning, match="'linear' in 2 .*after any change to its layers"):
        model(x)


def test_gpt2_layers_have_their_channels_on_axis_1():
    from transformers.pytorch_utils import Conv1D

    model, x = Conv1D(2, 16), torch.randn(8, 16)
    model.weight.data *= torch.tensor([1e4, 1e-4])
    calibrated(model, x)
    assert 0 < relative_error(model(x)[:, 1], in_float(model, x)[:, 1]) < 0.03


IN_PLACE = {
    "relu": lambda y, x: F.relu(y, inplace=True),
    "relu_": lambda y, x: y.relu_(),
    "relu6": lambda y, x: F.relu6(y, inplace=True),
    "hardtanh_": lambda y, x: F.hardtanh_(y, -0.5, 0.5),
    "leaky_relu_": lambda y, x: F.leaky_relu_(y, 0.2),
    "silu": lambda y, x: F.silu(y, inplace=True),
    "hardswish": lambda y, x: F.hardswish(y, inplace=True),
    "sigmoid_": lambda y, x: y.sigmoid_(),
    "add_": lambda y, x: y.add_(x),
    "mul_": lambda y, x: y.mul_(x),
    "through a view": lambda y, x: y[:, :2].relu_(),
    "by index": lambda y, x: y.__setitem__((0,), 30 * x[0]),
}


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize("name", IN_PLACE)
def test_in_place_ops_write_to_their_input(name, target):
    def forward(m, x):
        y = m.a(x)
        IN_PLACE[name](y, x)
        return m.b(y)

    original, x = Net(forward, a=conv(), b=conv()), images(16)
    model = calibrated(copy.deepcopy(original), x, target=target)
    assert relative_error(model(x), original(x)) < 0.06
    for each in model, original:
        step(each, x)
    assert relative_error(model.a.weight.grad, original.a.weight.grad) < 0.1


COMPUTED = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 3),
}


@pytest.mark.parametrize("as_root", [False, True])
@pytest.mark.parametrize("name", COMPUTED)
def test_computed_weights_are_quantized(name, as_root):
    layer = COMPUTED[name](nn.Linear(4, 4, bias=False))
    model = layer if as_root else nn.Sequential(layer)
    qatsync.prepare(model.eval(), torch.eye(4), qatsync.Recipe(activations=None))
    codes = model(torch.eye(4)).T / layer.weight.abs().amax(1, keepdim=True) * 64
    torch.testing.assert_close(codes, codes.round(), rtol=0, atol=1e-4)


def test_low_rank_factors_are_quantized_only_as_the_weight_that_they_make():
    parts = {"up": nn.Parameter(torch.randn(4, 2)), "down": nn.Parameter(torch.randn(2, 4))}
    model = qatsync.prepare(Net(lambda m, x: F.linear(x, m.up @ m.down), **parts), torch.eye(4))
    assert sites(model) == [":linear.in"]
    assert qatsync.summary(model).quantized_share == 1


def test_branches_whose_weights_do_not_all_divide_into_groups():
    weights = {"wide": nn.Parameter(torch.randn(4, 64)), "narrow": nn.Parameter(torch.randn(4, 10))}
    model = Net(lambda m, x: F.linear(x, m.wide if x.shape[1] == 64 else m.narrow), **weights)
    examples = torch.randn(8, 64), torch.randn(8, 10)
    qatsync.prepare(model, examples[0], "int4-weight-only", more_examples=examples[1:])
    assert all(0 < relative_error(model(x), in_float(model, x)) < 0.2 for x in examples)


def test_what_runs_inside_vmap_is_listed_and_stays_in_float():
    def forward(m, x):
        return m.b(torch.vmap(lambda row: m.a(row + row).relu())(x))

    model = calibrated(Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4)), x := torch.randn(8, 4))
    assert list(qatsync.summary(model).left_in_float) == ["a:linear", "a.weight"]
    assert 0 < relative_error(model(x), in_float(model, x)) < 0.03


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


def reversal(hand_over):
    methods = {"forward": lambda ctx, x: hand_over(x), "backward": lambda ctx, grad: -grad}
    return type(
        "Reversal", (torch.autograd.Function,), {k: staticmethod(v) for k, v in methods.items()}
    )


@pytest.mark.parametrize("function", [Swish, reversal(lambda x: x), reversal(torch.clone)])
def test_autograd_functions_keep_their_gradients(function):
    def forward(m, x):
        return m.b(m.norm(function.apply(m.a(x))))

    original, x = Net(forward, a=conv(), b=conv(), norm=nn.BatchNorm2d(3)).eval(), images(16)
    model = calibrated(copy.deepcopy(original), x)
    for each in model, original:
        step(each, x)
    assert relative_error(model.a.weight.grad, original.a.weight.grad) < 0.1
