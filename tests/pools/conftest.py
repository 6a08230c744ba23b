import pytest

from tests.pools.scheduler import Toy


@pytest.fixture
def toy(tmp_path, monkeypatch):
    return Toy.install(tmp_path / "toy", monkeypatch)
