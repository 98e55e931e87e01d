import pytest

from tests.export.conftest import ship

__all__ = ["ship"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pte"
