from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F

import qatsync
from qatsync import Recipe, Weights
from qatsync.runtime.experts import ExpertsFrame
from tests.language.helpers import IDS, error, logits, prepared, tiny, train
from tests.language.test_compressed_tensors import exported, loaded
from tests.language.test_lora import adapted, assert_merging_changes_nothing

pytestmark = pytest.mark.filterwarnings("error:qatsync")
IMPLEMENTATIONS = ["eager", "batched_mm", "grouped_mm"]
MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},  # its matrices are transposed
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 64},
}


def mixture(kind="mixtral", recipe="w4a16", target="onnxruntime", **settings):
    return prepared(recipe, target, kind, **MIXTURES[kind] | settings)


def with_rounded_weights(plain, model):
    weights = {w.name: w.dequantize() for w in qatsync.quantized_weights(model)}
    assert not plain.load_state_dict(weights, strict=False).unexpected_keys
    return plain


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("seen", IMPLEMENTATIONS)
def test_every_implementation_uses_the_rounded_experts(kind, seen):
    model = mixture(kind, experts_implementation=seen)
    summary = qatsync.summary(model)
    assert [name for name in summary.left_in_float if "expert" in name and "bias" not in name] == []
    assert sum("router" in why for why in summary.left_in_float.values()) == 1
    assert summary.quantized_share > 0.9
    plain = with_rounded_weights(tiny(kind, **MIXTURES[kind]), model)
    for used in IMPLEMENTATIONS:
        for each in model, plain:
            each.set_experts_implementation(used)
        for ids in IDS, IDS[:1, :1]:  # with one token, most experts get none
            assert torch.equal(logits(model, ids), logits(plain, ids))


def output_and_gradient(model, seed):
    experts = model.model.layers[0].mlp.experts
    torch.manual_seed(seed)
    y = experts(torch.randn(3, 64), torch.tensor([[0, 1], [1, 3], [0, 1]]), torch.rand(3, 2))
    (gradient,) = torch.autograd.grad(y.square().sum(), experts.down_proj)
    assert gradient.flatten(1).any(1).tolist() == [True, True, False, True]
    return y.detach(), gradient


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_inputs_and_gradients_agree_between_implementations(kind):
    eager, *others = (mixture(kind, "w8a8", experts_implementation=i) for i in IMPLEMENTATIONS)
    for other in others:
        errors = sorted(
            max(map(error, output_and_gradient(other, seed), output_and_gradient(eager, seed)))
            for seed in range(7)
        )
        # They sum in different orders, so now and then a value near a tie gets the next code.
        assert errors[4] < 1e-5
        assert errors[-1] < 1e-2


PRODUCTS = {
    "linear": lambda x, w: torch.stack([F.linear(x[e], w[e]) for e in range(3)]),
    "iterated": lambda x, w: torch.stack([a @ b.T for a, b in zip(x, w, strict=True)]),
    "bmm": lambda x, w: torch.bmm(x, w.transpose(1, 2)),
    "weight first": lambda x, w: (w @ x.mT).mT,
    "einsum": lambda x, w: torch.einsum("eoi,eti->eto", w, x),
}


class Stack(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.product = product
        self.w = nn.Parameter(torch.randn(3, 8, 32) * torch.tensor([1, 1e-3, 1e3]).view(3, 1, 1))

    def forward(self, x):
        return PRODUCTS[self.product](x, self.w)


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize(
    "recipe", ["w8a8", Recipe(Weights(4, "group", 16, True), None, experts=True)]
)
def test_each_matrix_computes_as_a_linear_layer_would(product, recipe):
    x = torch.randn(3, 5, 32)
    model = qatsync.prepare(Stack(product), x, recipe)
    (weight,) = qatsync.quantized_weights(model)
    assert (weight.name, weight.codes.shape) == ("w", (3, 8, 32))
    assert str(qatsync.summary(model)).startswith("1 layers are quantized, with 100.0%")
    for index, matrix in enumerate(model.w):
        layer = nn.Linear(32, 8, bias=False)
        layer.weight.data = matrix.data
        qatsync.prepare(layer, x[index], recipe)
        assert error(model(x)[index], layer(x[index])) < 1e-6
        assert torch.equal(
            weight.dequantize()[index], next(qatsync.quantized_weights(layer)).dequantize()
        )


def test_static_ranges_calibrate_and_the_stack_ships_as_onnx(tmp_path):
    x = torch.randn(3, 5, 32)
    model = qatsync.prepare(Stack("bmm"), x, Recipe(experts=True)).eval()
    with qatsync.calibrate(model):
        model(2 * x)
    assert qatsync.ranges(model) == {":experts.in": (2 * x.min().item(), 2 * x.max().item())}
    assert error(qatsync.load(qatsync.export(model, x, tmp_path / "m.onnx"))(x), model(x)) < 1e-5


def test_an_older_recipe_keeps_its_sites_and_says_what_it_leaves():
    with pytest.warns(UserWarning, match="leaves the experts in float"):
        model = mixture(recipe="int4-weight-only")
    names = [weight.name for weight in qatsync.quantized_weights(model)]
    assert "model.layers.0.mlp.gate.weight" in names
    assert not [name for name in names if "experts" in name]
    x = torch.randn(3, 5, 32)
    by_constants = qatsync.prepare(Stack("linear"), x, "int8")
    assert (len(qatsync.ranges(by_constants)), qatsync.summary(by_constants).left_in_float) == (
        3,
        {},
    )


def test_a_kernel_that_hides_its_input_is_reported(monkeypatch):
    x = torch.randn(3, 5, 32)
    model = qatsync.prepare(Stack("bmm"), x, "w8a8")
    monkeypatch.setitem(PRODUCTS, "bmm", lambda x, w: (x.unsqueeze(2) * w.unsqueeze(1)).sum(-1))
    with pytest.warns(UserWarning, match="gets its input in float"):
        model(x)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_lora_on_experts_merges_exactly(kind):
    options = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
    assert_merging_changes_nothing(adapted(tiny(kind, **MIXTURES[kind]), **options))


@pytest.mark.parametrize(
    ("kind", "parameters"), [("mixtral", []), ("gpt_oss", ["gate_up_proj", "down_proj"])]
)
def test_backward_rounds_frozen_experts_again(kind, parameters):
    def run(implementation):
        plain = tiny(kind, **MIXTURES[kind], experts_implementation=implementation)
        model = adapted(plain, target_modules=["q_proj"], target_parameters=parameters)
        made, replacement = [], ExpertsFrame._replacement

        def noted(*args):
            stack = replacement(*args)
            made.append(StorageWeakRef(stack.untyped_storage()))
            return stack

        with mock.patch.object(ExpertsFrame, "_replacement", noted):
            loss = model.train()(input_ids=IDS, labels=IDS).loss
        is_kept = [not storage.expired() for storage in made]
        return is_kept, torch.autograd.grad(
            loss, [p for p in model.parameters() if p.requires_grad]
        )

    is_kept, gradients = run("grouped_mm")
    assert is_kept == [False, False]
    torch.testing.assert_close(gradients, run("eager")[1], rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_compiled_mixture_gives_the_same_logits():
    model = mixture(recipe="w8a8", experts_implementation="batched_mm")
    compiled = torch.compile(model.model.layers[0].mlp, backend="aot_eager", fullgraph=True)
    x = torch.randn(2, 3, 64)
    assert torch.equal(compiled(x), model.model.layers[0].mlp(x))


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        ("mixtral", "w4a16"),
        ("mixtral", "w8a8"),
        ("mixtral", "mxfp4"),
        (
            "qwen2_moe",
            Recipe(Weights(8), None, overrides={"*.mlp": Recipe(Weights(3, "group"), None)}),
        ),
        ("llama4_text", "w4a16"),
        ("llama4_text", Recipe(Weights(4, "group"), None, overrides={"*.self_attn": None})),
    ],
)
def test_transformers_loads_the_experts(kind, recipe, tmp_path):
    dtype = torch.bfloat16 if recipe == "mxfp4" else torch.float32
    model = train(mixture(kind, recipe, "vllm", dtype=dtype, num_hidden_layers=2))
    stacks = [weight for weight in qatsync.quantized_weights(model) if weight.codes.dim() == 3]
    assert len(stacks) == 4
    assert error(logits(loaded(exported(model, tmp_path))), logits(model)) < 1e-6


@pytest.mark.parametrize(
    ("recipe", "note"), [("fp8", "inputs of experts"), ("nvfp4", "only in vLLM")]
)
def test_prepare_and_export_say_where_transformers_differs(recipe, note, tmp_path):
    with pytest.warns(UserWarning, match=note):
        model = mixture("mixtral", recipe, "vllm", dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match=note):
        path = exported(model, tmp_path)
    # When this fails, transformers has caught up, and the warning can go.
    assert not torch.equal(
        logits(transformers.AutoModelForCausalLM.from_pretrained(path)), logits(model)
    )


def test_experts_that_no_file_can_hold_stay_in_float_or_are_refused():
    with pytest.warns(UserWarning, match="leaves 80% of the work"):
        reasons = qatsync.summary(mixture("gpt_oss", target="vllm")).left_in_float
    assert "as one tensor" in reasons["model.layers.0.mlp.experts:experts"]
    mixed = Recipe(Weights(4, "group"), None, overrides={"*.1.mlp": "w8a8"})
    with pytest.raises(ValueError, match="must quantize the experts"):
        mixture(recipe=Recipe(Weights(), None, overrides={"*.experts": None}), target="vllm")
    with pytest.raises(ValueError, match="same formats for the experts of all layers"):
        mixture(recipe=mixed, target="vllm", num_hidden_layers=2)
    with pytest.raises(ValueError, match="FP8 experts only with"):
        mixture(recipe=Recipe(Weights(format="fp8_e4m3"), None), target="vllm")


@pytest.mark.parametrize(
    ("shape", "by_position", "by_keyword"),
    [
        ((32, 2, 64), lambda w: w.unbind(1), lambda w: w.unbind(dim=1)),
        ((32, 2, 64), lambda w: [w.select(1, 0)], lambda w: [w.select(dim=1, index=0)]),
        ((2, 32, 64), lambda w: w.unbind(0), lambda w: w.unbind(dim=0)),
        ((2, 64, 32), lambda w: [w.transpose(1, 2)], lambda w: [w.transpose(dim0=1, dim1=2)]),
    ],
)
def test_an_axis_given_by_keyword_counts_as_by_position(shape, by_position, by_keyword):
    class Model(nn.Module):
        def __init__(self, matrices):
            super().__init__()
            self.stack, self.matrices = nn.Parameter(torch.randn(shape)), matrices

        def forward(self, x):
            return sum(x @ matrix for matrix in self.matrices(self.stack))

    def scales(matrices):
        model = qatsync.prepare(Model(matrices), torch.randn(3, 32), "w4a16")
        return {each.name: each.scales.shape for each in qatsync.quantized_weights(model)}

    assert scales(by_keyword) == scales(by_position)
