"""Blocks that are compiled one by one. Each test trains an eager twin beside the model."""

import copy
import pickle

import pytest
import torch
from functorch.compile import make_boxed_func, nop
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import qatsync
from qatsync import Recipe
from qatsync.runtime import guards
from tests.language import helpers as language
from tests.model.helpers import Net, notices
from tests.models import step

pytestmark = pytest.mark.filterwarnings("error:qatsync")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Block(nn.Module):
    """Its sites lie in both modules and a public method, and one module has two uses."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)
        self.twice = nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return self.mix(self.twice(3 * self.twice(x.sin())).tanh()).tanh() + 2 * x

    def mix(self, x):
        return self.down(F.gelu(self.up(x)))


def batches(count=3):
    return [torch.randn(4, 8, dtype=torch.float64, requires_grad=True) for _ in range(count)]


def prepared(recipe="int8", kind=Block, count=3):
    """Each block doubles its input, so that none could do with another's ranges."""
    model = nn.Sequential(*(kind() for _ in range(count))).double()
    return qatsync.prepare(model, batches()[0].detach(), recipe)


def compile_each(model, backend="aot_eager", **options):
    """An eager twin, and what counts the graphs."""
    twin, counter = copy.deepcopy(model), CompileCounterWithBackend(backend)
    for block in model:
        block.compile(backend=counter, **{"fullgraph": True, **options})
    return twin, counter


def assert_train_alike(model, twin, inputs=None):
    for x in inputs or batches():
        assert step(model, x) == pytest.approx(step(twin, x), rel=1e-6)
    ours, theirs = (list(each.state_dict().values()) for each in (model, twin))
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("recipe", ["int8", "w8a8"])
def test_alike_blocks_share_a_graph(recipe):
    twin, counter = compile_each(model := prepared(recipe))
    assert_train_alike(model, twin)
    assert counter.frame_count == 1


def test_learned_ranges_get_their_own_gradients():
    learned = Recipe(qatsync.Weights(4, learned=True), qatsync.Activations(4, learned=True))
    twin, counter = compile_each(model := prepared(learned))
    (x,) = batches(1)
    for each in (model, twin):
        each(x).square().sum().backward()
    assert twin.qatsync_nudges.grad.count_nonzero() > len(twin.qatsync_nudges) / 2
    torch.testing.assert_close(model.qatsync_nudges.grad, twin.qatsync_nudges.grad)
    assert_train_alike(model, twin)
    assert counter.frame_count == 1


def test_a_tuned_state_that_is_loaded_later():
    tuned = copy.deepcopy(model := prepared())
    twin, counter = compile_each(model, "eager")
    assert_train_alike(model, twin, batches(1))
    qatsync.tune(tuned, batches(10), size_budget=0, compute_budget=0, float_if_faster=False)
    for each in (model, twin):
        each.load_state_dict(tuned.state_dict())
    assert model.qatsync_scales.numel()
    assert_train_alike(model, twin)
    assert counter.frame_count == 2


def test_unlike_blocks_stay_under_the_limit_on_graphs():
    model = prepared(Recipe(overrides={"1.up": None, "2.down": None}), count=4)
    twin, counter = compile_each(model, "eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        assert_train_alike(model, twin)
    assert counter.frame_count == 3


class Numbered(Block):
    number = 0

    def forward(self, x):
        return super().forward(x) if self.number >= 0 else self.twice(x) + self.up.weight.sum()


def test_alike_blocks_that_read_their_numbers_stay_under_the_limit_too():
    for number, block in enumerate(model := prepared(kind=Numbered)):
        block.number = number
    twin, counter = compile_each(model, "eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        assert_train_alike(model, twin)
        assert torch._dynamo.config.recompile_limit == 1
    assert counter.frame_count == 3


def test_one_block_that_bypasses_a_layer_is_named():
    compile_each(model := prepared(kind=Numbered), "eager")
    model[1].number = -1
    with notices() as messages:
        for x in batches():
            step(model, x)
    (message,) = (each for each in messages if "training never calls" in each)
    assert "never calls 1.up:linear. " in message


def test_an_error_in_a_block_comes_through_and_training_goes_on():
    twin, _ = compile_each(model := prepared(), fullgraph=False)
    for each in (model, twin):
        with pytest.raises(RuntimeError, match=r"shapes cannot be multiplied|same reduction dim"):
            each[1](torch.ones(4, 7, dtype=torch.float64))
        qatsync.discard_observations(each)
    assert_train_alike(model, twin)


@pytest.mark.parametrize("wrapper", [None, checkpoint_wrapper], ids=["plain", "checkpointed"])
def test_wrapped_blocks_share_a_graph_that_runs_under_no_mode(wrapper):
    twin, modes, graphs = copy.deepcopy(model := prepared()), [], []

    def forward(graph, _):
        graphs.append(graph)
        return make_boxed_func(
            lambda *args: modes.append(torch._C._len_torch_function_stack()) or graph(*args)
        )

    backend = aot_autograd(fw_compiler=forward, bw_compiler=nop)
    for index, block in enumerate(model):
        model[index] = wrapper(block) if wrapper else block
        model[index] = torch.compile(model[index], backend=backend, fullgraph=True)
    assert_train_alike(model, twin)
    assert (len(graphs), modes) == (1, [0] * 9)


def test_eval_mode_freezing_and_disabling():
    twin, counter = compile_each(model := prepared(), "eager")
    (x,) = batches(1)
    assert_train_alike(model, twin)
    with qatsync.disabled(model), qatsync.disabled(twin):
        torch.testing.assert_close(model(x), twin(x))
    torch.testing.assert_close(model.eval()(9 * x), twin.eval()(9 * x))
    assert_train_alike(model.train(), twin.train())
    for each in (model, twin):
        qatsync.freeze(each)
    assert_train_alike(model, twin)
    assert counter.frame_count == 4


class Breaking(Block):
    def forward(self, x):
        def part(x):
            x = self.twice(x.sin())
            torch._dynamo.graph_break()
            return self.twice(3 * x)

        return self.mix(checkpoint(part, x, use_reentrant=False).tanh()).tanh() + 2 * x


class Resuming(Block):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)


def test_unlike_blocks_keep_their_own_plans_after_a_graph_break():
    """What follows the break is one function for all, so only the guards tell them apart."""
    fewer_bits = Recipe(qatsync.Weights(4), qatsync.Activations(4))
    model = prepared(Recipe(overrides={"1.up": fewer_bits, "2.down": None}), kind=Resuming)
    assert_train_alike(model, compile_each(model, "eager", fullgraph=False)[0])


def test_what_cannot_change_has_no_guard(monkeypatch):
    kept, dropped, needed = [], [], guards.needed

    def noted(entries):
        for entry, is_kept in zip(entries, answers := needed(entries), strict=True):
            (kept if is_kept else dropped).append(entry.name)
        return answers

    monkeypatch.setattr(guards, "needed", noted)
    compile_each(model := prepared(), "eager")
    model(batches(1)[0])
    for part in ("_qatsync_member.plan.scope", ".OPS", ".Frame"):
        assert any(part in name for name in dropped)
    assert not [name for name in dropped if "qatsync" not in name or "_this_thread" in name]
    assert any(name.endswith("_qatsync.frozen_ranges") for name in kept)


@pytest.mark.parametrize("options", [{"mode": "default"}, {"options": {"guard_filter_fn": None}}])
def test_a_mode_or_a_filter_of_the_users_own_stands(options, monkeypatch):
    monkeypatch.setattr(guards, "needed", lambda _: pytest.fail("the guards were filtered"))
    model = prepared()
    twin = copy.deepcopy(model)
    for block in model:
        block.compile(backend=lambda graph, _, **__: graph, **options)
    assert_train_alike(model, twin, batches(1))


def test_a_graph_break_inside_a_checkpoint():
    """Backward then recomputes in eager mode, after the block's call has ended."""
    twin, _ = compile_each(model := prepared(kind=Breaking), fullgraph=False)
    assert_train_alike(model, twin)


@pytest.mark.parametrize("frozen", [pytest.param(False, marks=pytest.mark.long), True])
def test_blocks_of_a_cnn(frozen):
    def forward(m, x):
        return m.relu(m.norm(m.b(m.relu(m.a(x)))) + x)

    def parts():
        layers = {"a": nn.Conv2d(3, 3, 1), "b": nn.Conv2d(3, 3, 1)}
        return Net(forward, **layers, norm=nn.BatchNorm2d(3), relu=nn.ReLU())

    inputs = [torch.randn(4, 3, 4, 4, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    model = nn.Sequential(*(parts() for _ in range(4))).double()
    qatsync.freeze(qatsync.prepare(model, inputs[0].detach()), ranges=False, batch_norm=frozen)
    twin, counter = compile_each(model, "eager")
    assert_train_alike(model, twin, inputs)
    assert counter.frame_count == 3  # the first quantizes its input, and the last has no reader


@pytest.mark.parametrize("with_sites", [False, True])
def test_a_module_that_all_blocks_hold(with_sites):
    common = nn.Linear(8, 8) if with_sites else nn.Tanh()

    def kind():
        return Net(
            lambda m, x: m.common(m.own(x.sin())) + 2 * x, own=nn.Linear(8, 8), common=common
        )

    twin, counter = compile_each(model := prepared(kind=kind, count=4), "eager")
    assert_train_alike(model, twin)
    assert counter.frame_count == (4 if with_sites else 2)  # it is named after the first


def test_a_block_and_a_part_of_it():
    def kind():
        return Net(lambda m, x: m.inner(x.sin()) + 2 * x, inner=Block())

    twin, _ = compile_each(model := prepared(kind=kind, count=2), "eager")
    model[1].inner.compile(backend="eager")
    for x in batches(2):
        torch.testing.assert_close(model[1].inner(x), twin[1].inner(x))
        assert_train_alike(model, twin, [x])


def test_copies_and_the_unprepared_model_keep_nothing_of_it():
    twin, _ = compile_each(model := prepared(), "eager")
    assert_train_alike(model, twin, batches(1))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        compile_each(other, "eager")
        assert_train_alike(other, copy.deepcopy(twin))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert b"qatsync" not in pickle.dumps(qatsync.unprepare(model))


def test_a_replaced_forward_is_still_noticed():
    twin, _ = compile_each(model := prepared(), "eager")
    assert_train_alike(model, twin, batches(1))
    model[1].up.forward = lambda x: nn.Linear.forward(model[1].up, x)
    assert "removed or replaced" in str(qatsync.summary(model))


@pytest.mark.long
@pytest.mark.parametrize(("recipe", "kind"), [("w4a16", "llama"), ("w8a8", "mixtral")])
def test_a_language_model_before_and_after_lora(recipe, kind):
    peft = pytest.importorskip("peft")
    model = language.prepared(recipe, "vllm", kind, num_hidden_layers=3, use_cache=False)
    twin, counter = copy.deepcopy(model), CompileCounterWithBackend("eager")
    for layer in model.model.layers:
        layer.compile(backend=counter, fullgraph=True)
    for graphs in (1, 3):  # with LoRA, the first layer's input needs no gradient
        with notices() as messages:  # such as that training never calls a layer
            for each in (model, twin):
                language.train(each)
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
        assert (counter.frame_count, messages) == (graphs, [])
        for each in (model, twin) if graphs == 1 else ():
            torch.manual_seed(0)
            peft.get_peft_model(each, peft.LoraConfig(target_modules=["q_proj", "o_proj"]))


@pytest.mark.long
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_inductor(device):
    """In float32, with an odd number of sites, every other block's ranges are not aligned."""
    model = prepared(Recipe(overrides={"*.up": None})).float().to(device)
    assert len(model.qatsync_ranges) == 9
    twin, counter = compile_each(model, "inductor")
    for x in batches():
        x = x.detach().float().to(device).requires_grad_()
        assert step(model, x) == pytest.approx(step(twin, x), rel=1e-3)
    torch.testing.assert_close(model.qatsync_ranges, twin.qatsync_ranges, rtol=1e-2, atol=1e-3)
    assert counter.frame_count == 1
