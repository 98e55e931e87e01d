"""The trainer's CUDA graphs: emulated on the CPU, and real ones where there is a GPU."""

import pytest
import torch

from qatsync.train import optim
from qatsync.train.captured_step import CapturedStep
from qatsync.training.cuda_graphs.recording import Recording
from tests.cuda_graphs.conftest import device  # noqa: F401
from tests.train.helpers import PHASES, assert_same_run, results, train


@pytest.fixture
def compare(data, tmp_path, device, replays):  # noqa: F811
    """In float64, where kernels that add in another order flip no rounding."""

    def run_both(extra=""):
        flags = f"{PHASES} {extra} --device {device} --no-compile --no-tune"
        train(data, tmp_path / "eager", f"{flags} --no-cuda-graph", "exact")
        assert not replays
        train(data, tmp_path / "graph", flags, "exact")
        assert_same_run(tmp_path / "eager", tmp_path / "graph", 1e-7)
        eager, graph = (results(tmp_path / name)["qat"]["loss"] for name in ("eager", "graph"))
        assert graph == pytest.approx(eager, rel=1e-5)

    return run_both


@pytest.mark.parametrize(
    ("extra", "of_model", "of_step"),
    [
        ("--distill 0.5", 1, 3),
        ("--opt adamw --accumulation-steps 2 --clip-grad-norm 0.5", 1, 5),
    ],
)
def test_a_graphed_run_is_the_eager_run(compare, replays, extra, of_model, of_step):
    compare(extra)
    # Each of four epochs has seven full steps, and warms up anew for three forwards.
    assert replays == ([Recording] * of_model + [CapturedStep] * of_step) * 4


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_resumed_run_captures_the_restored_moments(data, tmp_path, device, replays, optimizer):  # noqa: F811
    flags = f"--device {device} --no-compile --no-tune --cache-dataset --lr 0.01 --opt {optimizer}"
    train(data, tmp_path / "whole", flags, "exact")
    replays.clear()
    train(data, tmp_path / "rest", f"{flags} --resume {tmp_path}/whole/model_0.pth", "exact")
    assert replays == [Recording, CapturedStep]
    assert_same_run(tmp_path / "whole", tmp_path / "rest", 1e-7)


def test_a_step_that_cannot_be_captured_keeps_the_models_graph(
    compare, replays, monkeypatch, capsys
):
    clip = torch.nn.utils.clip_grad_norm_
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *args: clip(*args).item())
    compare("--clip-grad-norm 0.5")
    assert set(replays) == {Recording}
    said = capsys.readouterr()
    assert (said.out + said.err).count("optimizer stays outside the CUDA graph, because it w") == 1


@pytest.mark.filterwarnings("error:qatsync")
def test_replayed_layers_are_not_taken_for_bypassed(data, tmp_path, device, replays, monkeypatch):  # noqa: F811
    monkeypatch.setattr(optim, "can_be_captured", lambda *_: False)  # as with fp16 or DDP
    flags = f"--device {device} --no-compile --no-tune --epochs 1 --drop-last"
    train(data, tmp_path, f"{flags} --global-batch-size 4 --accumulation-steps 4", "steady")
    assert len(replays) == 11 * 4 - 3
