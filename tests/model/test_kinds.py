"""Every promised kind of model, through the whole life of a prepared one."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn

import qatsync
from qatsync._torch_private import tree_map
from tests.models import KINDS, Dynamic, logits, relative_error, step

pytestmark = pytest.mark.filterwarnings("error:qatsync")


def run(model, inputs):
    with torch.no_grad():
        return logits(model(*inputs[0], **inputs[1]))


def warmed(kind):
    """Untrained batch norms let the signal die out in eval mode, so give them statistics."""
    model = kind.build().train()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    run(model, kind.inputs(16, 1))
    return model


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize("name", KINDS)
def test_life_cycle(name, target):
    kind = KINDS[name]
    model = warmed(kind)
    original, inputs = copy.deepcopy(model).eval(), kind.inputs(4, 1)
    more = [-torch.ones(2, 1, 8)] if name == "dynamic" else []
    assert qatsync.prepare(model, kind.example(), target=target, more_examples=more) is model
    assert type(model) is type(original)
    assert inspect.signature(model.forward) == inspect.signature(original.forward)
    assert set(original.state_dict()) < set(model.state_dict())
    assert qatsync.summary(model).quantized_share > 0.75

    with qatsync.calibrate(model):
        for batch in (inputs, *[((x,), {}) for x in more]):
            run(model, batch)
    model.eval()
    with qatsync.disabled(model):
        torch.testing.assert_close(run(model, inputs), run(original, inputs), rtol=0, atol=1e-6)
    # Random weights amplify rounding by the layer, so only shallow models stay close.
    deep = "net" in name
    assert 0 < relative_error(run(model, inputs), run(original, inputs)) < (1 if deep else 0.1)

    before = qatsync.ranges(model)
    args, kwargs = kind.inputs(3, 2)
    step(model.train(), *args, **kwargs)
    assert qatsync.ranges(model) != before
    unused = [n for n, p in model.named_parameters() if p.grad is None and "negative" not in n]
    assert not unused

    fresh = qatsync.prepare(kind.build(), kind.example(), target=target, more_examples=more)
    fresh.load_state_dict(model.state_dict())
    copies = [fresh, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    expected = run(model.eval(), inputs)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    for other in copies:
        assert torch.equal(run(other.eval(), inputs), expected)


def test_gpt2_keeps_its_weights_tied_and_generates():
    kind = KINDS["gpt2"]
    model = qatsync.prepare(kind.build(), kind.example()).eval()
    assert model.lm_head.weight is model.transformer.wte.weight
    prompt = kind.example(1)["input_ids"]
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "pad_token_id": 0}
    cached = model.generate(prompt, **options)
    assert cached.shape == (1, 13)
    assert torch.equal(cached, model.generate(prompt, use_cache=False, **options))


def test_attention_quantizes_both_projections():
    kind = KINDS["attention"]
    model = qatsync.prepare(kind.build(), kind.example())
    assert list(qatsync.ranges(model)) == ["attention:linear.in", "attention:linear#1.in"]


def test_an_unreached_layer_has_state_and_starts_to_use_it():
    model = qatsync.prepare(Dynamic(), torch.ones(2, 8))
    shapes = {key: value.shape for key, value in model.state_dict().items()}
    assert qatsync.ranges(model)["negative:linear.in"] == (0, 0)
    step(model, torch.linspace(-3, 1, 16).view(2, 8))
    assert qatsync.ranges(model)["negative:linear.in"] == (-3, 1)
    assert {key: value.shape for key, value in model.state_dict().items()} == shapes


@pytest.mark.cuda
@pytest.mark.parametrize("precision", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["mobilenet_v3", "vit", "gru", "encoder_layer", "bert", "gpt2"])
def test_training_on_a_gpu(name, precision):
    if name in ("bert", "gpt2"):
        pytest.importorskip("transformers")
    kind = KINDS[name]
    args, kwargs = tree_map(lambda tensor: tensor.cuda(), kind.inputs(8, 1))
    model = kind.build().cuda()
    random_state = torch.cuda.get_rng_state()
    qatsync.prepare(model, kwargs or args)
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    with qatsync.calibrate(model, "percentile"):
        model(*args, **kwargs)
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=1e-3), []
    for _ in range(12):
        optimizer.zero_grad()
        with torch.autocast("cuda", precision, enabled=precision is not None):
            loss = (logits(model(*args, **kwargs)).float() - 1).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    assert model.qatsync_ranges.is_cuda
    assert model.qatsync_ranges.isfinite().all()
    assert model.qatsync_updates.max() == 13


@pytest.mark.parametrize("batch_first", [False, True])
def test_torchs_fused_encoder_path_does_not_bypass_quantization(batch_first):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first).eval()
    padding = torch.arange(6) >= torch.tensor([[6], [4], [5], [6], [3], [6]])
    example = {"src": torch.randn(6, 6, 16), "src_key_padding_mask": padding}
    expected = model(**example)
    with_gradients = qatsync.prepare(model, example)(**example)
    assert torch.equal(run(model, ((), example)), with_gradients)
    assert 1e-3 < relative_error(with_gradients, expected) < 0.05


def test_cross_attention_with_other_key_and_value_sizes():
    model = nn.MultiheadAttention(16, 2, kdim=8, vdim=4)
    example = torch.randn(5, 2, 16), 100 * torch.randn(7, 2, 8), torch.randn(7, 2, 4) / 100
    assert len(qatsync.ranges(qatsync.prepare(model, example))) == 4


def test_gpt2_quantizes_the_tokens_of_a_cached_step_like_any_others():
    kind = KINDS["gpt2"]
    ids = kind.example()["input_ids"]
    model = qatsync.prepare(kind.build(), ids).eval()
    cache = model(ids[:, :-1], use_cache=True).past_key_values
    last = model(ids[:, -1:], past_key_values=cache).logits
    assert relative_error(last, model(ids).logits[:, -1:]) < 1e-3


def test_save_pretrained_keeps_the_ranges(tmp_path):
    from safetensors.torch import load_file

    kind, inputs = KINDS["bert"], KINDS["bert"].inputs(2, 1)
    model = qatsync.prepare(kind.build(), kind.example()).eval()
    with pytest.warns(UserWarning, match="writes the unrounded weights"):
        model.save_pretrained(tmp_path)
    fresh = qatsync.prepare(type(model).from_pretrained(tmp_path), kind.example())
    fresh.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert torch.equal(run(fresh, inputs), run(model, inputs))


def test_a_deleted_model_is_freed():
    model = qatsync.prepare(Dynamic(), torch.ones(2, 8))
    step(model, torch.ones(2, 8))
    weight = weakref.ref(model.head.weight)
    del model
    gc.collect()
    assert weight() is None
