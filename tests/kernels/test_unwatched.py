"""After its first forwards, a transformer's modules without sites run under no mode."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import qatsync
from qatsync._torch_private import mode_count
from qatsync.backends import linear_choice
from qatsync.interception import modes
from qatsync.runtime import gpu_forward, unwatched

pytestmark = [
    pytest.mark.runs("rows._forward"),
    pytest.mark.filterwarnings("error:qatsync", "ignore::RuntimeWarning"),  # the interpreter's
]


@pytest.fixture(autouse=True)
def _soon_and_small(monkeypatch):
    monkeypatch.setattr(gpu_forward, "_WATCHED_FIRST", 1)
    monkeypatch.setattr(gpu_forward, "_WATCHED_ONE_IN", 4)
    monkeypatch.setattr(linear_choice, "SMALLEST_WEIGHT", 0)
    monkeypatch.setattr(linear_choice, "SMALLEST_PRODUCT", 0)


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.spare = (nn.Linear(32, 32) for _ in range(3))
        self.modes, self.more = [], lambda gate, y: y

    def product(self, x):
        return self.q(x) * self.k(x).sigmoid()

    def forward(self, x):
        self.modes.append(mode_count())
        return self.more(self, self.product(x.tanh()))


class Block(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.gate, self.call = Gate(), call

    def forward(self, x):
        return self.call(self.gate, x).cos()


def prepared(device, recipe="int8", call=lambda gate, x: gate(x)):
    x = torch.randn(3, 32, device=device, requires_grad=True)
    model = nn.Sequential(Block(call)).to(device)
    qatsync.prepare(model, x.detach(), recipe)
    model[0].gate.modes.clear()
    return model, model[0].gate, x


def results(model, x):
    y = model(x)
    leaves = [x, *(p for p in model.parameters() if p.requires_grad)]
    return y, torch.autograd.grad(y.square().sum(), leaves, allow_unused=True)


def assert_as_if_watched(model, x):
    twin = copy.deepcopy(model)
    model(x)
    torch.testing.assert_close(results(model, x), results(twin, x), rtol=0, atol=0)
    torch.testing.assert_close(model._qatsync_pending, twin._qatsync_pending, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", ["int8", "int4-weight-only"])
def test_the_results_are_those_of_a_watched_forward(device, recipe):
    model, gate, x = prepared(device, recipe)
    assert_as_if_watched(model, x)
    assert gate.modes == [1, 0]


@pytest.mark.parametrize("dropout", [0.0, 1.0])
def test_lora_joins_its_weight(device, dropout):
    model, gate, x = prepared(device, "int4-weight-only")
    config = LoraConfig(target_modules=["q"], init_lora_weights=False, lora_dropout=dropout)
    assert_as_if_watched(get_peft_model(model, config), x)
    assert gate.modes == [1, 0]


@pytest.mark.parametrize(
    "call",
    [
        lambda gate, x: checkpoint(gate, x, use_reentrant=False),
        lambda gate, x: checkpoint(lambda z: gate.q(z) * gate.k(z), x, use_reentrant=False),
        lambda gate, x: gate.product(x),
    ],
    ids=["checkpointed module", "checkpointed function", "method"],
)
def test_other_ways_to_call(device, call):
    model, _, x = prepared(device, call=call)
    assert_as_if_watched(model, x)


def test_a_layer_in_a_branch_that_the_example_did_not_take(device):
    model, gate, x = prepared(device)
    gate.more = lambda gate, y: gate.spare(y)
    assert_as_if_watched(model, x)
    assert gate.modes == [1, 0]


def test_a_product_with_another_modules_weight_warns_when_it_is_next_watched(device):
    model, gate, x = prepared(device)
    model(x)
    gate.more = lambda gate, y: F.linear(y, gate.q.weight)
    with pytest.warns(UserWarning, match="gate was not met by prepare"):
        [model(x) for _ in range(4)]
    assert gate.modes == [1, 0, 0, 0, 1]


def test_a_norm_that_prepare_did_not_meet_stays_watched(device):
    model, gate, x = prepared(device)
    gate.more = lambda gate, y: F.batch_norm(y, None, None, training=True)
    [model(x) for _ in range(3)]
    assert gate.modes == [1, 1, 1]


def test_a_sharded_module_stays_among_the_callers_of_its_layers(device):
    model, gate, x = prepared(device)
    gate.__class__ = type("Sharded", (FSDPModule, Gate), {})  # as fully_shard does
    callers = []
    gate.more = lambda gate, y: (callers.append((modes.current() or modes.resting()).module), y)[1]
    model(x), model(x)
    assert (gate.modes, callers) == ([1, 0], [gate, gate])


def test_an_error_leaves_no_mode_behind(device):
    model, gate, x = prepared(device)
    model(x)
    gate.more = lambda gate, y: gate.q(y[:, :1])
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(x)
    assert gate.modes == [1, 0]
    assert (mode_count(), modes.resting()) == (0, None)


def test_compiled_modules_share_a_frame_and_still_warn(device, monkeypatch):
    model, gate, x = prepared(device)
    twin, shares, answers = copy.deepcopy(model), unwatched.shares_frame, []

    def noted(*args):
        answers.append(shares(*args))
        return answers[-1]

    monkeypatch.setattr(unwatched, "shares_frame", noted)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results(compiled, x), results(twin, x))
    assert answers == [True] * 3 + [False] * 2  # the block, its gate and `product`; q and k
    gate.more = lambda gate, y: F.linear(y, gate.q.weight)
    with pytest.warns(UserWarning, match="was not met by prepare"):
        compiled(x)
