"""Inside ``cached`` each weight is rounded once, and no result changes."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import qatsync
from qatsync.backends import dispatch
from qatsync.interception import modes
from tests.models import Residual


@pytest.fixture
def roundings(monkeypatch):
    seen, original = [], dispatch.layer_parameters
    monkeypatch.setattr(dispatch, "layer_parameters", lambda *a: (seen.append(1), original(*a))[1])
    return seen


def prepared(recipe="int8"):
    x = torch.randn(4, 3, 6, 6)
    return qatsync.prepare(Residual(), x, recipe).eval(), x


@pytest.mark.parametrize("recipe", ["int8", "w4a4", "int4-weight-only"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_each_weight_is_rounded_once_and_only_inside_the_block(roundings, recipe, mode):
    model, x = prepared(recipe)
    with mode():
        expected = model(x), model(2 * x)
        layers = len(roundings) // 2
        with qatsync.cached(model), qatsync.cached(nn.Sequential(model)):
            torch.testing.assert_close((model(x), model(2 * x)), expected, rtol=0, atol=0)
        assert len(roundings) == 3 * layers > 0
        model.head.weight.data.neg_()
        assert not torch.equal(model(x), expected[0])


def stepped(model, x):
    with torch.enable_grad():
        model.train()(x).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1, fused=True).step()


def calibrated(model, x):
    with qatsync.calibrate(model):
        model(3 * x)


CHANGES = {
    "weight": lambda model, x: model.conv.weight.neg_(),
    "new data": lambda model, x: setattr(model.head.weight, "data", -model.head.weight),
    "new parameter": lambda model, x: setattr(model.head, "bias", nn.Parameter(torch.ones(4))),
    "norm": lambda model, x: model.norm.running_var.mul_(4),
    "live forward": lambda model, x: model.train()(5 * x),
    "step": stepped,
    "calibration": calibrated,
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_inside_the_block_is_followed(change):
    model, x = prepared("w4a4" if change == "step" else "int8")
    with qatsync.cached(model):
        before = model(x)
        CHANGES[change](model, x)
        after = model.eval()(x)
    assert torch.equal(after, model(x))
    assert not torch.equal(after, before)


def test_autocast_and_a_forward_without_gradients_leave_nothing_for_the_next():
    model, x = prepared()
    twin = copy.deepcopy(model)
    with qatsync.cached(model):
        with torch.no_grad(), torch.autocast("cpu"):
            model(x)
        model(x).sum().backward()
    twin(x).sum().backward()
    assert torch.equal(model.conv.weight.grad, twin.conv.weight.grad)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_gradients_of_several_forwards_and_backwards(checkpointed):
    def loop(model):
        run = (lambda x: checkpoint(model, x, use_reentrant=False)) if checkpointed else model
        for _ in range(2):
            (run(x) * run(2 * x)).sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    model, x = prepared("w4a4")
    expected = loop(copy.deepcopy(model))
    with qatsync.cached(model):
        torch.testing.assert_close(loop(model), expected, rtol=1e-4, atol=1e-5)


class Sliced(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.rnn = nn.MultiheadAttention(8, 2), nn.GRU(8, 8)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))

    def forward(self, x):
        return self.normed(self.rnn(self.attention(x, 2 * x, 3 * x)[0])[0])

    def generate(self, x, steps):
        for _ in range(steps):
            x = self(x)
        return x


@torch.no_grad()
def test_generate_rounds_once_whatever_is_a_parameter_or_a_part_of_one(roundings):
    x = torch.randn(3, 2, 8)
    model = copy.deepcopy(qatsync.prepare(Sliced(), x).eval())
    expected = model(model(model(x)))
    each = (roundings.clear(), model(x), len(roundings))[2]
    assert torch.equal(model.generate(x, steps=3), expected)
    assert len(roundings) == 2 * each + 2  # the weight that forward computes is new each time
    assert "generate" not in vars(qatsync.unprepare(model) or model)


@pytest.mark.parametrize("lora", [False, True])
def test_a_language_model_generates_the_same_logits(roundings, lora):
    import peft
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(50, (1, 4))
    qatsync.prepare(model, {"input_ids": prompt}, "int4-weight-only")
    if lora:
        peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).eval()
    options = {"min_new_tokens": 5, "max_new_tokens": 5, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    logits, once = model.generate(prompt, **options).logits, len(roundings)
    expected = type(model).generate(model, prompt, **options).logits
    torch.testing.assert_close(logits, expected, rtol=0, atol=0)
    assert len(roundings) == 6 * once


@torch.no_grad()
def test_later_forwards_need_no_frames_and_still_follow_changes():
    def in_float():
        with qatsync.disabled(model):
            return model(x)

    def under_autocast():
        with torch.autocast("cpu"):
            return model(x)

    x, seen = torch.randn(3, 64), []
    model = nn.Sequential(nn.Linear(64, 2100), nn.Tanh(), nn.Linear(2100, 4)).eval()
    qatsync.prepare(model, x, "int4-weight-only")
    with torch.enable_grad():
        expected = model(x), under_autocast(), in_float()
    model[1].register_forward_hook(lambda *_: seen.append(modes.current() is None))
    with qatsync.cached(model):
        for _ in range(4):
            assert torch.equal(model(x), expected[0])
        assert seen == [False, False, True, True]
        assert torch.equal(under_autocast(), expected[1])
        model[2].weight.neg_(), model[2].bias.neg_()
        assert torch.equal(model(x), -expected[0])
        assert torch.equal(in_float(), -expected[2])


@pytest.mark.parametrize("recipe", ["int8", "int4-weight-only"])
@torch.no_grad()
def test_merging_and_unmerging_an_adapter_are_followed(recipe):
    """PEFT does both through ``.data``."""
    import peft

    x = torch.randn(3, 32)
    model = qatsync.prepare(nn.Sequential(nn.Linear(32, 4)).eval(), x, recipe)
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(model, config).eval()

    def outputs():
        with model.disable_adapter():
            yield model(x)
        model.merge_adapter()
        yield model(x)
        with model.disable_adapter():
            yield model(x)

    expected = list(outputs())
    with qatsync.cached(model):
        torch.testing.assert_close(list(outputs()), expected)


@torch.inference_mode()
def test_a_state_dict_is_followed_by_a_model_whose_tensors_have_no_versions():
    (model, x), (other, _) = prepared(), prepared()
    with qatsync.cached(model):
        model(x)
        model.load_state_dict(other.state_dict())
        assert torch.equal(model(x), other(x))


def test_misuse():
    with pytest.raises(ValueError, match="not a prepared model"), qatsync.cached(Residual()):
        pass
    with pytest.warns(UserWarning, match="without `with`"):
        qatsync.cached(prepared()[0])
