import copy

import pytest
import torch
from torch import nn

import qatsync
from tests.model.helpers import assert_same, calibrated, images, snapshot
from tests.models import Residual, step

pytestmark = pytest.mark.filterwarnings("error:qatsync")


def what_moves(model):
    """Whether a step moves the ranges, and the batch-norm statistics."""
    before = copy.deepcopy(dict(model.named_buffers()))
    step(model.train(), 2 * images())
    moved = [name for name, now in model.named_buffers() if not torch.equal(now, before[name])]
    return any("qatsync" in name for name in moved), any("qatsync" not in name for name in moved)


@pytest.fixture
def model():
    return calibrated(Residual(), images())


@pytest.mark.parametrize("ranges", [False, True])
@pytest.mark.parametrize("batch_norm", [False, True])
def test_freezing_survives_train_copies_and_state_dicts(model, ranges, batch_norm):
    qatsync.freeze(model, ranges=ranges, batch_norm=batch_norm)
    fresh = qatsync.prepare(Residual(), images())
    fresh.load_state_dict(model.state_dict())
    for each in model.eval(), copy.deepcopy(model), fresh:
        assert what_moves(each) == (not ranges, not batch_norm)
        assert each.norm.weight.grad.any()


def test_false_leaves_a_part_as_it_is(model):
    qatsync.freeze(model, ranges=False)
    qatsync.freeze(model, batch_norm=False)
    assert what_moves(model) == (False, False)
    qatsync.unfreeze(model, ranges=False)
    assert what_moves(model) == (False, True)
    qatsync.unfreeze(model, batch_norm=False)
    assert what_moves(model) == (True, True)


def test_an_unfrozen_state_dict_unfreezes(model):
    state = snapshot(model)
    qatsync.freeze(model)
    model.load_state_dict(state)
    assert what_moves(model) == (True, True)


def test_unfreezing_gives_a_batch_norm_the_mode_last_asked_for(model):
    qatsync.freeze(model)
    model.norm.eval()
    qatsync.unfreeze(model)
    assert (model.stem[1].training, model.norm.training) == (True, False)


def test_what_was_seen_before_a_freeze_is_dropped(model):
    before = qatsync.ranges(model)
    model(100 * images())
    qatsync.freeze(model)
    qatsync.unfreeze(model)
    qatsync.update_ranges(model)
    assert qatsync.ranges(model) == before


@pytest.mark.parametrize("training", [False, True])
def test_disabled_is_the_float_model(training):
    original, x = Residual().train(training), images()
    model = qatsync.prepare(copy.deepcopy(original), x)
    before = qatsync.ranges(model)
    with qatsync.disabled(model):
        assert step(model, 5 * x) == step(original, 5 * x)
    state = model.state_dict()
    torch.testing.assert_close({k: state[k] for k in original.state_dict()}, original.state_dict())
    assert qatsync.ranges(model) == before


def test_disabled_nests_and_ends_on_an_error(model):
    x = images()
    quantized = model.eval()(x)

    def fail():
        with qatsync.disabled(model):
            with qatsync.disabled(model):
                pass
            assert not torch.equal(model(x), quantized)
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert_same(model(x), quantized)


WRAPPERS = {
    "torch's DataParallel": lambda model: nn.DataParallel(model, []),
    "DataParallel": lambda model: qatsync.DataParallel(model, ["cpu", "cpu"]),
    "compiled": lambda model: torch.compile(model, backend="eager"),
}


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch's DataParallel would take the GPU")
@pytest.mark.parametrize("name", WRAPPERS)
def test_every_function_takes_a_wrapped_model(name):
    inner, x = Residual(), images()
    model = WRAPPERS[name](inner)
    assert qatsync.prepare(model, x) is model
    assert "relu:relu.out" in qatsync.ranges(model)
    assert qatsync.ranges(model) == qatsync.ranges(inner)
    assert qatsync.summary(model).quantized_share == 1
    with torch.compiler.set_stance("force_eager"):
        with qatsync.calibrate(model):
            model(torch.full_like(x, 7.0))
        assert qatsync.ranges(model)["stem.0:conv.in"] == (7, 7)
        qatsync.freeze(model)
        assert what_moves(model) == (False, False)
        qatsync.unfreeze(model)
        assert what_moves(model) == (True, True)
        with qatsync.disabled(model):
            assert what_moves(model) == (False, True)


def test_several_prepared_models_in_one_module():
    x = torch.ones(1, 2)
    pair = nn.Sequential(*(qatsync.prepare(nn.Linear(2, 2), x) for _ in range(2)))
    with qatsync.calibrate(pair):
        pair(3 * x)
    assert list(qatsync.ranges(pair)) == ["0/:linear.in", "1/:linear.in"]
    assert qatsync.ranges(pair)["0/:linear.in"] == (3, 3)


@pytest.mark.parametrize("name", ["calibrate", "disabled", "reestimate_batch_norm"])
def test_a_block_that_is_called_without_with_says_so(name):
    model = qatsync.prepare(Residual(), images())
    with pytest.warns(UserWarning, match=f"{name} did nothing") as caught:
        getattr(qatsync, name)(model)
    assert caught[0].filename == __file__


def test_a_block_decorates_a_function():
    x, plain = images(), Residual().eval()
    model = qatsync.prepare(copy.deepcopy(plain), x)
    in_float = qatsync.disabled(model)(lambda: model(x))
    for _ in range(2):
        torch.testing.assert_close(in_float(), plain(x))


def test_calibrate_takes_no_data():
    model = qatsync.prepare(Residual(), images())
    with pytest.raises(TypeError, match="not a list; calibrate takes no data"):
        qatsync.calibrate(model, [images()]).__enter__()


def test_a_part_of_a_prepared_model_points_to_the_whole():
    with pytest.raises(ValueError, match="only a part of a prepared model"):
        qatsync.freeze(qatsync.prepare(Residual(), images()).stem)
