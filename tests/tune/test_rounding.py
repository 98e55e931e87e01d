import pytest
import torch
from torch.nn import functional as F

from qatsync.algorithms.tuning import matrices, rounding
from qatsync.formats.integer import Integer
from qatsync.formats.scaled import WeightFormat
from qatsync.ops.base import LayerCall
from qatsync.ops.sites import OpPlan
from qatsync.ops.table import OPS
from tests.tune.helpers import features

CALLS = {
    "linear": (F.linear, (2, 5, 6), (4, 6), (), {}),
    "one vector": (F.linear, (6,), (4, 6), (), {}),
    "matmul": (torch.matmul, (5, 6), (6, 4), (), {}),
    "conv1d": (F.conv1d, (2, 4, 9), (6, 2, 3), (None, 2, 1, 2, 2), {}),
    "unbatched": (F.conv2d, (4, 7, 6), (3, 4, 2, 3), (), {"padding": (1, 2), "stride": [2]}),
    "same": (F.conv2d, (2, 3, 6, 6), (3, 1, 3, 5), (), {"padding": "same", "groups": 3}),
    "valid": (F.conv3d, (1, 2, 4, 5, 4), (3, 2, 2, 3, 1), (), {"padding": "valid"}),
    "transposed": (F.conv_transpose2d, (2, 3, 4, 5), (3, 4, 3, 2), (None, 2, (1, 0), 1), {}),
    "dilated": (F.conv_transpose1d, (2, 3, 5), (3, 4, 3), (), {"dilation": 2, "padding": 5 - 2}),
}


@pytest.mark.parametrize("name", CALLS)
def test_rows_times_weights_are_the_layers_outputs(name):
    func, size, shape, more, options = CALLS[name]
    x, weight, op = torch.randn(size).double(), torch.randn(shape).double(), OPS[func]
    call = LayerCall(op, OpPlan(""), func, *op.bind((x, weight, *more), options))
    layout = matrices.Layout(shape, op.axis, matrices.groups_of(call))
    assert torch.equal(layout.weight(layout.matrices(weight)), weight)

    def by_channel(rows):
        return (layout.matrices(weight) @ rows.mT).flatten(0, 1)

    expected = func(x, weight, *more, **options).movedim(matrices.channel_axis(call), 0)
    expected = expected.reshape(len(expected), -1)
    actual = by_channel(matrices.input_rows(call, 10**6, seed=0))
    torch.testing.assert_close(actual.sort().values, expected.sort().values)
    some = by_channel(matrices.input_rows(call, 3, seed=0))
    assert some.shape[1] == min(3, expected.shape[1])
    assert torch.cdist(some.T, expected.T).amin(1).max() < 1e-6


def test_feedback_is_gptq():
    """As the paper has it: with the inverse Hessian, from which each input is then eliminated."""
    x, weight = features(400, 150, 20).double(), torch.randn(5, 150).double()
    hessian = rounding.damped((x.T @ x)[None], 400)
    step = weight.abs().amax(1, keepdim=True) / 7
    steps = step.expand_as(weight)[None]
    actual, errors = rounding.with_feedback(
        weight[None], steps, rounding.Feedback.of(hessian), Integer(-7, 7)
    )

    inverse, left, expected = hessian[0].inverse(), weight.clone(), torch.zeros_like(weight)
    for k in hessian[0].diagonal().argsort(descending=True):
        expected[:, k] = (left[:, k] / step[:, 0]).round().clamp(-7, 7) * step[:, 0]
        left -= torch.outer(left[:, k] - expected[:, k], inverse[k] / inverse[k, k])
        inverse = inverse - torch.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    torch.testing.assert_close(actual[0], expected)
    change = weight - expected
    torch.testing.assert_close(errors[0], (change @ hessian[0] * change).sum(1))


def test_a_large_weight_is_clipped_only_if_its_input_is_small():
    weight, fmt = torch.rand(2, 64), WeightFormat(Integer(-7, 7), 0)
    weight[:, 0] = 7.0
    importance = torch.ones(2, 64)
    importance[:, 0] = torch.tensor([1e-4, 1e4])
    narrow, wide = rounding.best_scales(weight, fmt, importance).flatten().tolist()
    assert narrow < 0.17
    assert wide == 1.0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tied_weight_moves_no_further_than_its_codes_need(dtype):
    fmt = WeightFormat(Integer(-7, 7), 0, None)
    weight, scales = (torch.rand(8, 64) * 10 - 5).to(dtype).float(), torch.ones(8, 1)
    wanted = (weight + 0.3 * torch.randn(8, 64)).round()
    moved = rounding.least_moved(weight, wanted, fmt, scales, dtype)
    assert torch.equal(moved.to(dtype).float().round(), wanted)
    assert torch.equal(moved == weight, weight.round() == wanted)
    assert (moved - weight).norm() < 0.5 * (wanted - weight).norm()
