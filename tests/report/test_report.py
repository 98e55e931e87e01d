import copy
import json
import math
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import qatsync
from qatsync import Activations, Recipe, Weights
from qatsync.algorithms.overrides import as_code
from qatsync.cli import main
from tests.models import KINDS, Residual, logits, relative_error
from tests.report.models import BoxHead, mixed_head, peaked_logits, trained_digits

pytestmark = pytest.mark.filterwarnings("ignore:qatsync.*To mend it")


def calibrated(model, example, recipe="int8", **options):
    qatsync.prepare(model, example, recipe, **options)
    with qatsync.calibrate(model):
        model(example)
    return model


def by_label(report):
    return {row.label: row for row in report.rows}


def with_outlier():
    """One unit, which nothing reads, stretches the range of the third layer's input."""
    model = nn.Sequential(*[m for _ in range(4) for m in (nn.Linear(16, 16), nn.ReLU())][:-1])
    with torch.no_grad():
        model[2].bias[0], model[4].weight[:, 0] = 30, 0
    return model


def test_the_worst_site_comes_first_and_the_proposal_mends_it():
    x, model = torch.randn(64, 16), with_outlier()
    report = qatsync.report(calibrated(copy.deepcopy(model), x), [x])
    assert report.rows[0].name == "3:relu.out"
    assert report.rows[0].effect > 0.9 * report.output_error
    mended = qatsync.report(calibrated(model, x, report.propose(1)), [x])
    assert by_label(mended)["3:relu.out"].bits == 16
    assert mended.output_error < report.output_error / 4


class TwoOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = mixed_head()

    def forward(self, x):
        y = self.head(x)
        return {"pixels": y[:, 0], "score": y[:, 1]}


@pytest.mark.parametrize(
    ("build", "where"),
    [(mixed_head, "channel 1 on axis 1 of the output"), (TwoOutputs, "the output 'score'")],
)
def test_a_small_output_is_judged_on_its_own_scale(build, where):
    x, model = torch.randn(8, 3, 16, 16), build()
    report = qatsync.report(calibrated(copy.deepcopy(model), x), [x])
    assert report.output_error == pytest.approx(1)  # the logit has become 0
    assert report.rows[0].name.endswith("2:conv.out")
    assert report.to_dict()["worst_output"] == where
    assert where in str(report)
    assert qatsync.report(calibrated(model, x, report.propose()), [x]).output_error < 0.05


def test_nothing_is_proposed_for_a_healthy_model(tmp_path):
    model, x = trained_digits()
    report = qatsync.report(calibrated(model, x), [x])
    assert 0 < report.output_error < 0.05
    assert report.propose() == Recipe()
    assert report.to_dict()["overrides"] == {}
    assert report.propose(2).overrides
    report.save(tmp_path / "r.html")
    for text in str(report), (tmp_path / "r.html").read_text():
        assert "No row does enough harm" in text


def test_fixed_arithmetic_is_proposed_for_float():
    x = peaked_logits()
    assert qatsync.report(calibrated(BoxHead(), x), [x]).propose().overrides == {"dfl": None}


def test_fp8_rounding_is_no_clipping_and_can_be_lifted():
    x, model = torch.randn(64, 16), with_outlier()
    fp8 = Recipe(Weights(format="fp8_e4m3"), Activations(format="fp8_e4m3"))
    report = qatsync.report(calibrated(model, x, fp8, target="tensorrt"), [x])
    assert [row.clipped for row in report.rows] == [0] * len(report.rows)
    assert report.propose(len(report.rows)).overrides


def test_an_embedding_table_is_lifted_in_its_own_format():
    ids, model = torch.randint(50, (8, 6)), nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 4))
    report = qatsync.report(calibrated(model, ids, Recipe(embeddings=Weights(2))), [ids])
    assert report.propose().overrides == {"0": Recipe(embeddings=Weights())}


def test_the_figures_of_one_layer():
    layer, x = nn.Linear(8, 3, bias=False), torch.rand(500, 8)
    weight = layer.weight.detach().clone()
    rows = by_label(qatsync.report(calibrated(layer, x), [2 * x[:100], 2 * x[100:]]))
    scale = x.max() / 255
    rounded = (2 * x / scale).round().clamp(max=255) * scale
    site = rows[":linear.in"]
    assert site.range == pytest.approx((x.min().item(), x.max().item()))
    assert site.seen == pytest.approx((2 * x.min().item(), 2 * x.max().item()))
    assert site.clipped == pytest.approx((2 * x > 255.5 * scale).float().mean().item(), abs=1e-3)
    assert site.snr_db == pytest.approx(-20 * math.log10(relative_error(rounded, 2 * x)), 1e-4)
    assert site.effect == pytest.approx(relative_error(rounded @ weight.T, 2 * x @ weight.T), 1e-4)
    assert sum(site.histogram) == x.numel()
    steps = weight.abs().amax(1, keepdim=True) / 64
    expected = relative_error(x @ ((weight / steps).round() * steps).T, x @ weight.T)
    assert rows[":linear (weight)"].effect == pytest.approx(expected, 1e-3)
    assert rows[":linear (weight)"].clipped == 0


DYNAMIC = Recipe(Weights(4, "group"), Activations(dynamic=True))


@pytest.mark.parametrize(
    ("name", "recipe"),
    [("bert", DYNAMIC), ("gru", "int8"), ("attention", "w4a4"), ("gpt2", "w4a8")],
)
def test_the_total_is_the_models_own_error_and_the_model_is_untouched(name, recipe):
    args, kwargs = KINDS[name].inputs(2, 1)
    model = qatsync.prepare(KINDS[name].build(), kwargs or args, recipe)
    before = copy.deepcopy(model.state_dict())
    report = qatsync.report(model, [kwargs or args])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    assert model._qatsync_pending.isneginf().all()
    assert {row.name for row in report.rows} >= set(qatsync.ranges(model))
    assert report.left_in_float == qatsync.summary(model).left_in_float
    with qatsync.disabled(model):
        exact = logits(model.eval()(*args, **kwargs))
    actual = relative_error(logits(model(*args, **kwargs)), exact)
    assert report.output_error == pytest.approx(actual, 1e-3)


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize("recipe", ["int8", "w4a4"])
def test_no_lifted_row_keeps_its_bits(recipe, target):
    x, model = torch.randn(4, 3, 8, 8), nn.Sequential(Residual(), nn.Linear(4, 2)).eval()
    report = qatsync.report(calibrated(copy.deepcopy(model), x, recipe, target=target), [x])
    for worst in (1, 3, 4):
        proposed = calibrated(copy.deepcopy(model), x, report.propose(worst), target=target)
        after = by_label(qatsync.report(proposed, [x]))
        for row in report.rows[:worst]:
            assert row.label not in after or after[row.label].bits > row.bits


def test_a_proposal_leaves_the_inside_of_a_lifted_block_alone():
    x, model = torch.randn(4, 3, 8, 8), nn.Sequential(Residual(), nn.Linear(4, 2)).eval()
    recipe = Recipe(overrides={"0.stem.0": None})
    report = qatsync.report(calibrated(model, x, recipe), [x])
    overrides = report.propose(len(report.rows)).overrides
    assert overrides["0"].activations.bits == 16
    assert overrides["0.stem.0"] is None
    assert list(overrides).index("0") < list(overrides).index("0.stem.0")


@pytest.mark.parametrize(("recipe", "marked"), [("int8", True), ("w4a8", False)])
def test_a_proposal_says_which_layers_lose_their_integer_kernels(recipe, marked):
    x = torch.tensor([[0.0, 1, 2, 255]])  # exact at 8 bits, so only the weight is lifted
    report = qatsync.report(calibrated(nn.Sequential(nn.Linear(4, 4)), x, recipe), [x])
    proposed = report.propose(1).overrides
    assert "0" in proposed
    assert ("# runs on no integer kernel" in as_code(proposed)) == marked


class Tags(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_files_and_odd_names(tmp_path):
    odd, x, model = "<script>[a]&", torch.randn(8, 16), nn.Sequential()
    model.add_module(odd, nn.Linear(16, 16))
    model.add_module("<img>", nn.Linear(16, 16))
    model.add_module("last", nn.Linear(16, 16))
    fresh = copy.deepcopy(model)
    report = qatsync.report(
        calibrated(model, x, Recipe(Weights(3), overrides={"<img>": None})), [x]
    )
    report.save(tmp_path / "r.html")
    page = Tags((tmp_path / "r.html").read_text())
    assert "svg" in page.tags
    assert not page.tags & {"script", "img"}
    assert f"{odd}:linear.in" in page.text
    report.save(tmp_path / "r.json")
    saved = json.loads((tmp_path / "r.json").read_text())
    assert [row["effect"] for row in saved["rows"]] == [row.effect for row in report.rows]
    assert saved["left_in_float"] == {"<img>:linear": "the recipe keeps it in float"}
    printed = eval(str(report).rpartition(":\n")[2], vars(qatsync).copy())
    assert {"<img>": None, **printed} == report.propose().overrides
    qatsync.prepare(fresh, x, report.propose())  # the glob matches the name
    with pytest.raises(ValueError, match=r"\.json or \.html"):
        report.save(tmp_path / "r.txt")


def test_a_recurrent_layers_range_covers_all_its_weights():
    x, model = torch.randn(5, 2, 3), nn.GRU(3, 4)
    model.weight_hh_l0.data[0, 0] = 3.0
    (row,) = qatsync.report(calibrated(model, x), [x]).rows
    assert row.range == pytest.approx((-3, 3))


def test_bad_batches():
    x = torch.randn(8, 16)
    model = calibrated(with_outlier(), x)
    with pytest.raises(ValueError, match="no batches"):
        qatsync.report(model, iter([]))
    with pytest.raises(TypeError, match="put this one in a list"):
        qatsync.report(model, x)
    with pytest.raises(ValueError, match="Leave the labels out"):
        qatsync.report(model, [[x, torch.zeros(8)]])


def factory():
    x = torch.randn(8, 16)
    return calibrated(with_outlier(), x), [x]


def test_the_command(tmp_path, capsys):
    assert main(["report", f"{__name__}:factory", "--rows", "1"]) == 0
    assert "3:relu.out" in capsys.readouterr().out
    assert main(["report", str(tmp_path / "none.pth")]) == 1
    assert main(["report", f"{__name__}:factory", "-o", "r.txt"]) == 1
    assert main(["report", f"{__name__}:with_outlier"]) == 1
    assert capsys.readouterr().err.count("qatsync: error:") == 3
