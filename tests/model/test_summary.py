import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import qatsync
from qatsync.capture.graph import Layer
from qatsync.planning.summary import Summary
from tests.model.helpers import Net, images
from tests.models import KINDS, Residual


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (Residual, (2, 3, 6, 6)),
        (lambda: nn.Conv1d(4, 8, 3, stride=2, groups=2), (2, 4, 9)),
        (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), (2, 4, 5, 5)),
        (lambda: nn.GRU(4, 6, 2, bidirectional=True), (5, 2, 4)),
        (KINDS["attention"].build, (5, 2, 16)),
    ],
)
def test_multiply_accumulates_are_those_that_torch_counts(build, shape):
    model, x = build(), torch.randn(shape)
    with FlopCounterMode(display=False) as counter:
        model(x)
    layers = qatsync.summary(qatsync.prepare(model, x)).layers
    assert 2 * sum(layer.macs for layer in layers) == counter.get_total_flops()


BOTH = "both of its operands are activations"


@pytest.mark.parametrize(
    ("product", "reason"),
    [
        (lambda m, x: x @ x.T, BOTH),
        (lambda m, x: F.scaled_dot_product_attention(x[None], x[None], value=x[None]), BOTH),
        (lambda m, x: m.w @ x, "its weight is the left operand"),
        (lambda m, x: x @ m.w[None], "its weight is no matrix"),
        (lambda m, x: F.linear(x, m.fixed), "its weight is not a learned constant"),
        (lambda m, x: F.linear(x, m.w * x), "its weight is not a learned constant"),
        (lambda m, x: torch.einsum("ij,jk->ik", x, m.w), "'einsum' has no quantized form"),
        (lambda m, x: torch.addmm(x, x, m.w, alpha=2), "'addmm' has no quantized form"),
        (lambda m, x: F.bilinear(x, x, m.w[None]), "'bilinear' has no quantized form"),
    ],
)
def test_what_stays_in_float_is_counted_and_explained(product, reason):
    model = Net(lambda m, x: product(m, m.a(x)), a=nn.Linear(4, 4), w=nn.Parameter(torch.eye(4)))
    model.register_buffer("fixed", torch.eye(4))
    summary = qatsync.summary(qatsync.prepare(model, torch.randn(4, 4)))
    assert [layer.reason for layer in summary.layers if layer.macs] == [None, reason]
    assert 0.3 < summary.quantized_share <= 0.5


def test_every_embedding_of_bert_is_listed():
    kind = KINDS["bert"]
    left = qatsync.summary(qatsync.prepare(kind.build(), kind.example())).left_in_float
    embeddings = [reason for name, reason in left.items() if "embeddings" in name]
    assert embeddings == ["it is an embedding, and its recipe has no embeddings="] * 3
    assert set(left.values()) == {embeddings[0], BOTH}


def test_position_tables_are_not_listed():
    kind = KINDS["vit"]
    left = qatsync.summary(qatsync.prepare(kind.build(), kind.example())).left_in_float
    assert set(left.values()) == {BOTH}


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        (["h.0.attn:mm", "h.0.gate:mm", "h.1.attn:mm"], ["h.{0-1}.attn:mm", "h.0.gate:mm"]),
        ([f"{n}:conv" for n in (10, 0, 2, 3, 9, 11)], ["{0,2-3,9-11}:conv"]),
        (["s.0.b.0.w", "s.0.b.1.w", "s.1.b.0.w", "s.1.b.1.w"], ["s.{0-1}.b.{0-1}.w"]),
        (["s.0.b.0.w", "s.0.b.1.w", "s.1.b.0.w"], ["s.0.b.{0-1}.w", "s.1.b.0.w"]),
        (["fc1:mm", "fc2:mm", ":mm#1", ":mm#2"], ["fc1:mm", "fc2:mm", ":mm#1", ":mm#2"]),
        ([":mm", "0:mm", "1:mm"], [":mm", "{0-1}:mm"]),
    ],
)
def test_repeated_blocks_print_as_one_row(names, rows):
    summary = Summary(tuple(Layer(name, 1, "why") for name in names))
    assert [line.split()[0] for line in str(summary).splitlines()[2:]] == rows
    assert list(summary.left_in_float) == names


def test_blocks_with_other_reasons_keep_their_rows():
    summary = Summary(tuple(Layer(f"{n}:conv", 1, why) for n, why in enumerate("aba")))
    assert str(summary).split()[-4:] == ["{0,2}:conv", "a", "1:conv", "b"]


def test_printing():
    model = qatsync.prepare(Residual(), images(), qatsync.Recipe(overrides={"stem": None}))
    assert str(qatsync.summary(model)).splitlines() == [
        "2 layers are quantized, with 72.8% of the multiply-accumulates.",
        "Left in float:",
        "  stem.0:conv  the recipe keeps it in float",
    ]
