"""When a step's observations become ranges, in one process. tests/distributed has the rest."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

import qatsync
from tests.models import Residual

pytestmark = pytest.mark.filterwarnings("error:qatsync")


def layers(recipe="int8"):
    model = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
    return qatsync.prepare(model, torch.tensor([[-7.0, 7.0]]), recipe)


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), 1e-3, **options)


def feed(model, low, high):
    loss = model(torch.tensor([[low, high]], dtype=model[0].weight.dtype)).float().sin().sum()
    loss.backward()
    return loss


def input_range(model):
    return pytest.approx(next(iter(qatsync.ranges(model).values())))


def commits(model):
    return int(model.qatsync_updates[0])


def test_ranges_lag_one_step_then_move_by_the_momentum():
    model = layers()
    optimizer = sgd(model)
    feed(model, -1, 1)
    feed(model, -2, 0.5)
    assert input_range(model) == (-7, 7)
    optimizer.step()
    assert input_range(model) == (-2, 1)
    feed(model, -102, 101)
    optimizer.step()
    assert input_range(model) == (-3, 2)


def test_by_hand():
    model = layers()
    feed(model, -1, 3)
    qatsync.update_ranges(model)
    assert input_range(model) == (-1, 3)


def test_pending_observations_are_neither_buffers_nor_stored():
    model = layers()
    before = copy.deepcopy([model.state_dict(), list(model.buffers())])
    feed(model, -1, 1)
    torch.testing.assert_close([model.state_dict(), list(model.buffers())], before, rtol=0, atol=0)


def test_the_second_of_two_optimizers_commits_nothing():
    model = layers()
    optimizers = [sgd(model[0]), sgd(model[2:])]
    for high in (1, 101):
        feed(model, -1, high)
        for optimizer in optimizers:
            optimizer.step()
    assert (commits(model), input_range(model)) == (2, (-1, 2))


def test_another_models_optimizer_commits_nothing():
    model, other = layers(), layers()
    feed(model, -1, 1)
    feed(other, -1, 1)
    sgd(other).step()
    assert (commits(model), commits(other)) == (0, 1)


class Nesting(torch.optim.Optimizer):
    def __init__(self, model, between):
        super().__init__(model.parameters(), {})
        self.inner, self.between = sgd(model), between

    def step(self):
        self.inner.step()
        self.between()


def test_only_the_outermost_of_nested_steps_commits():
    model, seen = layers(), []
    feed(model, -1, 1)
    Nesting(model, lambda: seen.append(commits(model))).step()
    assert (seen, commits(model)) == ([0], 1)


def test_a_step_that_raises_does_not_stop_later_commits():
    model = layers()
    feed(model, -1, 1)
    with pytest.raises(ZeroDivisionError):
        Nesting(model, lambda: 1 / 0).step()
    assert commits(model) == 0
    sgd(model).step()
    assert commits(model) == 1


def test_a_closure_that_runs_many_times_commits_once():
    model = layers()
    torch.optim.LBFGS(model.parameters(), max_iter=3).step(lambda: feed(model, -1, 1))
    assert (commits(model), input_range(model)) == (1, (-1, 1))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_grad_scaler_skips_waits_for_the_next(fused, device):
    model = layers().to(device)
    optimizer, scaler = sgd(model, fused=fused), torch.amp.GradScaler(device)
    for high, factor, expected in (5, torch.inf, (-7, 7)), (1, 1, (-1, 5)):
        optimizer.zero_grad()
        x = torch.tensor([[-1.0, high]], device=device)
        scaler.scale(model(x).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        assert input_range(model) == expected
    assert commits(model) == 1


@pytest.mark.parametrize("fused", [False, True])
def test_discarding_after_each_step_leaves_out_only_the_skipped_ones(fused):
    model = layers()
    optimizer, scaler = sgd(model, fused=fused), torch.amp.GradScaler("cpu")
    for high, factor in (1, 1), (6e4, torch.inf), (101, 1):
        optimizer.zero_grad()
        scaler.scale(model(torch.tensor([[-1.0, high]])).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        qatsync.discard_observations(model)
    assert (commits(model), input_range(model)) == (2, (-1, 2))


def test_a_discarded_batch_leaves_no_trace():
    model = layers("w4a4")
    twin = copy.deepcopy(model)
    feed(model, -1e4, 1e4)
    model.zero_grad()
    qatsync.discard_observations(torch.compile(model))
    for each in model, twin:
        feed(each, -1, 1)
        sgd(each).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_calibration_refuses_to_discard():
    model = layers()
    with pytest.raises(RuntimeError, match="cannot forget"), qatsync.calibrate(model):
        qatsync.discard_observations(model)


def test_values_that_are_not_finite_never_reach_the_ranges():
    model = layers()
    model(torch.tensor([[torch.inf, 3.0], [-2.0, torch.nan]]))
    qatsync.update_ranges(model)
    assert input_range(model) == (-2, 3)
    assert model.qatsync_ranges.isfinite().all()


def test_an_averaged_copy_has_finite_ranges_even_for_a_layer_that_never_ran():
    model = Residual()
    model.unused = nn.Linear(2, 2)
    x = torch.randn(2, 3, 4, 4)
    qatsync.prepare(model, x)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True)
    for _ in range(3):
        model(x).sum().backward()
        sgd(model).step()
        average.update_parameters(model)
    assert (model.qatsync_updates == 0).any()
    assert average.module.qatsync_ranges.isfinite().all()
    assert average.eval()(x).isfinite().all()


def test_half_precision_leaves_the_ranges_wide():
    model = layers()
    feed(model, -1, 1e6)
    qatsync.update_ranges(model)
    feed(model.half(), -1, 1)
    qatsync.update_ranges(model)
    assert model.qatsync_ranges.dtype == torch.float32
    assert input_range(model) == (-1, 0.99e6)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_commits_for_itself(duplicate):
    model = layers()
    twin = duplicate(model)
    feed(twin, -1, 1)
    sgd(twin).step()
    assert (input_range(twin), input_range(model)) == ((-1, 1), (-7, 7))


def test_replaced_parameters_are_followed():
    model = layers()
    old = model[0].weight
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert model[0].weight is not old
    feed(model, -1, 1)
    sgd(model).step()
    assert input_range(model) == (-1, 1)


@pytest.mark.parametrize("stop", [nn.Module.eval, qatsync.freeze])
@pytest.mark.parametrize("recipe", ["int8", "w4a4"])
def test_nothing_moves_in_eval_mode_or_when_frozen(recipe, stop):
    model = layers(recipe)
    before = copy.deepcopy(list(model.buffers()))
    stop(model)
    feed(model, -1, 1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "qatsync: .*(trained in eval mode|frozen before)")
        sgd(model).step()
    qatsync.unfreeze(model.train())
    qatsync.update_ranges(model)
    torch.testing.assert_close(list(model.buffers()), before, rtol=0, atol=0)


def test_a_step_moves_learned_ranges_and_leaves_no_nudge():
    model = layers("w4a4")
    with qatsync.calibrate(model):
        model(torch.randn(64, 2))
    before = model.qatsync_ranges.clone(), model.qatsync_clips.clone()
    model(torch.randn(64, 2)).sin().sum().backward()
    learned = model.qatsync_nudges.grad[: len(before[0])] != 0
    sgd(model).step()
    assert learned.any()
    assert (model.qatsync_ranges != before[0])[learned].any(dim=1).all()
    assert not torch.equal(model.qatsync_clips, before[1])
    assert not model.qatsync_nudges.any()


def test_learned_ranges_that_are_trained_in_eval_mode_are_noticed():
    model, meant = layers("w4a4").eval(), layers("w4a4").eval()
    for each in model, meant:
        with qatsync.calibrate(each):
            each(torch.randn(64, 2))
        feed(each, -1, 1)
    qatsync.freeze(meant)
    sgd(meant).step()
    with pytest.warns(UserWarning, match="learned ranges do not learn"):
        sgd(model).step()


def test_an_optimizer_built_before_prepare_is_noticed():
    model = layers("w4a4")
    early = torch.optim.SGD([p for n, p in model.named_parameters() if "nudges" not in n], 0.1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(12):
            early.step()
    assert ["no optimizer holds" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_forward_moves_statistics_once(reentrant):
    x = torch.randn(4, 3, 4, 4, requires_grad=True)
    plain = qatsync.prepare(Residual(), x)
    recomputed = copy.deepcopy(plain)
    plain(x).sum().backward()
    checkpoint(recomputed, x, use_reentrant=reentrant).sum().backward()
    for model in plain, recomputed:
        sgd(model).step()
    assert recomputed.norm.num_batches_tracked == 1
    torch.testing.assert_close(recomputed.state_dict(), plain.state_dict())


def test_the_hook_keeps_no_model_alive():
    model = weakref.ref(layers())
    gc.collect()
    assert model() is None
