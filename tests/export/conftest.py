import warnings

import pytest

import qatsync


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def ship(path):
    """Export to ``path`` and load. A warning from export fails the test, unless it is expected."""

    def ship(model, example, *, warns=(), **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            qatsync.export(model, example, path, **options)
        notes = [str(each.message) for each in caught if str(each.message).startswith("qatsync")]
        assert len(notes) == len(warns), notes
        for note, expected in zip(notes, warns, strict=True):
            assert expected in note
        return qatsync.load(path)

    return ship
