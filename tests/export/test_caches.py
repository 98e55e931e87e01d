"""A decoder's file takes and returns its key-value cache, at any length."""

import pytest
import torch
import transformers
from torch import nn

import qatsync
from tests.export.helpers import Net, assert_same, calibrated, call

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def _decoder(family, recipe="int4-weight-only", **options):
    config = transformers.AutoConfig.for_model(family, **SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    return calibrated(model, {"input_ids": torch.randint(64, (2, 8))}, recipe)


def _step(model, batch, cached, new, has_mask):
    cache = call(model, torch.randint(64, (batch, cached))).past_key_values
    mask = {"attention_mask": torch.ones(batch, cached + new).long()} if has_mask else {}
    return {"input_ids": torch.randint(64, (batch, new)), "past_key_values": cache, **mask}


def _slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "options", "has_mask"),
    [
        ("llama", {"intermediate_size": 32, "num_key_value_heads": 1}, True),
        _slow("gpt2", {"num_hidden_layers": 2}, False),
        _slow(
            "mistral",
            {"intermediate_size": 32, "num_key_value_heads": 2, "sliding_window": 6},
            True,
        ),
    ],
)
def test_decoding_step_by_step_gives_the_logits_of_one_pass(family, options, has_mask, ship):
    model = _decoder(family, **options)
    file = ship(model, _step(model, 1, 4, 1, has_mask))
    tokens, mask = torch.randint(64, (3, 12)), torch.ones(3, 12).long()
    mask[0, : 2 * has_mask] = 0
    cache, logits = None, []
    for start, stop in (0, 3), (3, 4), (4, 11), (11, 12):
        more = {"attention_mask": mask[:, :stop]} if has_mask else {}
        output = file(input_ids=tokens[:, start:stop], past_key_values=cache, **more)
        cache = output.past_key_values
        logits.append(output.logits)
    expected = call(model, {"input_ids": tokens, "attention_mask": mask}).logits
    torch.testing.assert_close(torch.cat(logits, 1)[mask.bool()], expected[mask.bool()])
    step = _step(model, 2, 2, 2, has_mask)
    torch.testing.assert_close(file(**step).logits, call(model, step).logits)


def test_a_cache_of_plain_tensors_is_no_image(ship):
    def forward(net, x, past, image):
        present = torch.cat([past, net.key(x)[:, None]], 2)
        return present.sum(2) + image.mean(), present

    def inputs(new, cached):
        return torch.randn(2, new, 4), torch.randn(2, 1, cached, 4), torch.randn(2, 1, 5, 4)

    model = calibrated(Net(forward, key=nn.Linear(4, 4)), inputs(3, 5))
    file = ship(model, inputs(3, 5))
    for new, cached in (1, 9), (7, 0):
        assert_same(file, model, inputs(new, cached))
    assert file.session.get_inputs()[2].shape[1:] == [1, 5, 4]


def test_caches_that_a_file_cannot_start_from(path):
    model = _decoder("mistral", intermediate_size=32, num_key_value_heads=2, sliding_window=3)
    step = _step(model, 1, 5, 1, has_mask=False)
    with pytest.raises(ValueError, match="dropped tokens that left its sliding window"):
        qatsync.export(model, step, path)
    with pytest.raises(ValueError, match="cache is empty"):
        qatsync.export(model, step | {"past_key_values": transformers.DynamicCache()}, path)
