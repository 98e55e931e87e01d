import pytest

from qatsync.train.captured_step import CapturedStep
from qatsync.training.cuda_graphs.recording import Recording
from tests.train.helpers import make_folder, train


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """45 training and 21 validation images in 3 classes. Tests must not change it."""
    return make_folder(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def finished(data, tmp_path_factory):
    """The output folder of a run with float epochs and QAT. Tests must not change it."""
    output = tmp_path_factory.mktemp("finished")
    train(data, output, "--float-epochs 6 --float-lr 0.1 --lr 0.01")
    return output


@pytest.fixture
def replays(monkeypatch):
    """The class of each CUDA graph that was replayed."""
    seen = []

    def noted(replay):
        return lambda graph, call: (seen.append(type(graph)), replay(graph, call))[1]

    for kind in Recording, CapturedStep:
        monkeypatch.setattr(kind, "replay", noted(kind.replay))
    return seen
