"""What every test gets: its own state and config, and no way to reach a cluster that it did not ask for."""

import os
import signal

import pytest
from hypothesis import settings

pytest_plugins = ["pytester"]

settings.register_profile("outrider", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("outrider")

SUITES = ("slurm", "kubernetes", "ray", "system")


def pytest_configure():
    """Under nohup or in a shell's background, the processes that tests signal would inherit SIG_IGN."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)  # a handler is not inherited


def pytest_collection_modifyitems(config, items):
    """A suite runs only when `-m` asks for it; it then fails, and never skips, if its cluster is missing."""
    if config.option.markexpr:
        return
    left_out = [item for item in items if suite_of(item)]
    items[:] = [item for item in items if not suite_of(item)]
    config.hook.pytest_deselected(items=left_out)


def suite_of(item):
    return next((suite for suite in SUITES if item.get_closest_marker(suite)), None)


@pytest.fixture(autouse=True)
def isolated(request, tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("user")
    for name in list(os.environ):
        if name.startswith(("OUTRIDER_", "AWS_")) or name in ("CUDA_VISIBLE_DEVICES", "CI"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OUTRIDER_STATE_DIR", str(home / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")

    # Without these, Slurm looks for a controller in DNS, and the other clients use the developer's own cluster.
    suite = suite_of(request.node)
    if suite == "slurm":
        assert "SLURM_CONF" in os.environ, "no Slurm cluster: run this under lab/with slurm"
    else:
        (home / "slurm.conf").touch()
        monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
    if suite == "kubernetes":
        assert "KUBECONFIG" in os.environ, "no Kubernetes cluster: run this under lab/with kubernetes"
    else:
        monkeypatch.setenv("KUBECONFIG", str(home / "no-kubeconfig"))
    if suite == "ray":
        assert "RAY_API_SERVER_ADDRESS" in os.environ, "no Ray cluster: run this under lab/with ray"
    else:
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        monkeypatch.delenv("RAY_API_SERVER_ADDRESS", raising=False)
