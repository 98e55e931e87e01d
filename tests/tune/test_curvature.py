"""A language model's weights are rounded for the errors that reach its predictions."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import qatsync
from qatsync.algorithms.tuning import curvature, hessians, pieces, rounding
from qatsync.algorithms.tuning.batches import split
from qatsync.algorithms.tuning.runs import Runs
from tests.distributed.helpers import once
from tests.processes import run_ranks
from tests.tune.helpers import assert_same_state, codes, features

pytestmark = pytest.mark.filterwarnings("error:qatsync.*no better")
RECIPE = qatsync.Recipe(qatsync.Weights(4, "group", 32), None, overrides={"head": None})


class Language(nn.Module):
    """Its head reads only a few directions of what the layers give."""

    def __init__(self, run=lambda layers, x: layers(x)):
        super().__init__()
        self.run, self.table = run, nn.Embedding(4096, 32)
        self.layers = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 64, bias=False))
        self.head = nn.Linear(64, 4096, bias=False)
        self.table.weight.data = features(4096, rank=12) / 3
        self.head.weight.data = torch.randn(4096, 3) @ torch.randn(3, 64) / 4

    def forward(self, tokens):
        return self.head(self.run(self.layers, self.table(tokens)))


def _model_and_batches(shape=(2, 32), **options):
    torch.manual_seed(0)
    return Language(**options).double().eval(), list(torch.randint(4096, (6, *shape)))


def _tuned(plain, batches, before=lambda model: None):
    before(model := qatsync.prepare(copy.deepcopy(plain), batches[0][:1], RECIPE))
    qatsync.tune(model, batches, compute_budget=0, size_budget=0, progress=False)
    return model


@torch.no_grad()
def _divergence(model, plain):
    tokens = torch.arange(0, 4096, 8)[None]
    return qatsync.distillation_loss(model(tokens), plain(tokens)).item()


def test_errors_go_where_the_predictions_do_not_see_them(monkeypatch):
    plain, batches = _model_and_batches()
    guided = _divergence(_tuned(plain, batches), plain)
    monkeypatch.setattr(curvature, "_gains", lambda layer: False)
    assert guided < 0.6 * _divergence(_tuned(plain, batches), plain)


def test_a_token_that_no_prediction_reads_counts_for_little(monkeypatch):
    """Those tokens are large and all alike, so they would take most of the Hessian."""
    plain, batches = _model_and_batches((32, 4), run=lambda layers, x: layers(x)[:, -1])
    plain.table.weight.data[0] *= 3
    for batch in batches:
        batch[:, :-1] = 0
    seen, solve = [], rounding.damped
    monkeypatch.setattr(rounding, "damped", lambda h, n: seen.append(h) or solve(h, n))
    _tuned(plain, batches)
    monkeypatch.setattr(curvature, "_gains", lambda layer: False)
    _tuned(plain, batches)
    unread = plain.table.weight[0].detach()
    guided, plainly = (unread @ each[0] @ unread for each in seen[::2])
    assert guided < 0.25 * plainly


def test_each_turn_aims_at_the_least_error_and_zeros_stay():
    rows, factor = torch.randn(1, 20, 6).double(), torch.randn(20, 3).double()
    rows[0, :, 0] = 0
    outputs = curvature.OutputHessian(torch.rand(20).double() + 0.1, factor)
    hessian, rounded = outputs.diagonal.diag() + factor @ factor.T, rows.clone()
    left = torch.ones(20, dtype=torch.bool)
    for turn, wanted in rounding._in_turns(rows, rounded, outputs):
        best = rows[0].clone()
        best[left] += hessian[left][:, left].inverse() @ hessian[left] @ (rows - rounded)[0]
        assert left[turn].all()
        torch.testing.assert_close(wanted[0, :, 1:], best[turn, 1:])
        assert not wanted[0, :, 0].any()
        rounded[:, turn], left[turn] = wanted + torch.randn_like(wanted), False
    assert not left.any()


def test_the_sketch_holds_a_hessian_of_low_rank():
    gradients, directions = torch.randn(5, 40).double(), torch.randn(40, 16).double()
    hessian = gradients.T @ gradients
    found = curvature._from_sketch(hessian.diagonal(), hessian @ directions, directions)
    torch.testing.assert_close(found.factor @ found.factor.T, hessian.float())
    assert (found.diagonal > hessian.diagonal()).all()


def _pieces(run, shapes):
    """Their shapes. One of the batches is held out."""
    batches = [torch.randint(4096, shape) for shape in shapes]
    model = Language(lambda layers, x: layers(run(x)[:, -8:, :])).eval()
    qatsync.prepare(model, batches[0], RECIPE)
    tuning, _ = split(batches, 64, model._qatsync.workers, torch.device("cpu"))
    with torch.no_grad():
        found = pieces.in_pieces(Runs(model, model, tuning, shown=False))
    return [tuple(batch.call[0][0].shape) for batch in found.own]


def _of_four_samples(x):
    assert len(x) == 4
    return x


@pytest.mark.parametrize(
    ("run", "shapes", "samples"),
    [
        (lambda x: x, [(6, 256)] * 2, 3),
        (lambda x: x.squeeze(), [(17, 64)] * 2, 17),
        (lambda x: x.cumsum(0), [(128, 32)] * 2, 128),
        (_of_four_samples, [(4, 8), (4, 600), (4, 600)], 4),
    ],
    ids=["even", "no single sample", "time first", "one batch size"],
)
def test_a_batch_is_cut_only_if_that_changes_nothing(run, shapes, samples):
    assert {count for count, _ in _pieces(run, shapes)} == {samples}


def test_the_pieces_are_bounded_and_come_from_all_batches(monkeypatch):
    monkeypatch.setattr(pieces, "_MOST_PIECES", 4)
    assert _pieces(lambda x: x, [(6, 1024)] * 3) == [(1, 1024)] * 4


def test_a_batch_whose_first_axis_cannot_be_cut_stays_whole():
    plain, batches = _model_and_batches(
        (3, 400), run=lambda layers, x: layers(x.view(3, 400, 32)[:, :16])
    )
    before = qatsync.prepare(copy.deepcopy(plain), batches[0], RECIPE)
    result = qatsync.tune(before, batches, size_budget=0, progress=False)
    assert result.error < 0.6 * result.calibrated_error


def test_neither_stages_nor_checkpoints_change_a_code(monkeypatch):
    expected = codes(_tuned(*_model_and_batches()))
    again = _model_and_batches(run=lambda layers, x: checkpoint(layers, x, use_reentrant=False))
    assert_same_state(codes(_tuned(*again)), expected)
    monkeypatch.setattr(hessians, "_BYTES_ON_A_CPU", 1)
    assert_same_state(codes(_tuned(*_model_and_batches())), expected)


def test_without_gradients_it_warns_and_rounds_each_layer_for_its_inputs(monkeypatch):
    plain, batches = _model_and_batches(run=torch.no_grad()(lambda layers, x: layers(x)))
    with pytest.warns(UserWarning, match="no gradients") as caught:
        found = codes(_tuned(plain.requires_grad_(False), batches))
    assert not any("no better" in str(each.message) for each in caught)
    monkeypatch.setattr(curvature, "_gains", lambda layer: False)
    with pytest.warns(UserWarning, match="no gradients"):
        assert_same_state(found, codes(_tuned(plain, batches)))


def _on(rank, how):
    """The last batch cannot be cut, which only the second worker would find out by itself."""
    plain, batches = _model_and_batches(
        (4, 352), run=lambda layers, x: layers(x.squeeze()[:, :16, :])
    )
    batches[-1] = batches[-1][:3]
    model = qatsync.prepare(plain, batches[0], RECIPE)
    if how == "sharded":
        for module in (model.layers[0], model.layers[2], model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    if how == "tensor parallel":
        styles = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(model.layers, init_device_mesh("cpu", (2,)), styles)
    elif how:
        batches = batches[4:] if rank else batches[:4]
    qatsync.tune(model, batches, compute_budget=0, size_budget=0, progress=False)
    with torch.no_grad():
        return model(torch.arange(32).view(2, 16))[..., :64].clone()


WAYS = "whole", "sharded", "tensor parallel"


def _all(rank):
    return {how: _on(rank, how) for how in WAYS}


_two_workers = once(lambda: run_ranks(_all, 2))


@pytest.mark.parametrize("how", WAYS)
def test_two_workers_give_the_model_of_one(how):
    for each in _two_workers():
        torch.testing.assert_close(each[how], _on(0, None), rtol=1e-9, atol=1e-9)
