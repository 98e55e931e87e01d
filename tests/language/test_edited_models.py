"""Edits to a model that its config does not record, and that a loader therefore loses."""

import pytest
import torch

import qatsync
from tests.language.helpers import EXAMPLE, byte_level_tokenizer, logits, prepared, tiny


@pytest.mark.filterwarnings("error:qatsync")
@pytest.mark.parametrize("target", ["llama.cpp", "vllm"])
def test_a_module_that_the_config_does_not_describe_is_named(target, tmp_path):
    message = r"trained in model\.layers\.0\.mlp\.act_fn: the model runs ReLU\.forward"
    model = tiny()
    model.model.layers[0].mlp.act_fn = torch.nn.ReLU()
    with pytest.warns(UserWarning, match=message):
        qatsync.prepare(model, EXAMPLE, "w4a16", target=target)
    with pytest.warns(UserWarning, match=message):
        qatsync.export(model, EXAMPLE, tmp_path / "model", tokenizer=byte_level_tokenizer())


def test_a_setting_that_the_config_does_not_give_is_named():
    model = tiny()
    model.model.norm.variance_epsilon = 0.5
    with pytest.warns(UserWarning, match=r"in model\.norm: .* with variance_epsilon=0\.5 there"):
        qatsync.prepare(model, EXAMPLE, "w4a16", target="llama.cpp")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda inner: inner.rotary_emb.inv_freq.mul_(0.1), "rotary_emb: .* its own inv_freq"),
        (lambda inner: vars(inner.layers[0].self_attn).update(is_causal=False), "is_causal=False"),
        (lambda inner: vars(inner.layers[0].self_attn).update(scaling=1), "scaling=1 "),
    ],
)
def test_a_changed_buffer_or_switch_is_named(edit, message):
    model = tiny()
    edit(model.model)
    with pytest.warns(UserWarning, match=message):
        qatsync.prepare(model, EXAMPLE, "w4a16", target="vllm")


@pytest.mark.parametrize(
    "edit",
    [
        lambda module: module.register_forward_hook(lambda module, args, y: 3 * y),
        lambda module: module.register_forward_pre_hook(lambda module, args: 3 * args[0]),
        lambda module: vars(module).update(forward=torch.tanh),
    ],
)
def test_export_names_a_hook_or_a_patched_forward(edit, tmp_path):
    model = tiny()
    edit(model.model.layers[0].mlp.act_fn)
    qatsync.prepare(model, EXAMPLE, "w4a16", target="vllm")
    with pytest.warns(UserWarning, match=r"layers\.0\.mlp\.act_fn has a forward hook or a patched"):
        qatsync.export(model, EXAMPLE, tmp_path / "model", tokenizer=byte_level_tokenizer())


@pytest.mark.filterwarnings("error:qatsync")
def test_what_ordinary_use_changes_is_no_edit(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 8.0}
    stretching = prepared("w4a16", "vllm", rope_parameters=rope, max_position_embeddings=16)
    logits(stretching, torch.zeros(1, 64, dtype=torch.long))
    used = prepared("w4a16", "vllm").bfloat16()
    used.gradient_checkpointing_enable()
    used.enable_input_require_grads()
    used(**EXAMPLE, output_hidden_states=True)
    for index, model in enumerate([stretching, used]):
        path = qatsync.export(
            model, EXAMPLE, tmp_path / str(index), tokenizer=byte_level_tokenizer()
        )
        assert (path / "config.json").exists()
