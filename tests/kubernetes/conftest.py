import pytest

from tests.kubernetes.lab import Namespace
from tests.kubernetes.stand_in import StandIn


@pytest.fixture
def server(tmp_path, monkeypatch):
    with StandIn(tmp_path) as stand_in:
        monkeypatch.setenv("KUBECONFIG", str(stand_in.kubeconfig))
        yield stand_in


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    made = Namespace(tmp_path)
    monkeypatch.setenv("KUBECONFIG", made.kubeconfig)
    yield made
    made.clear()
