import pytest
import torch

from qatsync.distributed.batch_norm import batch_norm
from qatsync.distributed.workers import Workers
from tests.distributed import norms
from tests.distributed.helpers import collectives, once
from tests.processes import run_ranks

CASES = norms.cases((1, 7, 4), with_empty=(0, 12, 0))


def tiny_batch(rows):
    x, weight = torch.full((rows, 2), 3.0, requires_grad=True), torch.ones(2, requires_grad=True)
    y, batch = batch_norm(x, weight, torch.full((2,), 0.5), 1e-5, Workers(), weight)
    y.sum().backward()
    return y.detach(), batch, weight.grad


def counted(wants_input_gradient):
    x, weight = (
        torch.randn(4, 2, requires_grad=wants_input_gradient),
        torch.ones(2).requires_grad_(),
    )
    outputs = []
    forward = collectives(lambda: outputs.extend(batch_norm(x, weight, None, 1e-5, Workers(), x)))
    return forward, collectives(outputs[0].sum().backward)


def second_derivative():
    x = torch.randn(4, 2, requires_grad=True)
    y, _ = batch_norm(x, None, None, 1e-5, Workers(), x, "norm")
    with pytest.raises(RuntimeError) as caught:
        torch.autograd.grad(y.sin().sum(), x, create_graph=True)
    return str(caught.value)


def everything(rank):
    return {
        **{name: norms.synced(case, "cpu") for name, case in CASES.items()},
        "no rows": tiny_batch(0),
        "one row": tiny_batch(int(rank == 1)),
        "counts": [counted(True), counted(False)],
        "second derivative": second_derivative(),
    }


@once
def _ranks():
    return run_ranks(everything, 3)


def results(name):
    return [rank[name] for rank in _ranks()]


@pytest.mark.parametrize("name", CASES)
def test_forward_and_backward_match_the_whole_batch(name):
    norms.check(CASES[name], results(name))


@pytest.mark.parametrize("name", ["no rows", "one row"])
def test_too_few_rows_give_no_statistics_and_no_nan(name):
    for y, batch, weight_grad in results(name):
        assert (y == 0.5).all()
        assert not batch[1].isfinite().any()
        assert weight_grad.tolist() == [0, 0]


def test_at_most_one_collective_each_way():
    for with_gradient, without in results("counts"):
        assert with_gradient == (["allreduce"], ["allreduce"])
        assert without == (["allreduce"], [])


def test_a_second_derivative_is_refused():
    assert all("'norm' is synced" in message for message in results("second derivative"))
