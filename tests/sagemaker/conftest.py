import pytest


@pytest.fixture
def aws(tmp_path, monkeypatch):
    from tests.sagemaker.standin import StandIn

    with StandIn(tmp_path / "aws") as standin:
        monkeypatch.setenv("AWS_ENDPOINT_URL", standin.url)
        yield standin
