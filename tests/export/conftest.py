import functools
import warnings

import pytest
import torch._export.utils
from torch.onnx._internal.exporter._registration import _schemas, onnxscript_apis

import qatsync

# torch rebuilds its tables of ops and translations for each file: most of a small export's time.
for module, name in [
    (onnxscript_apis, "get_torchlib_ops"),
    (_schemas, "op_signature_from_function"),
    (torch._export.utils, "_materialize_cpp_cia_ops"),
]:
    setattr(module, name, functools.cache(getattr(module, name)))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def ship(path):
    """Export to ``path`` and load. A warning from export fails the test, unless it is expected."""

    def ship(model, example, *, warns=(), may_be_slow=False, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if may_be_slow:
                warnings.filterwarnings("ignore", ".*no faster than float")
            qatsync.export(model, example, path, **options)
        notes = [str(each.message) for each in caught if str(each.message).startswith("qatsync")]
        assert len(notes) == len(warns), notes
        for note, expected in zip(notes, warns, strict=True):
            assert expected in note
        return qatsync.load(path)

    return ship
