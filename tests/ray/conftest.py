import pytest

from tests.ray.dashboard import TOKEN, Dashboard


@pytest.fixture
def dashboard():
    dashboard = Dashboard()
    yield dashboard
    dashboard.close()


@pytest.fixture
def environ(dashboard, tmp_path):
    return {"RAY_API_SERVER_ADDRESS": dashboard.address, "RAY_AUTH_TOKEN": TOKEN, "HOME": str(tmp_path)}
