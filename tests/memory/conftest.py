import pytest

from tests.support.pretend_gpu import PretendGpu


@pytest.fixture(autouse=True)
def _own_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINDSD_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def gpu(monkeypatch):
    """Enter it around whatever should see it."""
    pretend = PretendGpu(monkeypatch)
    yield pretend
    assert pretend.faults == []
