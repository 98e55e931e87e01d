import functools
import warnings

import pytest
from torch.onnx._internal.exporter._registration import onnxscript_apis

import qatsync

# torch has onnxscript parse its 500 translations anew for each file: half of a small export's time.
onnxscript_apis.get_torchlib_ops = functools.cache(onnxscript_apis.get_torchlib_ops)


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
