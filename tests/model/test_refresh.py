"""Changing a prepared model, and turning it back."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

import qatsync
from tests.model.helpers import (
    Net,
    assert_same,
    calibrated,
    conv,
    images,
    notices,
    snapshot,
    trained_norm,
)
from tests.models import KINDS, Residual, logits, relative_error, step


class Block(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.conv, self.norm, self.act = conv(), trained_norm(), act

    def forward(self, x):
        return self.act(self.norm(self.conv(x)))

    def forward_fused(self, x):
        return self.act(self.conv(x))


def fuse_by_identity(block):
    block.conv, block.norm = fuse_conv_bn_eval(block.conv, block.norm), nn.Identity()


def fuse_by_deleting(block):
    fused = fuse_conv_bn_eval(block.conv, block.norm)
    block.conv.weight.data, block.conv.bias.data = fused.weight.data, fused.bias.data
    del block.norm
    block.forward = block.forward_fused


def blocks(**options):
    act = nn.SiLU()
    model = nn.Sequential(Block(act), Block(act), Block(nn.Identity()), Block(nn.ReLU()), conv())
    return calibrated(model.eval(), images(32), **options)


@pytest.mark.parametrize("fuse", [fuse_by_identity, fuse_by_deleting])
@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize("recipe", ["int8", "w4a4"])
def test_fused_layers_keep_every_range(fuse, target, recipe):
    model, x = blocks(target=target, recipe=recipe), images()
    before, expected = qatsync.ranges(model), model(x)
    for block in model[:4]:
        fuse(block)
    with notices() as messages:
        assert qatsync.refresh(model, torch.zeros_like(x)) == []
        actual = model(x)
    assert not messages
    assert list(qatsync.ranges(model).values()) == list(before.values())
    assert relative_error(actual, expected) < 0.01
    assert qatsync.summary(model).quantized_share == 1


@pytest.mark.parametrize("fuse", [fuse_by_identity, fuse_by_deleting])
def test_fusing_without_a_refresh_gets_one_warning(fuse):
    model = blocks()
    for block in model[:4]:
        fuse(block)
    with notices() as messages:
        model(images())
        model(images())
    (message,) = messages
    assert "0.norm" in message
    assert "qatsync.refresh" in message


@pytest.mark.filterwarnings("error:qatsync")
def test_a_copied_layer_observes_for_the_model_that_it_joins():
    model = calibrated(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.rand(8, 4))
    model[0] = copy.deepcopy(model[0])
    step(model.train(), torch.full((2, 4), 100.0))
    assert qatsync.ranges(model)["0:linear.in"][1] > 1.5


def test_merged_branches_keep_the_ranges_around_them():
    def branches(m, x):
        return m.merged(x) if hasattr(m, "merged") else m.left(x) + m.right(x)

    middle = Net(branches, left=conv(), right=conv())
    model, x = calibrated(nn.Sequential(middle, conv()).eval(), images(32)), images()
    before, expected = qatsync.ranges(model), model(x)
    middle.merged = conv()
    for name, parameter in middle.merged.named_parameters():
        parameter.data = getattr(middle.left, name).data + getattr(middle.right, name).data
    del middle.left, middle.right
    assert qatsync.refresh(model, x) == []
    assert qatsync.ranges(model) == {
        "0.merged:conv.in": before["0.left:conv.in"],
        "0.merged:conv.out": before["0:add.out"],
        "1:conv.out": before["1:conv.out"],
    }
    assert relative_error(model(x), expected) < 0.05


def test_merged_adapters_keep_the_ranges_of_their_layers():
    import peft

    kind = KINDS["bert"]
    config = peft.LoraConfig(r=2, target_modules=["query", "value"], init_lora_weights=False)
    model, example = peft.inject_adapter_in_model(config, kind.build()).eval(), kind.example()
    qatsync.prepare(model, example)
    with qatsync.calibrate(model):
        model(**example)
    before = qatsync.ranges(model)
    for attention in [m for m in model.modules() if hasattr(m, "query")]:
        for name in ("query", "value"):
            getattr(attention, name).merge()
            setattr(attention, name, getattr(attention, name).base_layer)
    assert qatsync.refresh(model, example) == []
    assert set(qatsync.ranges(model).values()) <= set(before.values())
    assert not any("lora" in name or "base_layer" in name for name in qatsync.ranges(model))


def two_heads():
    def forward(m, x):
        y = m.act(m.body(x))
        return m.first(y), m.second(y)

    parts = {"body": conv(), "act": nn.ReLU(), "first": conv(), "second": conv()}
    return calibrated(Net(forward, **parts).eval(), images(32))


def _prune(model):
    model.first.weight = nn.Parameter(model.first.weight[:2])
    model.first.bias = nn.Parameter(model.first.bias[:2])


HEADS = ["first:conv.out", "second:conv.out"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda m: None, []),
        (lambda m: setattr(m, "first", conv()), HEADS[:1]),
        (_prune, HEADS[:1]),
        (lambda m: setattr(m, "body", conv()), ["act:relu.out", *HEADS]),
        (lambda m: setattr(m, "act", nn.Identity()), ["body:conv.out", *HEADS]),
        (lambda m: setattr(m, "act", nn.ReLU(inplace=True)), []),
        (lambda m: setattr(m, "first", nn.Sequential(nn.Dropout(), m.first).eval()), []),
    ],
    ids=["nothing", "head", "pruned", "stem", "no relu", "same relu", "dropout"],
)
def test_sites_that_see_other_tensors_are_named(change, expected):
    model = two_heads()
    before = qatsync.ranges(model)
    change(model)
    with notices() as messages:
        assert qatsync.refresh(model, images()) == expected
    assert len(messages) == bool(expected)
    for row, (name, span) in enumerate(qatsync.ranges(model).items()):
        assert (span in before.values()) == (name not in expected)
        assert bool(model.qatsync_updates[row]) == (name not in expected)


def _stages():
    """Each stage shrinks its input, so any that is taken out leaves the later ranges too narrow."""
    model = nn.Sequential(*(nn.Sequential(conv(), trained_norm(), nn.ReLU()) for _ in range(4)))
    for layer, norm, _ in model:
        layer.bias.data.zero_()
        norm.reset_parameters()
        norm.weight.data.fill_(0.1)
    return calibrated(model.eval(), images(32))


def _hook(model):
    model[1][2].register_forward_hook(lambda _, __, output: output * 5)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.__setitem__(1, nn.Identity()),
        lambda m: m.__delitem__(1),
        lambda m: m.__delitem__(2),
        lambda m: m[1].__setitem__(0, nn.Identity()),
        lambda m: m[1].__delitem__(2),
        lambda m: m[1].__setitem__(1, nn.Identity()),
        lambda m: m[1][1].weight.data.mul_(20),
        _hook,
    ],
    ids=["identity", "del", "del last but one", "conv", "relu", "norm", "values", "hook"],
)
def test_what_follows_a_removed_layer_or_a_new_op_is_named(change):
    model, x = _stages(), images(32)
    first = qatsync.ranges(model)["0.0:conv.in"]
    change(model)
    with notices() as messages:
        named = qatsync.refresh(model, x)
    assert "qatsync.calibrate" in messages[0]
    assert any(name[0] == "2" for name in named)
    assert qatsync.ranges(model)["0.0:conv.in"] == first
    assert "0.0:conv.in" not in named


def test_a_deleted_layer_is_reported_by_the_first_step():
    model = _stages()
    del model[1]
    with notices() as messages:
        step(model.train(), images())
    assert any("1.0" in message and "qatsync.refresh" in message for message in messages)


def test_a_refreshed_model_is_one_that_was_prepared_so():
    model, x = blocks(recipe="w4a4"), images()
    qatsync.freeze(model)
    fuse_by_identity(model[0])
    qatsync.refresh(model, x)
    fresh = qatsync.prepare(qatsync.unprepare(copy.deepcopy(model)), x, "w4a4")
    fresh.load_state_dict(model.state_dict())
    assert step(model.train(), x) == step(fresh.train(), x)
    assert_same(model.state_dict(), fresh.state_dict())
    assert not model[1].norm.training


def test_a_failed_refresh_changes_nothing():
    model, x = blocks(), images()
    qatsync.freeze(model.train())
    before, expected = snapshot(model), model(x)
    with pytest.raises(ValueError, match="the example does not fit"):
        qatsync.refresh(model, torch.randn(3))
    assert_same((model.state_dict(), model(x)), (before, expected))
    qatsync.unfreeze(model)
    assert model[0].norm.training


@pytest.mark.parametrize("action", [qatsync.unprepare, lambda m: qatsync.refresh(m, images())])
def test_neither_works_inside_a_block(action):
    model = blocks()
    with qatsync.disabled(model), pytest.raises(RuntimeError, match=r"inside qatsync\.calibrate"):
        action(model)


@pytest.mark.parametrize("name", ["mobilenet_v2", "vit", "gpt2", "lstm"])
def test_unprepare_leaves_no_trace(name):
    kind = KINDS[name]
    model, (args, kwargs) = kind.build(), kind.inputs(2, 1)
    plain = copy.deepcopy(model)
    qatsync.prepare(model, kwargs or args, "w4a4")
    step(model, *args, **kwargs)
    qatsync.freeze(model)
    assert qatsync.unprepare(model) is model
    for own, other in zip(model.modules(), plain.modules(), strict=True):
        assert vars(own).keys() <= {*vars(other), "_is_hf_initialized"}
        assert own.training
    torch.save(model, file := io.BytesIO())
    assert b"qatsync" not in file.getvalue()
    plain.load_state_dict(model.state_dict())
    assert_same(logits(model.eval()(*args, **kwargs)), logits(plain.eval()(*args, **kwargs)))
    step(model.train(), *args, **kwargs)


def test_unprepare_reaches_wrapped_forwards_and_modules_that_left():
    model, x = Residual().eval(), images()
    plain = copy.deepcopy(model)
    inner, head = calibrated(model, x).forward, model.head
    model.forward = lambda x: inner(x)
    model.head = nn.Identity()
    qatsync.unprepare(model)
    assert_same(head(model(x)), plain(x))
    assert b"qatsync" not in pickle.dumps(head)


def test_a_model_can_be_prepared_again_in_another_way():
    model, x = Residual().eval(), images()
    fresh = qatsync.prepare(copy.deepcopy(model), x, "w4a8", target="tensorrt")
    qatsync.prepare(qatsync.unprepare(calibrated(model, x)), x, "w4a8", target="tensorrt")
    assert step(model.train(), x) == step(fresh.train(), x)
    assert_same(model.state_dict(), fresh.state_dict())


def test_summary_follows_replaced_forwards_and_new_layers():
    model = calibrated(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), torch.randn(8, 4))
    inner = model[0].forward
    model[0].forward = lambda x: inner(x)
    model[1].forward = lambda x: F.linear(x, model[1].weight)
    model.append(nn.Linear(4, 4))
    assert list(qatsync.summary(model).left_in_float) == ["1:linear", "3.weight"]
    qatsync.refresh(model, torch.randn(8, 4))
    assert not qatsync.summary(model).left_in_float
